"""The observer behind `trace`."""

from collections import ChainMap
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect import stats
from llmlab.inspect.keeping import Arena, Packer
from llmlab.inspect.record import SiteRecord, StepRecord, Stretch, UnitTimes
from llmlab.inspect.tracker import Tracker
from llmlab.models.events import Batch, Call, Summariser, Summary
from llmlab.models.hooks import Selection
from llmlab.models.program import Program
from llmlab.models.sites import Site
from llmlab.models.store import WeightStore
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit


class Recorder(Summariser):
    def __init__(
        self,
        store: WeightStore,
        token_text: Callable[[int], str],
        keep: Selection | None,
        kept_bytes: int,
    ) -> None:
        self.steps: list[StepRecord] = []
        self.tracker = Tracker(store, token_text, partial(_largest_before_now, self.steps))
        self.sites: dict[str, Site] = {}  # of every step, though settings may change
        self._keep, self._arena = keep, Arena(kept_bytes)
        self._packers: dict[int, tuple[object, Packer]] = {}
        self._queued: list[tuple[Call, Tensor]] = []

    def begin(self, program: Program, batch: Batch) -> None:
        if not self.steps or program is not self.program:
            self.program: Program = program
            self._native = _dtypes_under_numba(program)
            self._kept = set(self._keep.resolve(program)) if self._keep else set()
            self.sites.update(
                {n: s for n, s in program.sites.items() if s.exposed or n not in self.sites}
            )
        self._batch, self._values = batch, ChainMap[str, Tensor]()
        idle = None if batch.idle is None else batch.fresh(batch.idle)
        self._step = StepRecord(program.settings, batch.fresh(batch.ids), idle, self._values)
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
        sites, values, measurements, seconds = summary
        if self._batch.idle is not None:
            measurements[:, :, self._batch.idle.numpy()] = 0
        if measurements[:, stats.NAN :].any():
            return False
        self.tracker.all_finite(sites[-1])
        self._step.unread.append(Stretch(sites, values[0].dtype, measurements, seconds))
        first, last = int(sites[0].unit), int(sites[-1].unit)
        for block, total in enumerate(seconds.reshape(last + 1 - first, -1).sum(1).tolist(), first):
            self._step.times[block].compute += total
        if self._kept:
            if self._packers.get(first, (None,))[0] is not sites:
                self._packers[first] = sites, Packer(summary, self._kept)
            self._values.maps.append(self._packers[first][1].pack(self._arena))  # type: ignore[arg-type]
        return True

    def _measure(self, call: Call, value: Tensor) -> stats.Measurement:
        # Only where that code is in use anyway: a user of `eager` should not wait for its compiler.
        if value.dtype in self._native and value.is_cpu and call.site.axes != "scores":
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
        if repeated := self._batch.repeated:  # a trace has each token once, as it was first run
            value, measurement = self._batch.fresh(value, -2), measurement[..., repeated:].copy()
        if site.part_of is None:
            dtype = dtype_name(value.dtype)
            self._step.unread.append(
                SiteRecord(site, call.backend, dtype, call.seconds, value.nbytes, measurement)
            )
        if site.name in self._kept:
            room = self._arena.take(value.numel(), value.dtype)
            self._values[site.name] = room.view(value.shape).copy_(value)


def _dtypes_under_numba(program: Program) -> set[torch.dtype]:
    return {
        unit.dtype
        for unit in program.units.values()
        if any(binding.kernel.backend == "numba" for binding in unit.bindings.values())
    }


def _largest_before_now(steps: list[StepRecord], site: str) -> float:
    found = [step.sites[site].measurement[stats.ABSMAX].max() for step in steps[:-1]]
    return float(max(found, default=0.0))
