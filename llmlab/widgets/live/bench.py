"""What all the views of one model share."""

import threading
import weakref
from collections import deque
from dataclasses import replace
from typing import NamedTuple, cast

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.check import Check
from llmlab.inspect.records.baseline import Difference
from llmlab.inspect.tracing.trace import Trace
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.tracing.tracing import check_model
from llmlab.kernels import registry
from llmlab.models.model import Model, engine_of
from llmlab.models.program.hooks import Hook
from llmlab.models.program.program import Program, ops_of_unit
from llmlab.models.program.settings import Settings
from llmlab.widgets.live.checker import Checker
from llmlab.widgets.live.hub import Hub, Member
from llmlab.widgets.live.opened import Opened
from llmlab.widgets.live.repairer import Repairer
from llmlab.widgets.live.request import Request
from llmlab.widgets.live.runner import Runner
from llmlab.widgets.live.sizing import LiveSizing

_MOST_UNDOS = 100


def bench_of(view: str, model: Model, prompt: object = None) -> "Bench":
    """The model's bench, which lasts while one of its views is open."""
    check_model(view, model)
    if not isinstance(prompt, str | None):
        raise LlmlabError(f"{view} takes one string as its prompt, not {prompt!r:.80}.")
    owners = [getattr(listener(), "__self__", None) for listener in engine_of(model).listeners]
    bench = next((owner for owner in owners if isinstance(owner, Bench)), None) or Bench(model)
    if prompt is not None:
        bench.worker.submit("prompt", lambda: bench.ask(replace(bench.runner.request, text=prompt)))
    return bench


class _Code(NamedTuple):
    """What decides a run's numbers, apart from the settings."""

    weights: object
    hooks: list[Hook]
    kernels: dict[tuple[str, str], registry.Kernel]

    @staticmethod
    def of(model: Model) -> "_Code":
        chosen = {(op, b) for op, row in model.settings.kernels.items() for b in row.values()}
        kernels = {(op, b): registry.find(op, b) for op, b in chosen if b != registry.AUTO}
        return _Code(engine_of(model).store.overlay, list(engine_of(model).hooks), kernels)

    def replaces(self, old: "_Code") -> bool:
        kernels = (self.kernels.get(name, k) is not k for name, k in old.kernels.items())
        return self.weights is not old.weights or self.hooks != old.hooks or any(kernels)


