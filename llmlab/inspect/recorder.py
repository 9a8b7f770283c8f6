"""The observer behind `trace`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect import stats
from llmlab.inspect.record import SiteRecord, StepRecord, UnitTimes
from llmlab.inspect.tracker import Tracker
from llmlab.models.events import Batch, Call, Summary
from llmlab.models.hooks import Selection
from llmlab.models.program import Program, UnitProgram
from llmlab.models.store import WeightStore
from llmlab.placement.memory import HOST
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
        self._queued: list[tuple[Call, Tensor]] = []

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
        if call.unit.device.compute == HOST or hooked:
            self.flush()
            self._take(call, self._measure(call, call.output), hooked)
            return
        # Reading a result makes a GPU wait, so that is done once for a whole unit.
        cells = stats.cells_of(call.output, call, self._batch, wait=False)
        self._queued.append((call, stats.queue_measure(cells, wait=False)))
        if call.site is next(reversed(call.unit.sites.values())):
            self.flush()

    def flush(self) -> None:
        queued, self._queued = self._queued, []
        if queued:
            measurements = torch.stack([measurement for _, measurement in queued]).cpu().numpy()
            for (call, _), measurement in zip(queued, measurements, strict=True):
                self._take(call, measurement, hooked=False)

    def replaced(self, call: Call, value: Tensor) -> None:
        measurement = self._measure(call, value)
        self._judge(self.tracker.replaced, call, value, measurement)
        self._finish(call, value, measurement)

    def summarised(self, summary: Summary) -> bool:
        unit, sites, values, measurements, seconds = summary
        if self._batch.idle is not None:
            measurements[:, :, self._batch.idle.numpy()] = 0
        if np.count_nonzero(measurements[:, stats.NAN :]):
            return False
        self.tracker.all_finite(sites[-1])
        self._step.times[unit.unit].compute += sum(seconds)
        dtype, size, records = (
            dtype_name(unit.dtype),
            unit.dtype.itemsize * len(values[0]),
            self._step.sites,
        )
        for site, value, measurement, time in zip(
            sites, values, measurements, seconds, strict=True
        ):
            if site.part_of is None:
                nbytes = size * site.heads * site.width
                records[site.name] = SiteRecord(
                    site, site.op and "numba", dtype, time, nbytes, measurement
                )
                if site.name in self._kept:
                    self._step.kept[site.name] = value.clone()
        return True

    def _measure(self, call: Call, value: Tensor) -> stats.Measurement:
        # Only where that code is in use anyway: a user of `eager` should not wait for its compiler.
        if call.backend == "numba" or (call.site.op is None and _uses_numba(call.unit)):
            return stats.measure_natively(value, self._batch.idle)
        return stats.measure(stats.cells_of(value, call, self._batch))

    def _take(self, call: Call, measurement: stats.Measurement, hooked: bool) -> None:
        times = self._step.times[call.site.unit]
        if call.site.op == "copy":
            times.transfer += call.seconds
        else:
            times.compute += call.seconds
        self._judge(self.tracker.computed, call, call.output, measurement)
        if not hooked:
            self._finish(call, call.output, measurement)

    def _judge(
        self,
        judge: Callable[[Call, stats.Cells, bool], None],
        call: Call,
        value: Tensor,
        measurement: stats.Measurement,
    ) -> None:
        finite = stats.is_finite(measurement)
        unread = finite and call.site.op != "copy"
        judge(
            call,
            stats.Cells(value, None) if unread else stats.cells_of(value, call, self._batch),
            finite,
        )

    def _finish(self, call: Call, value: Tensor, measurement: stats.Measurement) -> None:
        site = call.site
        self.tracker.passed_on(site)
        if site.part_of is None:
            self._step.sites[site.name] = SiteRecord(
                site, call.backend, dtype_name(value.dtype), call.seconds, value.nbytes, measurement
            )
        if site.name in self._kept:
            copy = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._step.kept[site.name] = copy


def _uses_numba(unit: UnitProgram) -> bool:
    return any(binding.kernel.backend == "numba" for binding in unit.bindings.values())


def _largest_before_now(steps: list[StepRecord], site: str) -> float:
    found = [step.sites[site].measurement[stats.ABSMAX].max() for step in steps[:-1]]
    return float(max(found, default=0.0))
