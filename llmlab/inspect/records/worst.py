"""One pass, reduced to the worst site of each unit at each token."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

KINDS = ("nan", "+inf", "-inf")  # a cell stores 1 + its kind's index here, or 0 if it is finite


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
