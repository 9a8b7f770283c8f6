"""Logs a live run pass by pass, and has it judged whenever the log grows large.

The model runs once, just as `generate` would run it, so hooks and kernels with a memory behave as
they do there.
"""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from llmlab.inspect.comparing.examiner import Examiner
from llmlab.inspect.comparing.log import Log
from llmlab.inspect.comparing.references import LiveReference
from llmlab.inspect.comparing.window import Window, follows_on
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.inspect.onsets.tracker import Baton
from llmlab.inspect.tracing.dispatches import Dispatch
from llmlab.inspect.tracing.keeping import site_dtype
from llmlab.inspect.tracing.recorder import Recorder
from llmlab.models.architecture.sites import Site
from llmlab.models.engine.engine import Engine
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch, Call, Summariser, Summary
from llmlab.models.program.program import Program
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit, describe_unit
from llmlab.progress import Tick

_MOST_BYTES = 2**28  # of logged values that wait to be judged
_MOST_PASSES = 256


class _Logging(Summariser):
    """Tells a recorder and a log of one pass. On a Ray node, it is `LiveJudging`'s deputy."""

    def __init__(self, recorder: Recorder, log: Log, unit_by_unit: bool = False) -> None:
        self._recorder, self._log, self.unit_by_unit = recorder, log, unit_by_unit
        self._finished: list[Unit] = []

    def begin(self, program: Program, batch: Batch) -> None:
        self._units = program.units
        self._recorder.begin(program, batch)
        self._log.begin(program, batch)

    def computed(self, call: Call, hooked: bool) -> None:
        self._recorder.computed(call, hooked)
        self._log.computed(call, hooked)
        if not hooked:
            self._logged(call.site)

    def replaced(self, call: Call, value: Tensor) -> None:
        self._recorder.replaced(call, value)
        self._log.replaced(call, value)
        self._logged(call.site)

    def summarised(self, summary: Summary) -> bool:
        if finite := self._recorder.summarised(summary):
            self._log.summarised(summary)
            for site in summary.sites if self.unit_by_unit else ():
                self._logged(site)
        return finite

    def end(self) -> None:
        self._recorder.end()

    def deputy(self, units: Sequence[Unit]) -> "_Logging":
        return _Logging(self._recorder.deputy(units), self._log.deputy(units), self.unit_by_unit)

    def report(self) -> tuple[Dispatch, list[Unit]]:
        return self._recorder.report(), self._finished

    def absorb(self, report: tuple[Dispatch, list[Unit]]) -> None:
        self._recorder.absorb(report[0])
        for unit in report[1]:
            self._finish(unit)

    def baton(self) -> Baton:
        return self._recorder.baton()

    def resume(self, baton: Baton) -> None:
        self._recorder.resume(baton)

    def _logged(self, site: Site) -> None:
        if self.unit_by_unit and site is self._units[site.unit].last_site:
            self._finish(site.unit)

    def _finish(self, unit: Unit) -> None:
        """In a pass that goes `unit_by_unit`: all of this one has been logged."""
        self._finished.append(unit)


class LiveJudging(_Logging):
    """`steps` gets each pass's errors, and `judged` is given its logits and the reference's.

    The recorder is told everything too. It finds the onsets.
    """

    def __init__(
        self,
        engine: Engine,
        examiner: Examiner,
        reference: LiveReference,
        recorder: Recorder,
        limit: int,
        tick: Tick,
        judged: Callable[[Batch, Tensor, Tensor], None],
    ) -> None:
        super().__init__(recorder, Log(limit))
        self.steps: list[Mapping[str, SiteErrors]] = []
        self.changed = False  # whether the model's settings or weights changed during the run
        self._engine, self._judged = engine, judged
        self._examiner, self._reference, self._tick = examiner, reference, tick
        self._room = min(_MOST_BYTES, HOST.available() // 8)
        self._program: Program | None = None
        self._waiting: list[Batch] = []
        self._bytes = 0

    def begin(self, program: Program, batch: Batch) -> None:
        if self._engine.store.overlay is not self._examiner.source.store.overlay:
            self.flush()
            self._examiner.use(Snapshot(self._engine, live=True))
            self.changed = True
        if program is not self._program:
            self.flush()
            self.changed |= self._program is not None and self._program.settings != program.settings
            self._program, self._sizes = program, _sizes(program)
        by_row, by_token, by_key = self._sizes
        size = batch.ids.numel() * (by_token + by_key * (batch.past + batch.ids.shape[1]))
        size += len(batch.ids) * by_row
        full = self._bytes + size > self._room or len(self._waiting) == _MOST_PASSES
        # A reference's hooks may keep values from one unit for the next, so it runs pass by pass.
        if self._waiting and (
            full or self._reference.source.hooks or not follows_on(self._waiting[-1], batch)
        ):
            self.flush()
        self._waiting.append(batch)
        self._bytes += size
        self.unit_by_unit = size > self._room  # too large to log whole
        if self.unit_by_unit:
            self._start()
        super().begin(program, batch)

    def flush(self) -> None:
        """Judge every pass that waits."""
        if self._waiting:
            for unit in self._start().program.units:
                self._examine(unit)

    def _finish(self, unit: Unit) -> None:
        self._examine(unit)

    def _start(self) -> Window:
        assert self._program is not None
        self._window = Window(self._program, self._waiting)
        self._errors = self._examiner.start(self._window)
        self._waiting, self._bytes = [], 0
        return self._window

    def _examine(self, unit: Unit) -> None:
        batches = self._window.batches
        for batch in batches:
            self._tick(f"step {batch.step}, {describe_unit(unit)}")
        self._examiner.examine(unit, self._log.take(unit))
        if (logits := self._reference.logits) is not None:
            self.steps += self._errors.by_pass()
            assert self._examiner.output is not None
            sizes = [batch.ids.shape[1] for batch in batches]
            for each in zip(
                batches, self._examiner.output.split(sizes, 1), logits.split(sizes, 1), strict=True
            ):
                self._judged(*each)


def _sizes(program: Program) -> tuple[int, int, int]:
    """The bytes that a pass logs for each row, each token, and each pair of a token and a key."""
    by_row = by_token = by_key = 0
    for unit in program.units.values():
        for site in (site for site in unit.sites.values() if not site.hidden):
            size = site.heads * site_dtype(site, unit, unit.dtype).itemsize
            by_row += size * site.width * (site.axes == "state")
            by_token += size * site.width * (site.axes != "state")
            by_key += size * (site.axes == "scores")
    return by_row, by_token, by_key
