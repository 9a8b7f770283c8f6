"""A trace reduced to units × tokens, such that no outlier and no NaN is lost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records.record import StepRecord
from llmlab.inspect.records.worst import KINDS, Peaks
from llmlab.placement.units import Unit

MOST_COLUMNS = 160
FAULT = "Wrong"  # the kind of a spot whose values are finite
_IN_HEAD = ("head.", "ln_final", "logits")  # every model's head has the same sites
# What a map can show, by the name that `Trace.plot` takes.
METRICS = {
    "overview": "largest magnitude at any site in the block",
    "range": "largest share of the dtype's range at any site",
    "time": "seconds for each token (a prompt's share equally)",
    "error": "relative error of the block's output",
}


@dataclass(frozen=True)
class Grid:
    """Each array is `[units, columns]`. A column shows the worst of `stride` tokens."""

    units: list[Unit]
    values: npt.NDArray[np.float32]  # NaN is no data
    kinds: npt.NDArray[np.int8]  # of the first non-finite value in the unit
    tokens: npt.NDArray[np.int64]  # which is the worst
    sites: npt.NDArray[np.object_] | None  # and where
    n_tokens: int
    stride: int


class Spot(NamedTuple):
    """Where to mark an onset or a fault."""

    depth: int
    token: int
    kind: str
    site: str


def spot_of(failure: Onset | Fault, n_units: int) -> Spot:
    ends = n_units - 1 if failure.site.startswith(_IN_HEAD) else 0
    depth = ends if failure.block is None else failure.block + 1
    kind = failure.kind if isinstance(failure, Onset) else FAULT
    assert failure.token is not None  # every site has a token axis; `watch` makes its own spots
    return Spot(depth, failure.token, kind, failure.site)


def grid_of(
    steps: Sequence[StepRecord],
    row: int,
    most_columns: int,
    metric: str = "overview",
    errors: Sequence[Peaks] = (),
) -> Grid:
    """`errors` are those of the leading steps against a baseline."""
    values, kinds, sites = [], [], []
    for index, step in enumerate(steps):
        bad = step.worst.bad
        cells = step.worst.used if metric == "range" else step.worst.absmax
        if metric in ("time", "error"):
            cells = Peaks.blank(bad.values.shape)
        if metric == "time":
            seconds = [times.total for times in step.times.values()]
            cells.values[:] = np.array(seconds)[:, None, None] / step.ids.shape[1]
        elif metric == "error" and index < len(errors):
            cells = errors[index]
        values.append(cells.values[:, row])
        kinds.append(bad.values[:, row])
        sites.append(np.where(kinds[-1] > 0, bad.sites[:, row], cells.sites[:, row]))
    units = list(steps[0].settings.placement)
    return pooled(units, np.hstack(values), np.hstack(kinds), most_columns, np.hstack(sites))


def pooled(
    units: list[Unit],
    values: npt.NDArray[np.float32],
    kinds: npt.NDArray[Any],
    most_columns: int = MOST_COLUMNS,
    sites: npt.NDArray[np.object_] | None = None,
) -> Grid:
    """From a column for each token to at most `most_columns`."""
    n_tokens = values.shape[1]
    stride = -(-n_tokens // most_columns)
    edges = np.arange(0, n_tokens, stride)
    # NaN outranks the infinities, and they outrank every float32.
    rank = np.where(kinds > 0, 1e39 * (len(KINDS) + 1.0 - kinds.astype(np.float64)), values)
    rank = np.pad(np.nan_to_num(rank, nan=-1), ((0, 0), (0, -n_tokens % stride)), "edge")
    tokens = edges + rank.reshape(len(units), -1, stride).argmax(2)
    return Grid(
        units,
        np.fmax.reduceat(values, edges, axis=1),
        np.take_along_axis(kinds, tokens, 1).astype(np.int8),
        tokens,
        None if sites is None else np.take_along_axis(sites, tokens, 1),
        n_tokens,
        stride,
    )


def colour_range(grid: Grid, limit: float | None) -> tuple[float, float, float | None]:
    """The ends of a logarithmic scale, and the limit if the values come near enough to mark it."""
    positive = grid.values[(grid.values > 0) & np.isfinite(grid.values)].astype(np.float64)
    low, high = (float(positive.min()), float(positive.max())) if positive.size else (1.0, 10.0)
    if limit is not None and high <= limit / 100:
        limit = None
    high = max(high, 10 * low, 1.3 * limit if limit else 0)
    if (grid.values == 0).any():  # or the least value would look like none
        low /= max(2, (high / low) ** 0.15)
    return low, high, limit


def limit_of(metric: str, dtypes: Collection[str]) -> tuple[float | None, str]:
    """The value at which a metric means overflow, and its name."""
    if metric == "overview" and "float16" in dtypes:
        return float(np.finfo(np.float16).max), "float16 limit"
    return (1.0, "limit") if metric == "range" else (None, "")
