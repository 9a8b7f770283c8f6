"""A unit's sites over a whole trace. It needs no model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llmlab.inspect.records import stats
from llmlab.inspect.records.record import SiteRecord, StepRecord
from llmlab.inspect.records.worst import largest_value
from llmlab.placement.units import Unit


class SiteRow(NamedTuple):
    """A site over all steps, as the trace recorded it. `dtype` is its narrowest."""

    site: str
    op: str
    backend: str
    dtype: str
    absmax: float  # NaN if no value is finite, or if the values are experts' numbers
    used: float
    nan: int
    posinf: int
    neginf: int


def site_rows(steps: Sequence[StepRecord], unit: Unit, row: int) -> dict[str, SiteRow]:
    """By local name, for one row of the batch."""
    records: dict[str, list[SiteRecord]] = {}
    for step in steps:
        for record in step.sites.values():
            if record.site.unit == unit:
                records.setdefault(record.site.local, []).append(record)
    return {name: _row(each, row) for name, each in records.items()}


def _row(records: list[SiteRecord], row: int) -> SiteRow:
    m = np.concatenate([record.measurement[:, row] for record in records], -1).astype(np.float64)
    used = max(
        float(record.measurement[stats.ABSMAX, row].max()) / largest_value(record.dtype)
        for record in records
    )
    site = records[0].site
    finite = site.holds != "choice" and m[stats.FINITE].any()
    nan, posinf, neginf = m[stats.NAN :].sum(1).astype(int).tolist()
    return SiteRow(
        site.local,
        site.op or "",
        ", ".join(dict.fromkeys(record.backend or "" for record in records)),
        min((record.dtype for record in records), key=largest_value),
        float(m[stats.ABSMAX].max()) if finite else np.nan,
        used if finite else np.nan,
        nan,
        posinf,
        neginf,
    )
