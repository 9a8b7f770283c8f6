"""A trace reduced to units × tokens, such that no outlier and no NaN is lost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from llmlab.inspect import stats
from llmlab.inspect.record import StepRecord
from llmlab.placement.units import Unit

MOST_COLUMNS = 160
KINDS = ("nan", "+inf", "-inf")  # a cell's kind is 1 + its place here, or 0 if it is finite


@dataclass(frozen=True)
class Grid:
    units: list[Unit]
    absmax: npt.NDArray[np.float32]  # [units, columns] over all of a unit's sites; NaN is no data
    kinds: npt.NDArray[np.int8]  # of the first non-finite value in the unit
    n_tokens: int
    stride: int  # tokens in a column


def grid_of(steps: Sequence[StepRecord], row: int, most_columns: int) -> Grid:
    units = list(steps[0].settings.placement)
    place = {unit: index for index, unit in enumerate(units)}
    n_tokens = sum(step.ids.shape[1] for step in steps)
    absmax = np.full((len(units), n_tokens), np.nan, np.float32)
    kinds = np.zeros(absmax.shape, np.int8)
    start = 0
    for step in steps:
        tokens = slice(start, start := start + step.ids.shape[1])
        for record in step.sites.values():
            m, cells = record.measurement[:, row], (place[record.site.unit], tokens)
            present = np.where(m[stats.FINITE] > 0, m[stats.ABSMAX], np.nan)
            absmax[cells] = np.fmax(absmax[cells], present)
            bad = m[stats.NAN :] > 0
            kinds[cells] = np.where(
                kinds[cells] > 0, kinds[cells], (bad.argmax(0) + 1) * bad.any(0)
            )
    return pooled(units, absmax, kinds, most_columns)


def pooled(
    units: list[Unit],
    absmax: npt.NDArray[np.float32],
    kinds: npt.NDArray[np.int8],
    most_columns: int = MOST_COLUMNS,
) -> Grid:
    """From a column for each token to at most `most_columns`, each the worst of its tokens."""
    n_tokens = absmax.shape[1]
    stride = -(-n_tokens // most_columns)
    edges = np.arange(0, n_tokens, stride)
    finite = len(KINDS) + 1  # so that the minimum prefers NaN, then an infinity
    worst = np.minimum.reduceat(np.where(kinds > 0, kinds, finite), edges, axis=1) % finite
    return Grid(units, np.fmax.reduceat(absmax, edges, axis=1), worst, n_tokens, stride)
