"""The stored tensors that together hold one quantised weight."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from llmlab.kernels.formats.packed import Format, Packed, Parts
from llmlab.models.checkpoint.formats.mapped_file import FLOATS, MappedFile
from llmlab.models.checkpoint.formats.tensor_file import Scale, TensorFile
from llmlab.models.checkpoint.quantised.stated import Quantisation

Shape = tuple[int, ...]
F = TypeVar("F", bound=Format)

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
REALS = tuple(FLOATS.values())
_OTHERS = {
    **{"F8_E4M3": E4M3, "F8_E8M0": E8M0, "U8": torch.uint8},
    **{"I8": torch.int8, "I32": torch.int32, "I64": torch.int64},
}
# By their names in safetensors, and in a `torch.save` file.
DTYPES = _OTHERS | {str(dtype).removeprefix("torch."): dtype for dtype in _OTHERS.values()}


class Unreadable(Exception):
    """The tensors of a weight are incomplete, or contradict each other or the config."""


@dataclass(frozen=True)
class Stored:
    """One tensor in a file. `shape` may differ from the file's by axes of length 1."""

    name: str
    file: MappedFile
    dtype: torch.dtype
    shape: Shape

    def view(self, matrix: int | None = None) -> Tensor:
        """All of it, or one matrix's share of a stack. It may lie in a mapping of the file."""
        whole = self.file.view_as(self.name, self.dtype).reshape(self.shape)
        return (whole if matrix is None else whole[matrix]).contiguous()

    def peek(self) -> Tensor:
        """All of a small one that says how to read the weight. It downloads no shard."""
        return self.file.peek_as(self.name, self.dtype).reshape(self.shape).contiguous()

    def values(self, matrix: int | None = None) -> Tensor:
        """Of scales, in float32."""
        return _as_scales(self.view(matrix))

    def scale(self, *index: int, divides: bool = False) -> Scale:
        """One of its values, with the index that it has in the file."""
        value = float(_as_scales(self.view()[index]))
        place = np.ravel_multi_index(index, self.shape)
        stored = tuple(map(int, np.unravel_index(place, self.file.entries[self.name].shape)))
        return Scale(self.name, stored, value, math.isfinite(value) and not (divides and not value))


def _as_scales(stored: Tensor) -> Tensor:
    """A scale that is stored as a byte is a power of two."""
    return (stored.view(E8M0) if stored.dtype == torch.uint8 else stored).float()


class Weight(ABC):
    """A matrix `[out, in]`, or a stack of them. A subclass takes its tensors in `_take_all`."""

    shape: Shape
    format: Format
    scale_tensors: tuple[Stored, ...]

    def __init__(
        self, name: str, marker: str, files: Mapping[str, TensorFile], stated: Quantisation
    ) -> None:
        """`marker` is the tensor that showed this weight to be quantised."""
        self.name, self._files, self._stated = name, files, stated
        self.members: dict[str, Stored] = {}
        self._take_all(marker)

    def packed(self, matrix: int | None = None) -> Packed:
        """A matrix, which is one of a stack if `matrix` is given. It reads no other."""
        return Packed.of(self.format, self.shape[-2:], self._parts(matrix))

    @abstractmethod
    def scales_of(self, index: Shape) -> list[Scale]:
        """Those of one element."""

    @abstractmethod
    def _take_all(self, marker: str) -> None:
        """Check the tensors, and set `shape`, `format` and `scale_tensors`.

        It reads values only with `Stored.peek`, so that opening a checkpoint downloads no shard.
        """

    @abstractmethod
    def _parts(self, matrix: int | None) -> Parts:
        """In the order that `format` has."""

    def _take(self, name: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Stored:
        """The tensor of this name, which must have one of these dtypes, and of these shapes."""
        file = self._files.get(name)
        if not isinstance(file, MappedFile):
            raise Unreadable(f"{self.name} is quantised, and {name} is missing")
        entry = file.entries[name]
        dtype = entry.dtype or DTYPES.get(entry.stored_as)
        if dtype is None or dtype not in dtypes:
            wanted = " or ".join(str(each).removeprefix("torch.") for each in dtypes)
            raise Unreadable(f"{name} is {entry.stored_as}, not {wanted}")
        size = math.prod(entry.shape) * dtype.itemsize
        if not size or (entry.strides is None and entry.end - entry.start != size):
            raise Unreadable(
                f"{name} has {entry.end - entry.start:,} bytes for {list(entry.shape)}"
            )
        fitting = [each for each in shapes if _is_spelling(entry.shape, each)]
        if shapes and not fitting:
            wanted = " or ".join(str(list(each)) for each in shapes)
            raise Unreadable(f"{name} is {list(entry.shape)}, not {wanted}")
        self.members[name] = Stored(name, file, dtype, fitting[0] if shapes else entry.shape)
        return self.members[name]

    def _take_codes(self, name: str, dtype: torch.dtype, *axes: int) -> Stored:
        """The tensor that gives the weight its shape. It has one of these numbers of axes."""
        codes = self._take(name, [dtype])
        if len(codes.shape) not in axes:
            raise Unreadable(f"{name} is {list(codes.shape)}, and should have {axes[0]} axes")
        return codes

    def _stated_format(self, kind: type[F]) -> F:
        """What the config says of this module, or else of all that have this kind of format."""
        own = self._stated.format_of([self.name.removesuffix(".weight")])
        if isinstance(own, kind):
            return own
        formats = {rule.format for rule in self._stated.rules if isinstance(rule.format, kind)}
        if len(formats) != 1:
            raise Unreadable(f"the config does not say how {self.name} is quantised")
        return formats.pop()


def _is_spelling(stored: Shape, wanted: Shape) -> bool:
    """Axes of length 1 may be added or left out. They may not move: a row is no column."""
    if len(stored) == len(wanted):
        return stored == wanted
    return [n for n in stored if n != 1] == [n for n in wanted if n != 1]


def count(length: int, size: int) -> int:
    """The groups of `size` in `length`. The last may be short."""
    return -(-length // size)
