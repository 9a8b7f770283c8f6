"""Weights that are `(code - zero) * scale`: GPTQ, AWQ and compressed-tensors' integers."""

from dataclasses import replace

import torch
from torch import Tensor

from llmlab.kernels.formats import bits
from llmlab.kernels.formats.packed import Parts
from llmlab.kernels.formats.scaled import Integers
from llmlab.models.checkpoint.formats.tensor_file import Scale
from llmlab.models.checkpoint.quantised.group import (
    REALS,
    Shape,
    Stored,
    Unreadable,
    Weight,
    count,
)
from llmlab.models.checkpoint.quantised.stated import fitted

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies


class _IntegerWeight(Weight):
    format: Integers
    _order: Stored | None = None  # each column's group

    def _set_format(self, stated: Integers, rows: int, columns: int) -> int:
        """Gives the number of groups in a row."""
        format = fitted(stated, columns)
        if not isinstance(format, Integers):
            raise Unreadable(f"the rows of {self.name}, {columns:,} long, end within a byte")
        self.shape, self.format = (rows, columns), format
        return count(columns, format.group)

    def _take_scales(self, name: str, *shapes: Shape) -> None:
        self._scales = self._take(name, REALS, *shapes)
        self.scale_tensors = (self._scales,)
        dtype = torch.float32 if self._scales.dtype == torch.float64 else self._scales.dtype
        self.format = replace(self.format, scale_dtype=dtype)

    def _take_order(self, name: str) -> None:
        """The table of act-order. One that changes nothing is kept only if the config asks."""
        if name not in self._files and not self.format.reordered:
            return
        columns, size = self.shape[1], self.format.group
        stored = self._take(name, (torch.int32, torch.int64), (columns,))
        groups, n_groups = stored.peek(), count(columns, size)
        if (outside := (groups < 0) | (groups >= n_groups)).any():
            at = int(outside.nonzero()[0])
            raise Unreadable(f"{name}[{at}] is {int(groups[at])}, and there are {n_groups} groups")
        if self.format.reordered or (groups != torch.arange(columns, device="cpu") // size).any():
            self._order, self.format = stored, replace(self.format, reordered=True)

    def _groups(self) -> Parts:
        return {"groups": self._order.view()} if self._order else {}

    def _group_of(self, column: int) -> int:
        return int(self._order.view()[column]) if self._order else column // self.format.group

    def _unpacked(self, words: Tensor) -> Tensor:
        return bits.in_order(_bytes(words), self.format.bits)


class GptqWeight(_IntegerWeight):
    """Everything is stored `[in, out]`. Codes are packed along the inputs, zeros the outputs."""

    def _take_all(self, marker: str) -> None:
        module, stated = marker.removesuffix("qweight"), self._stated_format(Integers)
        self._codes = self._take_codes(marker, torch.int32, 2)
        per_word = 32 // stated.bits
        rows, columns = self._shape(per_word)
        groups = self._set_format(stated, rows, columns)
        self._take_scales(f"{module}scales", (groups, rows))
        self._zeros = self._take(f"{module}qzeros", [torch.int32], (groups, count(rows, per_word)))
        self._take_order(f"{module}g_idx")

    def _shape(self, per_word: int) -> tuple[int, int]:
        return self._codes.shape[1], self._codes.shape[0] * per_word

    def _parts(self, matrix: int | None) -> Parts:
        zeros = self._unpacked(self._zeros.view())[:, : self.shape[0]]
        if self._stated.zeros_less_one:  # so a zero of 0 has wrapped round to the largest code
            zeros = zeros + 1 & 2**self.format.bits - 1
        scales = self._scales.view().T
        return {"codes": self._by_row(), "scales": scales, "zeros": zeros.T, **self._groups()}

    def _by_row(self) -> Tensor:
        return _bytes(self._codes.view().T)

    def scales_of(self, index: Shape) -> list[Scale]:
        return [self._scales.scale(self._group_of(index[1]), index[0])]


class AwqWeight(GptqWeight):
    """GPTQ's names, but the codes too are packed along the outputs, and interleaved."""

    def _shape(self, per_word: int) -> tuple[int, int]:
        return self._codes.shape[1] * per_word, self._codes.shape[0]

    def _unpacked(self, words: Tensor) -> Tensor:
        return super()._unpacked(words).view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1)

    def _by_row(self) -> Tensor:
        return bits.as_bytes(self._unpacked(self._codes.view()).T, 4)


class CompressedWeight(_IntegerWeight):
    """Codes that are packed into words with an offset, or else one in each signed byte."""

    def _take_all(self, marker: str) -> None:
        stated, self._in_words = self._stated_format(Integers), marker != self.name
        if self._in_words:
            sizes = self._take(f"{self.name}_shape", (torch.int64, torch.int32), (2,))
            rows, columns = sizes.peek().tolist()
            words = rows, count(columns * stated.bits, 32)
            self._codes = self._take(marker, [torch.int32], words)
        else:
            self._codes, stated = self._take_codes(marker, torch.int8, 2), replace(stated, bits=8)
            rows, columns = self._codes.shape
        groups = self._set_format(stated, rows, columns)
        self._take_scales(f"{self.name}_scale", (rows, groups), *[(1, 1)] * (groups == 1))
        self._zeros: Stored | None = None
        if stated.zeros or f"{self.name}_zero_point" in self._files:
            self._take_zeros(f"{self.name}_zero_point")
        self._take_order(f"{self.name}_g_idx")

    def _take_zeros(self, name: str) -> None:
        """They are packed down the rows, or else signed bytes."""
        rows, groups = self._scales.shape
        packed = self._take(name, (torch.int32, torch.int8)).dtype == torch.int32
        rows = count(rows * self.format.bits, 32) if packed else rows
        self._zeros = self._take(name, (torch.int32, torch.int8), (rows, groups))
        self.format = replace(self.format, zeros=True)

    def _parts(self, matrix: int | None) -> Parts:
        codes, middle = _bytes(self._codes.view()), 2 ** (self.format.bits - 1)
        codes = codes[:, : self.shape[1] // self.format.block] if self._in_words else codes ^ middle
        parts = {"codes": codes, "scales": self._scales.view(), **self._groups()}
        if self._zeros and self._zeros.dtype == torch.int8:
            parts["zeros"] = self._zeros.view().int() + middle
        elif self._zeros:
            parts["zeros"] = self._unpacked(self._zeros.view().T).T[: self._scales.shape[0]]
        return parts

    def scales_of(self, index: Shape) -> list[Scale]:
        row = min(index[0], self._scales.shape[0] - 1)
        return [self._scales.scale(row, self._group_of(index[1]))]


def _bytes(words: Tensor) -> Tensor:
    """Each row's bytes."""
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
