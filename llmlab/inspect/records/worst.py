"""One pass, reduced to the worst site of each unit at each token."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from llmlab.inspect.records import stats
from llmlab.placement.units import Unit

if TYPE_CHECKING:
    from llmlab.inspect.records.record import SiteRecord

KINDS = ("nan", "+inf", "-inf")  # a cell's kind is 1 + its place here, or 0 if it is finite


class Peaks(NamedTuple):
    """A value, and the name of the site that has it. Each is `[units, batch, tokens]`."""

    values: npt.NDArray[Any]
    sites: npt.NDArray[np.object_]

    @staticmethod
    def blank(shape: tuple[int, ...]) -> "Peaks":
        return Peaks(np.full(shape, np.nan, np.float32), np.full(shape, "", object))


class Worst(NamedTuple):
    absmax: Peaks  # NaN where no value is finite
    used: Peaks  # the share of its dtype's range
    bad: Peaks  # the kind of the first non-finite value


@cache
def largest_value(dtype: str) -> float:
    return torch.finfo(getattr(torch, dtype)).max


def worst_of(records: Sequence["SiteRecord"], units: Sequence[Unit], shape: torch.Size) -> Worst:
    """`shape` is that of the pass's tokens."""
    # A row of record numbers for each unit, filled up with that of a last, empty record.
    numbers: dict[Unit, list[int]] = {unit: [] for unit in units}
    for number, record in enumerate(records):
        numbers[record.site.unit].append(number)
    width = max(map(len, numbers.values())) + 1
    table = np.array([row + [len(records)] * (width - len(row)) for row in numbers.values()])
    m = np.array([*(r.measurement for r in records), np.zeros((6, *shape), np.float32)])
    names = np.array([*(r.site.name for r in records), ""], object)
    limits = np.array([*(largest_value(r.dtype) for r in records), 1.0], np.float32)

    def pick(values: npt.NDArray[Any], rank: npt.NDArray[Any]) -> Peaks:
        chosen = table[np.arange(len(units))[:, None, None], rank[table].argmax(1)]
        return Peaks(np.take_along_axis(values, chosen, 0), names[chosen])

    absmax = np.where(m[:, stats.FINITE] > 0, m[:, stats.ABSMAX], np.nan)
    used = absmax / limits[:, None, None]
    bad = m[:, stats.NAN :] > 0
    kinds = ((bad.argmax(1) + 1) * bad.any(1)).astype(np.int8)
    return Worst(
        pick(absmax, np.nan_to_num(absmax, nan=-1)),
        pick(used, np.nan_to_num(used, nan=-1)),
        pick(kinds, kinds > 0),
    )
