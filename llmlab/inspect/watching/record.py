"""What `watch` holds: plain data, with no reference to the module."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.watching import ops


class Place(NamedTuple):
    """A module, and the numbered layer that it is in."""

    path: str
    label: str  # the path, or for the top module its class
    block: int | None
    row: str | None  # in the overview; None is before or after the blocks
    is_block: bool
    is_norm: bool


class OpRecord(NamedTuple):
    place: Place
    op: str
    device: torch.device
    dtype: torch.dtype
    absmax: float
    rms: float
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    # [4, tokens]: absmax, then the three counts. None if the step has one token, or the output
    # has no token axis.
    by_token: npt.NDArray[np.float64] | None = None


@dataclass
class Step:
    """One outermost call. A module that takes no tokens has `batch == 0` and one column."""

    batch: int = 0
    tokens: int = 1
    past: int = 0  # tokens in the cache that it was given
    ops: list[OpRecord] = field(default_factory=list)

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Step":
        names = ("decoder_input_ids", "input_ids", "inputs_embeds")
        given = [*map(kwargs.get, names), *args[:1]]
        x = next((x for x in given if isinstance(x, Tensor)), None)
        if x is None or x.is_nested or x.ndim != (3 if x.dtype in ops.FLOATS else 2):
            return Step()
        # transformers' cache, whose keyword differs between versions
        caches = [value for value in kwargs.values() if hasattr(value, "get_seq_length")]
        return Step(len(x), max(x.shape[1], 1), int(caches[0].get_seq_length()) if caches else 0)

    def grid(self, x: Tensor) -> Tensor | None:
        """`x` as `[batch, heads or 1, tokens, width]`, if its shape shows which axis is which."""
        batch, tokens, shape = self.batch, self.tokens, x.shape
        if not batch or x.ndim < 2:
            return None
        if x.ndim == 4 and (shape[0], shape[2]) == (batch, tokens):
            return x
        if x.ndim == 4 and shape[:2] == (batch, tokens):
            return x.transpose(1, 2)
        if x.ndim == 3 and shape[1] == tokens and shape[0] % batch == 0:
            return torch.unflatten(x, 0, (batch, -1))
        if x.ndim == 2 and shape[0] == batch * tokens:
            return torch.unflatten(x, 0, (batch, 1, tokens))
        return None


@dataclass
class Log:
    name: str
    steps: list[Step] = field(default_factory=list)
    onsets: list[Onset] = field(default_factory=list)
    cells: list[tuple[int, int]] = field(default_factory=list)  # of each onset: op number, token
    returned_mask: bool = False
    unread: int = 0  # outputs that could not be measured
    weights: dict[str, int] = field(default_factory=dict)  # bytes, by device
    dtypes: list[str] = field(default_factory=list)  # of the weights
