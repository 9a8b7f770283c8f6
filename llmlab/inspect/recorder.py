"""The observer behind `trace`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect import stats
from llmlab.inspect.record import SiteRecord, StepRecord, UnitTimes
from llmlab.inspect.tracker import Tracker
from llmlab.models.events import Batch, Call
from llmlab.models.hooks import Selection
from llmlab.models.program import Program
from llmlab.models.store import WeightStore
from llmlab.placement.units import Unit


class Recorder:
    def __init__(
        self,
        store: WeightStore,
        token_text: Callable[[int], str],
        keep: Selection | None,
    ) -> None:
        self.steps: list[StepRecord] = []
        self.tracker = Tracker(store, token_text, partial(_largest_before_now, self.steps))
        self._keep = keep

    def begin(self, program: Program, batch: Batch) -> None:
        self.program, self._batch = program, batch
        self._kept = set(self._keep.resolve(program)) if self._keep else set()
        self._step = StepRecord(program.settings, batch.ids, batch.idle)
        self._step.times = {unit: UnitTimes() for unit in program.units}
        self.steps.append(self._step)
        self.tracker.begin(program, batch)

    def fetched(self, unit: Unit, read_seconds: float, copy_seconds: float) -> None:
        self._step.times[unit].read += read_seconds
        self._step.times[unit].transfer += copy_seconds

    def computed(self, call: Call, hooked: bool) -> None:
        times = self._step.times[call.site.unit]
        if call.site.op == "copy":
            times.transfer += call.seconds
        else:
            times.compute += call.seconds
        measurement = self._measure(call, call.output, self.tracker.computed)
        if not hooked:
            self._record(call, call.output, measurement)

    def replaced(self, call: Call, value: Tensor) -> None:
        self._record(call, value, self._measure(call, value, self.tracker.replaced))

    def _measure(
        self, call: Call, value: Tensor, judge: Callable[[Call, stats.Cells, bool], None]
    ) -> stats.Measurement:
        cells = stats.cells_of(value, call, self._batch)
        measurement = stats.measure(cells)
        judge(call, cells, stats.is_finite(measurement))
        return measurement

    def _record(self, call: Call, value: Tensor, measurement: stats.Measurement) -> None:
        site = call.site
        self.tracker.passed_on(site)
        if site.part_of is None:
            self._step.sites[site.name] = SiteRecord(
                site, call.backend, dtype_name(value.dtype), call.seconds, value.nbytes, measurement
            )
        if site.name in self._kept:
            copy = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._step.kept[site.name] = copy


def _largest_before_now(steps: list[StepRecord], site: str) -> float:
    found = [step.sites[site].measurement[stats.ABSMAX].max() for step in steps[:-1]]
    return float(max(found, default=0.0))
