"""A cause, and the words for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.onsets.onset import Cause
from llmlab.inspect.wording import exceeds, spell


class Finding(NamedTuple):
    cause: Cause
    words: str
    value: float | None = None

    @staticmethod
    def overflow(value: float, dtype: torch.dtype, where: str = "") -> "Finding":
        return Finding("overflow", where + exceeds(value, dtype), value)

    @staticmethod
    def overflow_on_the_way(true: float) -> "Finding":
        words = f"the true value is {spell(true)}, but a step on the way to it is out of range"
        return Finding("overflow", words, true)


def first_beyond(values: Tensor, dtype: torch.dtype) -> float | None:
    """The first value that `dtype` cannot hold."""
    over = values[values.isfinite() & (values.abs() > torch.finfo(dtype).max)]
    return float(over[0]) if len(over) else None
