"""Tries a candidate repair on the run that it is for: its own tokens, with every op judged."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.errors import KernelError
from llmlab.inspect.comparing.checking import Checking
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.records import stats
from llmlab.inspect.records.repair import Tightest
from llmlab.inspect.reruns import is_finite, passes_of
from llmlab.models.engine.private import Snapshot
from llmlab.models.forward.state import new_states
from llmlab.models.generation.run import Run
from llmlab.models.model import Model, engine_of
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings
from llmlab.placement.units import Unit
from llmlab.progress import Tick


class Proof(NamedTuple):
    batches: Sequence[Batch]  # the passes that were made
    finite: bool  # if not, nothing more is known
    faults: Sequence[Fault] = ()
    tightest: Tightest | None = None


def prove(model: Model, start: Callable[[], Run], tick: Tick, settings: Settings) -> Proof:
    engine = engine_of(model)
    source, program = Snapshot(engine, live=True), Program(engine.spec, settings)
    batches: list[Batch] = []
    meter = _Meter()
    with start() as run:
        states = new_states(engine.spec, run.cache_limit)

        def forward(batch: Batch) -> Tensor:
            batches.append(batch)
            tick(f"its own text, step {batch.step}")
            with engine.locked():
                return source.forward(program, batch, states, meter)

        try:
            if not all(
                is_finite([logits], [batch]) for batch, logits, _ in passes_of(run, forward)
            ):
                return Proof(batches, finite=False)
        except KernelError:
            return Proof(batches, finite=False)
        finally:
            states.clear()

    checking = Checking(model, [(batch, settings) for batch in batches], lambda: None)
    while not (check := checking.check).done:
        tick(f"judging each op, {check.checked:,} of {check.n_tokens:,} tokens done")
        checking.advance()
    return Proof(batches, True, check.faults, meter.tightest)


class _Meter(Observer):
    """Finds the site that comes closest to its dtype's largest value."""

    tightest: Tightest | None = None

    def begin(self, program: Program, batch: Batch) -> None:
        self._batch = batch

    def computed(self, call: Call, hooked: bool) -> None:
        self.replaced(call, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        if not call.site.has_own_magnitudes:
            return
        # An infinity that the run absorbs counts as the whole range.
        largest = float(stats.cells_of(value, call, self._batch).values.nan_to_num().abs().max())
        used = largest / torch.finfo(value.dtype).max
        self.absorb(Tightest(call.site.shown_as, dtype_name(value.dtype), used))

    def deputy(self, units: Sequence[Unit]) -> "_Meter":
        return _Meter()

    def report(self) -> Tightest | None:
        return self.tightest

    def absorb(self, report: Tightest | None) -> None:
        if report and (self.tightest is None or report.used > self.tightest.used):
            self.tightest = report
