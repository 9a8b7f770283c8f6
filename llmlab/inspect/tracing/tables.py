"""A trace's records as tables."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from llmlab.inspect.records.record import StepRecord, UnitBytes
from llmlab.inspect.records.stats import summarise
from llmlab.models.program.tables import by_unit
from llmlab.placement.placement import devices_of
from llmlab.placement.units import Unit


def stats_table(steps: Sequence[StepRecord]) -> pd.DataFrame:
    columns = "step site block op backend device dtype absmax rms nan inf seconds"
    rows = [
        (
            *(index, name, r.site.block, r.site.op or "", r.backend or ""),
            *(step.settings.placement[r.site.unit], r.dtype, *summarise(r.measurement), r.seconds),
        )
        for index, step in enumerate(steps)
        for name, r in step.sites.items()
    ]
    table = pd.DataFrame(rows, columns=columns.split()).astype({"block": "Int64"})
    return _mark_simulated(table, steps, "device")


def routing_table(steps: Sequence[StepRecord]) -> pd.DataFrame:
    numbers, weights, first_token = [np.empty((5, 0), np.int64)], [np.empty(0, np.float32)], 0
    for index, step in enumerate(steps):
        counted = np.ones(step.ids.shape, bool) if step.idle is None else ~step.idle.numpy()
        for block, route in step.routes.items():
            cells = np.nonzero(np.broadcast_to(counted[..., None], route.experts.shape))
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
        times = [step.times[unit] for step in steps]
        rows.append(
            {
                "device": device.name,
                "dtype": settings.dtypes[unit],
                "resident_bytes": sizes[unit].weights if device.home else 0,
                "cache_bytes": sizes[unit].cache,
                "compute_seconds": sum(t.compute for t in times),
                "transfer_seconds": sum(t.transfer for t in times),
                "read_seconds": sum(t.read for t in times),
            }
        )
    index = pd.Index(list(settings.placement), name="unit", dtype=object)
    return _mark_simulated(pd.DataFrame(rows, index=index), steps, "device")


def what_ran(step: StepRecord) -> dict[str, dict[Unit, str]]:
    records = [record for record in step.sites.values() if record.backend]
    return by_unit(step.settings, {(str(r.site.op), r.site.unit): str(r.backend) for r in records})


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
    devices = {d for step in steps for d in devices_of(step.settings.placement).values()}
    names = [device.name for device in devices if device.simulated]
    return table.assign(simulated=table[list(columns)].isin(names).any(axis=1)) if names else table
