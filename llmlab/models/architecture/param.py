"""One parameter as the decoder reads it, and where its values are in a checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.kernels.formats.packed import Format, Packed, Weight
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
    packable: bool = False  # its op can read it packed
    stored_format: Format | None = None  # if the checkpoint has it packed, with its rows whole
    # What it is held in. None, as in a checkpoint's own `Params`, is an ordinary tensor. See
    # `weights/packing.py`.
    format: Format | None = None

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

    @cached_property
    def held_shape(self) -> tuple[int, ...]:
        """Of the tensor that holds it, which has bytes if it is packed."""
        if self.format is None:
            return self.shape
        return *self.shape[:-2], self.format.nbytes(*self.shape[-2:])

    def held_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.uint8 if self.format else self.dtype_in(dtype)

    def nbytes(self, dtype: torch.dtype) -> int:
        return math.prod(self.held_shape) * self.held_dtype(dtype).itemsize

    def weight(self, held: Tensor, dtype: torch.dtype) -> Weight:
        """What an op is given, in a unit of `dtype`, for the tensor that holds it."""
        return held if self.format is None else Packed(self.format, self.shape, held, dtype)

    @property
    def kept_format(self) -> Format | None:
        """The format that it has if its stored codes and scales are kept as they are."""
        if self.stored_format is None or not self.packable or self.transposed:
            return None
        return self.stored_format.in_runs(self._run) if self._run else self.stored_format

    def cut(self, stored: Packed) -> Packed:
        """`view` of a packed tensor, which has one matrix or the whole stack."""
        if not self._run:
            return stored
        if self.part and self.part[0] == 1:
            return stored.between(self.part[1], self.part[1] + self.part[2], self._run)
        numbers = torch.arange(stored.shape[-2], device="cpu")[:, None]
        return stored.cut(replace(self, routed=False).view(numbers).flatten(), self._run)

    @property
    def _run(self) -> int:
        """Its rows lie in aligned runs of so many in the stored tensor. 0 is all of that."""
        if self.part is None:
            return int(bool(self.paired_heads))
        groups, start, size = self.part
        return math.gcd(start, size, self.stored_shape[-2] // groups if groups > 1 else 0)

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


def with_stored_formats(params: Params, format_of: Callable[[str], Format | None]) -> Params:
    """`format_of` takes a stored tensor's name. Experts stay packed only if all are alike."""

    def marked(param: Param) -> Param:
        formats = set(map(format_of, param.names))
        return replace(param, stored_format=formats.pop()) if len(formats) == 1 else param

    return {unit: {role: marked(p) for role, p in own.items()} for unit, own in params.items()}


def stored_shapes(params: Params) -> dict[str, tuple[int, ...]]:
    """Every stored tensor that the parameters are made from, by name."""
    every = (param for unit in params.values() for param in unit.values())
    return {name: param.stored_shape for param in every for name in param.names}
