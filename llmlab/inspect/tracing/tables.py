"""A trace's records as tables."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from llmlab.inspect.records.record import SiteRecord, StepRecord, Stretch, UnitBytes
from llmlab.inspect.records.stats import summarise
from llmlab.inspect.wording import distinct
from llmlab.models.architecture.sites import Site
from llmlab.models.program.tables import by_unit
from llmlab.placement.placement import (
    Placement,
    all_devices,
    devices_of,
    expert_devices,
    experts_device,
    experts_of,
)
from llmlab.placement.units import Unit


def stats_table(steps: Sequence[StepRecord]) -> pd.DataFrame:
    """Built from arrays, since there are hundreds of rows for each step."""
    labels, rows, counts = _Labels(), [np.empty(0, np.int64)], []
    summaries, seconds = [np.empty((4, 0))], [np.empty(0)]
    for step in steps:
        parts = [_as_arrays(entry, step.settings.placement, labels) for entry in step.entries]
        counts.append(sum(len(numbers) for numbers, _, _ in parts))
        if parts:
            numbers, measurements, times = map(np.concatenate, zip(*parts, strict=True))
            rows.append(numbers)
            summaries.append(summarise(measurements))
            seconds.append(times)
    table = labels.table().take(np.concatenate(rows)).reset_index(drop=True)
    table.insert(0, "step", np.repeat(np.arange(len(steps)), counts))
    absmax, rms, nan, inf = np.hstack(summaries)
    nan, inf = nan.astype(np.int64), inf.astype(np.int64)
    table = table.assign(absmax=absmax, rms=rms, nan=nan, inf=inf, seconds=np.concatenate(seconds))
    return _mark_simulated(table, steps, "device")


class _Labels:
    """The table's columns that repeat from step to step. Each distinct row has a number."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[object, ...], int] = {}
        self._stretches: dict[tuple[int, int], npt.NDArray[np.int64]] = {}

    def of_record(self, record: SiteRecord, placement: Placement) -> int:
        site, device = record.site, _device_of(record.site, placement)
        label = site.name, site.block, site.op or "", record.backend or "", device, record.dtype
        return self._numbers.setdefault(label, len(self._numbers))

    def of_stretch(self, stretch: Stretch, placement: Placement) -> npt.NDArray[np.int64]:
        key = id(stretch.sites), id(placement)  # every replay of a tape has the same list of sites
        if key not in self._stretches:
            numbers = [self.of_record(record, placement) for record in stretch.records()]
            self._stretches[key] = np.array(numbers, np.int64)
        return self._stretches[key]

    def table(self) -> pd.DataFrame:
        columns = ["site", "block", "op", "backend", "device", "dtype"]
        return pd.DataFrame(list(self._numbers), columns=columns).astype({"block": "Int64"})


def _as_arrays(
    entry: SiteRecord | Stretch, placement: Placement, labels: _Labels
) -> tuple[Any, Any, Any]:
    """Its sites' label numbers, measurements and seconds."""
    if isinstance(entry, Stretch):
        return labels.of_stretch(entry, placement), entry.measurements, entry.seconds
    return [labels.of_record(entry, placement)], entry.measurement[None], [entry.seconds]


def _device_of(site: Site, placement: Placement) -> str:
    return experts_device(placement, site.unit).name if site.routed else placement[site.unit]


def routing_table(steps: Sequence[StepRecord]) -> pd.DataFrame:
    numbers, weights, first_token = [np.empty((5, 0), np.int64)], [np.empty(0, np.float32)], 0
    for index, step in enumerate(steps):
        for block, route in step.routes.items():
            cells = np.nonzero(np.broadcast_to(step.counted[..., None], route.experts.shape))
            columns = index, cells[0], first_token + cells[1], block, route.experts[cells]
            numbers.append(np.stack(np.broadcast_arrays(*columns)))
            weights.append(route.weights[cells])
        first_token += step.ids.shape[1]
    table = pd.DataFrame(np.hstack(numbers).T, columns=["step", "row", "token", "block", "expert"])
    table["weight"] = np.concatenate(weights)
    return table.sort_values(["step", "row", "token"], kind="stable", ignore_index=True)


def transfer_table(steps: Sequence[StepRecord]) -> pd.DataFrame:
    rows = []
    for index, step in enumerate(steps):
        placement = step.settings.placement
        before = {unit: previous for previous, unit in pairwise(placement)}
        rows += [
            (
                index,
                name,
                placement[before[r.site.unit]],
                placement[r.site.unit],
                r.nbytes,
                r.seconds,
            )
            for name, r in step.sites.items()
            if r.site.op == "copy"
        ]
    table = pd.DataFrame(rows, columns=["step", "site", "source", "device", "bytes", "seconds"])
    return _mark_simulated(table, steps, "source", "device")


def cost_table(steps: Sequence[StepRecord], sizes: Mapping[Unit, UnitBytes]) -> pd.DataFrame:
    settings, rows = steps[-1].settings, []
    for unit, device in devices_of(settings.placement).items():
        times, size = [step.times[unit] for step in steps], sizes[unit]
        experts = experts_device(settings.placement, unit)
        resident = (size.weights - size.experts) * bool(device.home) + size.experts * bool(
            experts.home
        )
        rows.append(
            {
                "device": device.name,
                "dtype": settings.dtypes[unit],
                "resident_bytes": resident,
                "cache_bytes": size.cache,
                "compute_seconds": sum(t.compute for t in times),
                "transfer_seconds": sum(t.transfer for t in times),
                "read_seconds": sum(t.read for t in times),
            }
        )
        if mixtures := experts_of(settings.placement):
            where = experts.name if unit in mixtures else ""
            rows[-1] |= {"experts_device": where, "experts_bytes": size.experts}
    index = pd.Index(list(settings.placement), name="unit", dtype=object)
    table = pd.DataFrame(rows, index=index)
    return _mark_simulated(table, steps, *table.columns.intersection(["device", "experts_device"]))


def what_ran(step: StepRecord) -> dict[str, dict[Unit, str]]:
    """An op has two backends in a block if it also runs in experts that are on another device."""
    ran: dict[tuple[str, Unit], list[str]] = {}
    for site, backend, *_ in step.sites.values():
        if backend:
            ran.setdefault((str(site.op), site.unit), []).append(backend)
    rows = by_unit(step.settings, {key: distinct(backends) for key, backends in ran.items()})
    if not (placement := step.settings.placement).parts:
        return rows
    labels = {block: device.label for block, device in expert_devices(placement).items()}
    experts = dict.fromkeys(placement, "") | labels
    return {"device": rows["device"], "experts": experts} | rows


def as_csv(table: pd.DataFrame) -> bytes:
    """For a spreadsheet: marked as UTF-8, and with `'` before text that would run as a formula."""

    def inert(cell: object) -> object:
        runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if runs else cell

    texts = table.select_dtypes(exclude=["number", "bool"]).map(inert)
    # With both characters in the line ending, a cell that holds either is quoted.
    text = table.assign(**dict(texts)).to_csv(index=False, lineterminator="\r\n")
    return text.encode("utf-8-sig")


def _mark_simulated(
    table: pd.DataFrame, steps: Sequence[StepRecord], *columns: str
) -> pd.DataFrame:
    devices = {d for step in steps for d in all_devices(step.settings.placement)}
    names = [device.name for device in devices if device.simulated]
    return table.assign(simulated=table[list(columns)].isin(names).any(axis=1)) if names else table
