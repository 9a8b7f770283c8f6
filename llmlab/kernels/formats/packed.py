"""A weight that stays in its quantised format, and what such a format must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 2**20  # values that are widened at a time: few enough to stay in the CPU's cache
_ALIGNED = 16  # bytes; each of several parts starts at a multiple
Parts = Mapping[str, Tensor]


class Part(NamedTuple):
    """One of the arrays that a matrix is packed into, such as its codes or its scales."""

    name: str
    dtype: torch.dtype
    columns: int
    step: int | None = 1  # the matrix's rows that share one of its rows; None is all of them

    def rows(self, of_matrix: int) -> int:
        return 1 if self.step is None else -(-of_matrix // self.step)


class Format(ABC):
    """A frozen dataclass, so that equal formats hash alike."""

    name: str  # what kernels and users know it by

    @property
    def block(self) -> int:
        """A row's length must be a multiple of this."""
        return 1

    @abstractmethod
    def parts(self, columns: int) -> tuple[Part, ...]:
        """Of a matrix that is so wide."""

    @abstractmethod
    def widen(self, parts: Parts, columns: int) -> Tensor:
        """Float32 `[rows, columns]`. Each part has a row for each of those, or one for them all."""

    def pack(self, matrix: Tensor) -> Parts:
        """The parts that come nearest to a float32 matrix on the CPU."""
        raise NotImplementedError

    def in_runs(self, rows: int) -> "Format":
        """The format of a matrix that is put together from runs of so many of this one's rows."""
        return self

    def nbytes(self, rows: int, columns: int) -> int:
        return offsets(self, rows, columns)[-1]


@lru_cache(maxsize=4096)
def offsets(format: Format, rows: int, columns: int) -> tuple[int, ...]:
    """Where each part starts in a matrix's bytes, and then where the last one ends."""
    parts, starts = format.parts(columns), [0]
    for part in parts:
        end = starts[-1] + part.rows(rows) * part.columns * part.dtype.itemsize
        starts.append(end + -end % _ALIGNED if parts[1:] else end)
    return tuple(starts)


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix `[rows, columns]`, or a stack of them, as bytes.

    Its values are those that its format widens to, rounded to `dtype`. All its parts lie in the one
    tensor `data`, so that it is held, counted and moved like any other weight.
    """

    format: Format
    shape: tuple[int, ...]
    data: Tensor  # uint8, [bytes] or [matrices, bytes]
    dtype: torch.dtype = torch.float32

    @staticmethod
    def of(format: Format, shape: tuple[int, ...], parts: Parts) -> "Packed":
        """From parts `[rows, columns]`, or `[matrices, rows, columns]`, which it copies."""
        device = next(iter(parts.values())).device
        size = (*shape[:-2], format.nbytes(*shape[-2:]))
        packed = Packed(format, shape, torch.zeros(size, dtype=torch.uint8, device=device))
        for name, room in packed.parts.items():
            room.copy_(parts[name])
        return packed

    @staticmethod
    def nearest(format: Format, weight: Tensor) -> "Packed":
        """`weight`, which is on the CPU, rounded to the format."""
        if weight.ndim == 2:
            return Packed.of(format, tuple(weight.shape), format.pack(weight.float().contiguous()))
        data = torch.stack([Packed.nearest(format, matrix).data for matrix in weight])
        return Packed(format, tuple(weight.shape), data)

    @cached_property
    def parts(self) -> dict[str, Tensor]:
        """Views of `data`, each `[rows, columns]` or `[matrices, rows, columns]`."""
        rows, columns = self.shape[-2:]
        found = {}
        for part, start in zip(
            self.format.parts(columns), offsets(self.format, rows, columns), strict=False
        ):
            size = part.rows(rows), part.columns
            raw = self.data.narrow(-1, start, size[0] * size[1] * part.dtype.itemsize)
            found[part.name] = raw.view(part.dtype).view(*self.shape[:-2], *size)
        return found

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, matrix: int) -> "Packed":
        """One matrix of a stack, without a copy."""
        assert self.ndim == 3
        return replace(self, shape=self.shape[1:], data=self.data[matrix])

    def rows(self, which: slice | Tensor) -> Tensor:
        """Some rows of a matrix, widened. A tensor of their numbers is on its device."""
        n_rows, columns = self.shape
        chosen = {}
        for part in self.format.parts(columns):
            index: slice | Tensor = slice(None) if part.step is None else which
            if part.step not in (None, 1):
                index = torch.arange(n_rows, device=self.device)[which] // part.step
            chosen[part.name] = self.parts[part.name][index]
        return self.format.widen(chosen, columns).to(self.dtype)

    def widened(self) -> Tensor:
        """All of it as an ordinary tensor."""
        if self.ndim == 3:
            return torch.stack([self[matrix].widened() for matrix in range(len(self))])
        dense = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        step = max(1, TILE // self.shape[1])
        for start in range(0, len(self), step):
            dense[start : start + step] = self.rows(slice(start, start + step))
        return dense

    def between(self, start: int, stop: int, run: int) -> "Packed":
        """Consecutive rows of each matrix. In a format of one part, that takes no copy."""
        if len(self.parts) > 1:
            return self.cut(torch.arange(start, stop), run)
        row = self.format.nbytes(1, self.shape[-1])
        shape = (*self.shape[:-2], stop - start, self.shape[-1])
        return replace(self, shape=shape, data=self.data[..., start * row : stop * row])

    def cut(self, rows: Tensor, run: int) -> "Packed":
        """A copy of these rows of each matrix. They come in aligned runs of `run` neighbours."""
        format, columns = self.format.in_runs(run), self.shape[-1]
        parts = dict(self.parts)
        for old, new in zip(self.format.parts(columns), format.parts(columns), strict=True):
            if old.step and new.step:
                parts[old.name] = parts[old.name][..., rows[:: new.step] // old.step, :]
        cut = Packed.of(format, (*self.shape[:-2], len(rows), columns), parts)
        return replace(cut, dtype=self.dtype)


Weight = Tensor | Packed


def dense(weight: Weight) -> Tensor:
    return weight.widened() if isinstance(weight, Packed) else weight


def rows_of(weight: Weight, which: slice | Tensor) -> Tensor:
    """Some rows of a matrix, as an ordinary tensor."""
    return weight.rows(which) if isinstance(weight, Packed) else weight[which]
