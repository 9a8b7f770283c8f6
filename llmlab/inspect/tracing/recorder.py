"""The observer behind `trace`.

Reading a result makes a GPU wait, so sites are taken in one of three ways:

- At once: on the CPU, at a hook, and in a unit with a user's kernel, which might write over them.
- Held until their unit ends, and then read together.
- Measured and let go, to be read when the pass ends. Finding a cause takes an op's inputs, so if
  a value turns out not to be finite, the pass is run again with its sites held.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.errors import KernelError
from llmlab.inspect.onsets.tracker import Baton, Tracker
from llmlab.inspect.records import stats
from llmlab.inspect.records.record import SiteRecord, StepRecord, Stretch, UnitTimes
from llmlab.inspect.records.routing import is_routing
from llmlab.inspect.tracing.dispatches import Dispatch, Largest, texts_of
from llmlab.inspect.tracing.keeping import Arena, Packer, packers
from llmlab.inspect.tracing.queueing import Readback
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Batch, Call, RunAgain, Summariser, Summary
from llmlab.models.program.hooks import Selection
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.weights.store import WeightStore
from llmlab.placement.memory import HOST, Moment, seconds_between
from llmlab.placement.units import Unit


class _Released(NamedTuple):
    """What is left of a call whose tensors were let go."""

    site: Site
    backend: str | None
    dtype: torch.dtype
    nbytes: int
    span: tuple[Moment, Moment]
    transfer: Call | None  # with copies in RAM of what was sent and what arrived


class Recorder(Summariser):
    def __init__(
        self,
        store: WeightStore,
        token_text: Callable[[int], str],
        keep: Selection | None,
        kept_bytes: int,
        largest: Callable[[str], float] | None = None,
    ) -> None:
        """A deputy has no earlier steps, so it is given the `largest` values of those."""
        self.steps: list[StepRecord] = []
        self._store, self._token_text, self._largest = store, token_text, Largest(self.steps)
        self.tracker = Tracker(store, token_text, largest or self._largest)
        self.sites: dict[str, Site] = {}  # of every step, though settings may change
        self._keep, self._arena = keep, Arena(kept_bytes)
        self._no_arena = Arena(0)  # for routing, which is small and of no known length
        # By a tape's first block: its sites, and what copies the kept and the routing ones.
        self._packers: dict[int, tuple[object, list[Packer], list[Packer]]] = {}
        self._readback = Readback()
        self._suspect: _Released | None = None  # it was not finite, and must be so again

    def begin(self, program: Program, batch: Batch) -> None:
        if not self.steps or program is not self.program:
            self.program: Program = program
            units = program.units.values()
            self._native = _dtypes_under_numba(program)
            self._ours = all(map(_is_ours, units))
            self._queues = {u.unit for u in units if u.device.compute != HOST and _is_ours(u)}
            self._kept = set(self._keep.resolve(program)) if self._keep else set()
            self._routing = {name for name, site in program.sites.items() if is_routing(site)}
            self.sites.update(
                {n: s for n, s in program.sites.items() if s.exposed or n not in self.sites}
            )
        self._batch, self._values = batch, ChainMap[str, Tensor]()
        self._routed = ChainMap[str, Tensor]()
        self._choices: dict[str, Call] = {}  # with copies in RAM of their selection biases
        self._on_the_way: dict[str, float] = {}  # seconds between machines, by transfer
        self._may_repeat = False
        self._held: list[Call] = []
        self._released: list[list[_Released]] = []  # by unit
        self._readback.clear()
        idle = None if batch.idle is None else batch.fresh(batch.idle)
        self._step = StepRecord(
            program.settings, batch.fresh(batch.ids), idle, self._values, self._routed
        )
        self._step.times = {unit: UnitTimes() for unit in program.units}
        self.steps.append(self._step)
        self.tracker.begin(program, batch)

    def allow_repeat(self) -> None:
        self._may_repeat = self._ours  # a user's kernel might not give the same values twice

    def fetched(self, unit: Unit, read_seconds: float, copy_seconds: float) -> None:
        self._step.times[unit].read += read_seconds
        self._step.times[unit].transfer += copy_seconds

    def crossed(self, unit: Unit, seconds: float) -> None:
        self._step.times[unit].transfer += seconds
        if site := self.program.units[unit].sites.get("transfer"):
            if record := self._step.sites.get(site.name):
                self._step.sites[site.name] = record._replace(seconds=record.seconds + seconds)
            else:
                self._on_the_way[site.name] = seconds

    def computed(self, call: Call, hooked: bool) -> None:
        clips = call.site.cached and call.unit.cache_format == "fp8"  # and yet stays finite
        if hooked or clips or call.site.unit not in self._queues:
            self.flush()
            self._take(call, self._measure(call, call.output), hooked)
            return
        self._held.append(call)
        # A streamed expert's call holds a fetched matrix, and plans leave room for one at a time.
        site, unit = call.site, call.unit
        if (
            site is unit.last_site
            or (site.routed and unit.experts_device.streamed)
            or call.memory != unit.device.compute
        ):
            # After an onset more will follow, and each would cost a second run.
            if self._may_repeat and not self.tracker.onsets:
                self._release()
            else:
                self.flush()

    def replaced(self, call: Call, value: Tensor) -> None:
        measurement = self._measure(call, value)
        self._judge(self.tracker.replaced, call, value, measurement)
        self._finish(call, value, measurement)

    def summarised(self, summary: Summary) -> bool:
        sites, backends, values, measurements, seconds, unit_seconds, *_ = summary
        if self._batch.idle is not None:
            measurements[:, :, self._batch.idle.numpy()] = 0
        if measurements[:, stats.NAN :].any():
            return False
        self._step.unread.append(Stretch(sites, backends, values[0].dtype, measurements, seconds))
        first = int(sites[0].unit)
        for block, total in enumerate(unit_seconds, first):
            self._step.times[block].compute += total
        if self._packers.get(first, (None,))[0] is not sites:
            wanted = packers(summary, self._kept), packers(summary, self._routing)
            self._packers[first] = sites, *wanted
        _, kept, routing = self._packers[first]
        self._values.maps += [each.pack(summary, self._arena) for each in kept]  # type: ignore[misc]
        self._routed.maps += [each.pack(summary, self._no_arena) for each in routing]  # type: ignore[misc]
        return True

    def end(self) -> None:
        self.flush()
        if self._suspect is not None:
            suspect, self._suspect = self._suspect, None
            raise _unrepeatable(suspect.site, suspect.backend, self.program, self._batch)

    def deputy(self, units: Sequence[Unit]) -> "Recorder":
        texts = texts_of([self._batch], self._token_text)
        return Recorder(
            self._store, texts, self._keep, 0, self._largest.within(self.program, units)
        )

    def report(self) -> Dispatch:
        self.flush()
        return Dispatch.of(self._step)

    def absorb(self, report: Dispatch) -> None:
        report.add_to(self._step, self.program)
        self._values.update(report.kept)
        self._routed.update(report.routed)

    def baton(self) -> Baton:
        self.flush()
        return self.tracker.baton()

    def resume(self, baton: Baton) -> None:
        self.tracker.resume(baton)

    def flush(self) -> None:
        """Take in every site so far."""
        if self._released:
            self._take_released()
        if self._held:
            held, self._held = self._held, []
            for call, measurement in zip(held, self._read(held), strict=True):
                self._take(call, measurement, hooked=False)

    def _read(self, calls: list[Call]) -> list[stats.Measurement]:
        """Measure sites that are on an accelerator, and wait for that."""
        self._queue(calls)
        (measurements,) = self._readback.wait(self._batch)
        return [  # one that is not finite is measured again, to tell NaN from the infinities
            m if stats.is_finite(m) else stats.measure(stats.cells_of(c.output, c, self._batch))
            for c, m in zip(calls, measurements, strict=True)
        ]

    def _queue(self, calls: list[Call]) -> None:
        """Start to measure the sites and to copy their routing. The next wait brings both."""
        self._readback.measure_calls(calls)
        for call in calls if self._routing else ():
            site, copy = call.site, self._readback.copy
            if site.name in self._routing:
                self._keep_routing(site, call.output, copy)
            if site.holds == "choice":
                _, bias, k = call.args
                bias = None if bias is None else copy(HOST.empty(bias.shape, bias.dtype), bias)
                self._choices[site.name] = replace(
                    call, args=(None, bias, k), output=self._routed[site.name]
                )

    def _release(self) -> None:
        held, self._held = self._held, []
        self._queue(held)
        released = []
        for call in held:
            site, out, transfer = call.site, call.output, None
            if site.op == "copy":
                copy = self._readback.copy
                sent, arrived = (copy(HOST.empty(x.shape, x.dtype), x) for x in call.args)
                transfer = replace(call, args=(sent, arrived), output=arrived)
            elif site.name in self._kept:
                self._keep_value(site, self._fresh(site, out), self._readback.copy)
            nbytes = self._fresh(site, out).nbytes
            released.append(_Released(site, call.backend, out.dtype, nbytes, call.span, transfer))
        self._released.append(released)

    def _take_released(self) -> None:
        groups, self._released = self._released, []
        results = self._readback.wait(self._batch)
        for group, measurements in zip(groups, results, strict=True):
            if (bad := measurements[:, stats.NAN :].any((1, 2, 3))).any():
                self._suspect = group[int(bad.argmax())]
                self.steps.pop()
                raise RunAgain
        for group, measurements in zip(groups, results, strict=True):
            for each, measurement in zip(group, measurements, strict=True):
                if each.transfer is not None:
                    self._take(each.transfer, measurement, hooked=False)
                    continue
                if each.site.holds == "choice":
                    self.tracker.chose(self._choices[each.site.name])
                seconds = seconds_between(*each.span)
                self._step.times[each.site.unit].compute += seconds
                self._record(each.site, each.backend, each.dtype, seconds, each.nbytes, measurement)

    def _measure(self, call: Call, value: Tensor) -> stats.Measurement:
        if call.memory != HOST:
            return self._read([replace(call, output=value)])[0]
        # Only where that code is in use anyway: a user of `eager` should not wait for its compiler.
        native = call.unit.dtype in self._native and value.dtype in (call.unit.dtype, torch.float32)
        if native and call.site.axes != "scores":
            return stats.measure_natively(value, stats.idle_at(call.site, self._batch))
        return stats.measure(stats.cells_of(value, call, self._batch))

    def _take(self, call: Call, measurement: stats.Measurement, hooked: bool) -> None:
        if self._suspect and self._suspect.site is call.site and not stats.is_finite(measurement):
            self._suspect = None
        times = self._step.times[call.site.unit]
        if call.site.op == "copy":
            times.transfer += call.seconds
        else:
            times.compute += call.seconds
        self._judge(self.tracker.computed, call, call.output, measurement)
        if call.site.holds == "choice":
            self.tracker.chose(self._choices.get(call.site.name, call))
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
        self.tracker.passed_on(call, value)
        if site.name in self._routing and call.unit.device.compute == HOST:
            self._keep_routing(site, value, Tensor.copy_)
        value = self._fresh(site, value)
        self._record(site, call.backend, value.dtype, call.seconds, value.nbytes, measurement)
        if site.name in self._kept:
            self._keep_value(site, value, Tensor.copy_)

    def _record(
        self,
        site: Site,
        backend: str | None,
        dtype: torch.dtype,
        seconds: float,
        nbytes: int,
        measurement: stats.Measurement,
    ) -> None:
        if site.axes == "state":
            measurement = stats.at_last_token(measurement, self._step.ids.shape[1])
        elif repeated := self._batch.repeated:  # a trace has each token once, as it was first run
            measurement = measurement[..., repeated:].copy()
        if site.part_of is None:
            seconds += self._on_the_way.get(site.name, 0.0)
            record = SiteRecord(site, backend, dtype_name(dtype), seconds, nbytes, measurement)
            self._step.unread.append(record)

    def _keep_value(
        self, site: Site, value: Tensor, copy: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        room = self._arena.take(value.numel(), value.dtype)
        self._values[site.name] = copy(room.view(value.shape), value)

    def _keep_routing(
        self, site: Site, value: Tensor, copy: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        value = self._fresh(site, value)
        self._routed[site.name] = copy(HOST.empty(value.shape, value.dtype), value)

    def _fresh(self, site: Site, value: Tensor) -> Tensor:
        """Without the tokens that an earlier step has run already."""
        return value if site.axes == "state" else self._batch.fresh(value, -2)


def _is_ours(unit: UnitProgram) -> bool:
    return all(binding.kernel.ours for binding in unit.bindings.values())


def _unrepeatable(site: Site, backend: str | None, program: Program, batch: Batch) -> KernelError:
    device = program.units[site.unit].device_of(site).label
    error = KernelError(
        f"At step {batch.step}, {site.shown_as} was not finite on {device}, and was finite when "
        "the step ran again. The same inputs gave other results, which points to a race in a "
        "kernel or to faulty hardware. Run `llmlab doctor`. With a hook on the sites "
        '"*.resid_pre", a trace looks at each op the first time that it runs.'
    )
    error.site, error.op, error.backend, error.shapes = (
        site.shown_as,
        site.op or "",
        backend or "",
        (),
    )
    return error


def _dtypes_under_numba(program: Program) -> set[torch.dtype]:
    return {
        unit.dtype
        for unit in program.units.values()
        if unit.device.is_here and any(binding.kernel.native for binding in unit.bindings.values())
    }
