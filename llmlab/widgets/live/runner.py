"""Traces the prompt on the worker, a pass at a time, so that changes can land in between."""

import time
from collections.abc import Callable
from dataclasses import replace

from llmlab.errors import KernelError, NodeError
from llmlab.inspect.records.baseline import OUTPUTS
from llmlab.inspect.tracing.keeping import site_bytes
from llmlab.inspect.tracing.trace import trace_record
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.tracing.tracing import Tracing, extent
from llmlab.models.generation.run import Run
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import Model, engine_of, start_run
from llmlab.models.program.hooks import Selection
from llmlab.placement.memory import HOST
from llmlab.widgets.live.hub import Hub, error_words
from llmlab.widgets.live.request import Request
from llmlab.widgets.live.worker import Cancelled

_MOST_KEPT = 2**29  # bytes of outputs, which a baseline needs
_YOUNG = 1.0  # seconds in which a run that nobody asked for starts again after a change


class Runner:
    def __init__(
        self, model: Model, hub: Hub, began: Callable[[], None], ended: Callable[[], None]
    ) -> None:
        self.request = Request.default(model)
        self.running = self.stopped = False
        self.stale = False  # the trace on display is of earlier settings
        self.number = 0  # of the latest run
        self.error = ""
        self.text_ends: list[int] = []  # the length of the text after each step
        self.n_tokens = 0  # that the run takes in, if it goes to its end
        self._model, self._hub, self._began, self._ended = model, hub, began, ended
        self._interrupted = False
        self._trace: TraceRecord | None = None
        self._run: Run | None = None
        self._tracing: Tracing | None = None
        self._asked, self._started = False, 0.0
        self._seed: int | None = None

    @property
    def trace(self) -> TraceRecord | None:
        """The run so far. Until its first pass is done, that is the one before."""
        if self._tracing is not None and self._trace is None:
            self._trace = trace_record(self._tracing.result())
        return self._trace

    @property
    def current(self) -> TraceRecord | None:
        """The trace, unless it is of earlier settings."""
        return None if self.stale else self.trace

    @property
    def sampling(self) -> Sampling:
        """The request's, with the seed that the latest run drew."""
        sampling = self.request.sampling
        drawn = sampling.seed is None and sampling.temperature
        return replace(sampling, seed=self._seed) if drawn else sampling

    @property
    def behind(self) -> bool:
        """Whether the model has changed since the last pass."""
        if (trace := self.current) is None:
            return False
        return trace.steps[-1].settings != self._model.settings

    def start(self, *, asked: bool) -> None:
        """A run that was not `asked` for repeats the last one's seed, so that they compare."""
        self._release()
        self.running, self.stopped, self.stale, self.error = True, False, True, ""
        self.number += 1
        self._interrupted = False
        self._asked, self._started = asked, time.monotonic()
        self._seed = None if asked else self._seed
        self._hub.worker.submit("pass", self._advance, heavy=True)
        self._began()
        self._hub.refresh()

    def settings_changed(self) -> None:
        young = not self._asked and time.monotonic() < self._started + _YOUNG
        if not self.running or self._tracing is None or young:
            self.start(asked=self._asked and self.running)

    def interrupt(self) -> None:
        """Have the pass that is under way stop the run at its next unit. Any thread may call it."""
        self._interrupted = True

    def stop(self) -> None:
        if self.running:
            self._release()
            self.stopped = True
            self.stale = self.stale or self.behind
            self._ended()

    def clear(self) -> None:
        self._release()
        self._trace, self.number = None, 0

    def _advance(self) -> None:
        first = self._tracing is None
        try:
            tracing = self._tracing or self._begin()
            tracing.advance()
        except Cancelled:
            self.stop()
            return
        except BaseException as error:
            self._release()  # which keeps the passes so far
            if isinstance(error, KernelError | NodeError) and error.trace is not None:
                self._trace = trace_record(error.trace)
            elif first:
                self._trace = None
            self.error, self.stale = error_words(error), False
            self.stale = self.behind  # the first pass after a change may be the one that failed
            self._ended()
            return
        self.text_ends = [] if first else self.text_ends
        assert self._run is not None
        self.text_ends.append(len(self._run.so_far()[0].text))
        self._tracing, self._trace, self.stale = tracing, None, False
        if not tracing.ended:
            self._hub.worker.submit("pass", self._advance, heavy=True)
            self._hub.refresh(throttled=not first)
            return
        self._release()
        self._ended()

    def _begin(self) -> Tracing:
        model, request = self._model, self.request
        prompt = request.prompt(model)
        self._run = run = start_run(model, prompt, request.max_new_tokens, self.sampling)
        self._seed, self.n_tokens = run.sampling.seed, extent(run)[1]
        program, room = engine_of(model).program, min(_MOST_KEPT, HOST.available() // 8)
        for keep in (OUTPUTS, OUTPUTS[:-1]):  # the logits are the largest
            sites = (program.sites[n] for n in Selection(keep, program).resolve(program))
            if sum(site_bytes(site, program, *extent(run)) for site in sites) <= room:
                return Tracing(model, prompt, run, keep, self._between_units)
        return Tracing(model, prompt, run, None, self._between_units)

    def _between_units(self) -> None:
        if self._interrupted:
            raise Cancelled

    def _release(self) -> None:
        self._hub.worker.cancel("pass")
        self._trace = self.trace
        if self._run is not None:
            self._run.states.clear()
        self._run = self._tracing = None
        self.running = False
