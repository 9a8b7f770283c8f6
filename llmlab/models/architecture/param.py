"""One parameter as the decoder reads it, and where its values are in a checkpoint."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.placement.units import Unit


@dataclass(frozen=True)
class Param:
    """All or part of a stored tensor, or of one such tensor for each expert."""

    name: str  # with a "*" for the expert's number, if each has a tensor of its own
    stored_shape: tuple[int, ...]  # of one stored tensor
    shape: tuple[int, ...]  # as the decoder reads it
    transposed: bool = False  # a matrix is stored [in, out]
    part: tuple[int, int, int] | None = None  # groups of rows, and the start and size within each
    flipped: bool = False  # the decoder reads each group's matrix transposed
    paired_heads: int = 0  # each of so many heads has its two halves' rows in turn
    routed: bool = False  # the first axis of `shape` is the experts
    wide: bool = False  # it stays in float32, whatever its unit's dtype
    widened: bool = False  # the file is quantised, so a tensor is float32 before it is cast

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def scattered(self) -> bool:
        """Whether each expert has a tensor of its own."""
        return self.routed and "*" in self.name

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the stored tensors that it is made from."""
        if not self.scattered:
            return (self.name,)
        return tuple(self.name.replace("*", str(expert)) for expert in range(self.shape[0]))

    def of_expert(self, expert: int) -> "Param":
        """One expert's share of a `scattered` parameter."""
        return replace(self, name=self.names[expert], shape=self.shape[1:], routed=False)

    def dtype_in(self, dtype: torch.dtype) -> torch.dtype:
        """Its dtype in a unit of this one."""
        return at_least_float32(dtype) if self.wide else dtype

    def view(self, stored: Tensor) -> Tensor:
        """Its values in order, without a copy. Its rows may be spread over several axes.

        A `scattered` parameter has no such view, but `of_expert` has.
        """
        assert not self.scattered
        tensor, rows = stored.mT if self.transposed else stored, int(self.routed)
        if self.paired_heads:
            return torch.unflatten(tensor, 0, (self.paired_heads, -1, 2)).transpose(1, 2)
        if self.part is not None:
            groups, start, size = self.part
            tensor = torch.unflatten(tensor, rows, (groups, -1)).narrow(rows + 1, start, size)
        return tensor.mT if self.flipped else tensor

    def locate(self, index: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
        """The stored tensor that holds one of its elements, and the element's index there."""
        if self.scattered:
            return self.of_expert(index[0]).locate(index[1:])
        view = self.view(torch.empty(self.stored_shape, device="meta"))
        in_view = np.unravel_index(np.ravel_multi_index(index, self.shape), tuple(view.shape))
        offset = view.storage_offset() + np.dot(in_view, view.stride())
        return self.name, tuple(map(int, np.unravel_index(offset, self.stored_shape)))


Params = dict[Unit, dict[str, Param]]  # by unit, then by role: "attn.q.weight", "ln1.bias"


def stored_shapes(params: Params) -> dict[str, tuple[int, ...]]:
    """Every stored tensor that the parameters are made from, by name."""
    every = (param for unit in params.values() for param in unit.values())
    return {name: param.stored_shape for param in every for name in param.names}