class Bench(Hub):
    def __init__(self, model: Model) -> None:
        # Jupyter keeps a widget until it is closed. Views whose outputs have all been cleared must
        # not keep the weights too, or running a cell again would hold one more copy each time.
        self._held: Model | None = model
        self._reference = weakref.ref(model)
        self._finalizer = weakref.finalize(model, self._model_gone)
        self._finalizer.atexit = False
        self.model = model = cast(Model, weakref.proxy(model))
        self.runner = Runner(model, self, self._run_started, self._run_ended)
        self.checker = Checker(model, self, self.runner)
        self.repairer = Repairer(model, self, self.runner)
        self.opened = Opened(model, self, self.runner)
        self.sizing = LiveSizing(model, self.runner)
        spec = engine_of(model).spec
        self.ops = {op for unit in model.placement for op in ops_of_unit(spec, unit)}  # it can run
        self.baseline: TraceRecord | None = None
        self.metric = "overview"  # that a map was last set to
        self.token: int | None = None  # whose experts the map marks
        self.history: deque[Settings] = deque(maxlen=_MOST_UNDOS)
        self.version = 0  # goes up whenever the model or the request changes
        self._difference: tuple[Difference, object] | None = None
        self._settings, self._code = model.settings, _Code.of(model)
        self._handled, self._undoing = self._settings, False
        self._lock = threading.Lock()
        self._traces = weakref.WeakValueDictionary[TraceRecord, Trace]()
        self._listener = weakref.WeakMethod(self._model_changed)
        super().__init__(model.name)
        engine_of(model).listeners.append(self._listener)

    @property
    def busy(self) -> bool:
        return self.runner.running

    @property
    def moment(self) -> object:
        return self.version, self.runner.number

    @property
    def program(self) -> Program:
        try:
            return engine_of(self.model).program
        except LlmlabError:  # a kernel was replaced by one that cannot run; the run says so
            return engine_of(self.model).last_program

    @property
    def difference(self) -> Difference | None:
        trace = self.runner.trace
        if self.baseline is None or trace is None or self.pinned:
            return None
        if self._difference is None or self._difference[1] is not trace.steps[0]:
            self._difference = Difference(self.baseline.steps), trace.steps[0]
        return self._difference[0].extend(trace.steps) if trace.complete else None

    @property
    def pinned(self) -> bool:
        """Whether the run on display is the baseline itself."""
        return self.baseline is not None and self.baseline is self.runner.trace

    @property
    def check(self) -> Check | None:
        """Of the run on display, which may be of earlier settings."""
        return self.checker.of(self.runner.trace)

    def as_trace(self, record: TraceRecord | None) -> Trace | None:
        """The run as users get it. A run keeps one `Trace` for as long as anyone holds that."""
        return None if record is None else self._traces.setdefault(record, Trace(record))

    def join(self, view: Member) -> None:
        self._hide(False)
        super().join(view)
        self.worker.submit("members", self._members_changed)

    def leave(self, view: Member) -> None:
        super().leave(view)
        self.worker.submit("members", self._members_changed)

    def close(self) -> None:
        self._finalizer.detach()
        if (model := self._reference()) is not None:
            engine = engine_of(model)
            engine.listeners = [each for each in engine.listeners if each is not self._listener]
        super().close()
        self._drop_runs()
        self.history.clear()
        self._held = None

    def ask(self, request: Request, *, now: bool = False) -> None:
        """Run `request` if it is a new one, or with `now` in any case."""
        new, self.runner.request = request != self.runner.request, request
        self.version += new
        if now or (new and self._shows_runs):
            self.runner.start(asked=now)

    def run_again(self) -> None:
        self.worker.submit("again", lambda: self.runner.start(asked=False))

    def pin(self, trace: TraceRecord | None) -> None:
        self.baseline, self._difference = trace, None

    def undo(self) -> None:
        if not self.history:
            raise LlmlabError("There is no change to undo.")
        with engine_of(self.model).locked():
            self._undoing = True
            try:
                self.model.apply(self.history[-1])
                self.history.pop()
            finally:
                self._undoing = False

    @property
    def _shows_runs(self) -> bool:
        return any(view.needs_run for view in self.views)

    def _hide(self, hidden: bool) -> None:
        super()._hide(hidden)
        if hidden and not self.runner.stale:  # a run that has begun holds the weights
            self.runner.stop()
        self._held = None if hidden or self.worker.closed else self._reference()

    def _model_gone(self) -> None:
        def close_views() -> None:
            for view in self.views:
                view.close()

        self.worker.submit("gone", close_views)

    def _members_changed(self) -> None:
        if not self._shows_runs:
            self._drop_runs()
        elif not self.runner.number:
            self.runner.start(asked=False)
        self.checker.update()

    def _drop_runs(self) -> None:
        self.runner.clear()
        self.checker.update()
        self.repairer.discard()
        self.opened.open(None)
        self.pin(None)

    def _model_changed(self) -> None:
        """Called on the thread that made the change."""
        with self._lock:
            before, self._settings = self._settings, self.model.settings
            if self._settings != before and not self._undoing:
                self.history.append(before)
        self.worker.submit("model", self.catch_up)

    def catch_up(self) -> None:
        if self._reference() is None:
            return
        before, self._handled = self._handled, self.model.settings
        code, self._code = self._code, _Code.of(self.model)
        rewritten = self._code.replaces(code)
        changed = rewritten or before != self._handled
        self.version += changed
        if changed:
            self.repairer.discard()
        if self._shows_runs and rewritten:  # a trace has no record of that, so it cannot go on
            self.runner.start(asked=False)
        elif self._shows_runs and (changed or self.runner.behind):
            self.runner.settings_changed()
        if changed:
            self.changed()
        else:
            self.refresh()

    def _run_started(self) -> None:
        self.checker.update()
        self.repairer.discard()

    def _run_ended(self) -> None:
        self.opened.update()
        self.checker.update()
        self.changed()

    def _cell(self, running: bool) -> None:
        super()._cell(running)
        if not running:  # hooks and kernels change unannounced
            self.worker.submit("model", self.catch_up)
