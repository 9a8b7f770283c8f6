"""Weights whose codes are small floats: FP8, NVFP4 and MXFP4."""

import torch

from llmlab.kernels.formats import bits
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Parts
from llmlab.kernels.formats.scaled import Fp8, Nvfp4
from llmlab.models.checkpoint.formats.tensor_file import Scale
from llmlab.models.checkpoint.quantised.group import (
    E4M3,
    E8M0,
    REALS,
    Shape,
    Unreadable,
    Weight,
    count,
)

_POWERS_OF_TWO = (torch.uint8, E8M0)


class Fp8Weight(Weight):
    """A scale for each tile, for each row, or for all. `_scale_inv` multiplies too."""

    format: Fp8
    _turned = False

    def _take_all(self, marker: str) -> None:
        self._codes = self._take_codes(marker, E4M3, 2, 3)
        self.format = self._tile = self._stated_format(Fp8)
        self.shape = self._codes.shape
        *stack, rows, columns = self.shape
        across = count(columns, self.format.tile_columns or columns)
        shapes = [(*stack, count(rows, self.format.tile_rows), across)]
        shapes += [(*stack, 1, 1)] * (self.format == Fp8())  # which is then held for each row
        names = [f"{marker}_scale", f"{marker}_scale_inv"]
        usual = names[self._stated.method == "FP8" and self.format != Fp8()]
        name = next((name for name in names if name in self._files), usual)
        self._scales = self._take(name, (*REALS, *_POWERS_OF_TWO), *shapes)
        self.scale_tensors = (self._scales,)

    def turn(self) -> None:
        """From now on, give the transpose of each stored matrix."""
        if not self._turned:
            *stack, columns, rows = self.shape
            self._turned, self.shape = True, (*stack, rows, columns)
            if self._scales.shape[-2:] != (1, 1) or self._tile != Fp8():
                self.format = Fp8(self._tile.tile_columns or rows, self._tile.tile_rows)

    def _parts(self, matrix: int | None) -> Parts:
        codes, scales = self._codes.view(matrix).view(torch.uint8), self._scales.values(matrix)
        if self._turned:
            codes, scales = codes.T, scales.T
        return {"codes": codes, "scales": scales}

    def scales_of(self, index: Shape) -> list[Scale]:
        row, column = reversed(index[-2:]) if self._turned else index[-2:]
        down = min(row // self._tile.tile_rows, self._scales.shape[-2] - 1)
        across = column // (self._tile.tile_columns or self._codes.shape[-1])
        return [self._scales.scale(*index[:-2], down, across)]


class Nvfp4Weight(Weight):
    """ModelOpt multiplies by the matrix's own scale, and compressed-tensors divides by it."""

    def _take_all(self, marker: str) -> None:
        self._codes = self._take_codes(marker, torch.uint8, 2, 3)
        *stack, rows, pairs = self._codes.shape
        self.shape, self.format = (*stack, rows, 2 * pairs), Nvfp4()
        self._divides = marker != self.name
        _check_width(marker, self.shape, 16)
        self._scales = self._take(f"{self.name}_scale", [E4M3], (*stack, rows, pairs // 8))
        name = self.name + ("_global_scale" if self._divides else "_scale_2")
        self._scale = self._take(name, REALS, (*stack, 1, 1))
        self.scale_tensors = (self._scales, self._scale)

    def _parts(self, matrix: int | None) -> Parts:
        scale = self._scale.values(matrix)
        return {
            "codes": self._codes.view(matrix),
            "scales": self._scales.view(matrix).view(torch.uint8),
            "scale": 1 / scale if self._divides else scale,
        }

    def scales_of(self, index: Shape) -> list[Scale]:
        *stack, row, column = index
        whole = self._scale.scale(*stack, 0, 0, divides=self._divides)
        return [self._scales.scale(*stack, row, column // 16), whole]


class Mxfp4Weight(Weight):
    """gpt-oss's `_blocks` and `_scales`, or compressed-tensors' `_packed` and `_scale`."""

    def _take_all(self, marker: str) -> None:
        in_blocks = marker.endswith("_blocks")
        self._codes = self._take_codes(marker, torch.uint8, *((4, 3) if in_blocks else (2, 3)))
        *outer, pairs = self._codes.shape
        if in_blocks and pairs != 16:
            raise Unreadable(f"{marker} has blocks of {pairs} bytes, not 16")
        self.shape = (*outer[:-1], 32 * outer[-1]) if in_blocks else (*outer, 2 * pairs)
        self.format = Blocks("mxfp4")
        _check_width(marker, self.shape, 32)
        name = self.name + ("_scales" if in_blocks else "_scale")
        self._scales = self._take(name, _POWERS_OF_TWO, (*self.shape[:-1], self.shape[-1] // 32))
        self.scale_tensors = (self._scales,)

    def _parts(self, matrix: int | None) -> Parts:
        """Here neighbours share a byte. In GGUF's block, elements j and j + 16 do."""
        scales = self._scales.view(matrix).view(torch.uint8)[..., None]
        codes = bits.in_order(self._codes.view(matrix).view(len(scales), -1, 16), 4)
        return {"blocks": torch.cat([scales, codes[..., :16] | codes[..., 16:] << 4], 2).flatten(1)}

    def scales_of(self, index: Shape) -> list[Scale]:
        return [self._scales.scale(*index[:-1], index[-1] // 32)]


def _check_width(codes: str, shape: Shape, block: int) -> None:
    if shape[-1] % block:
        raise Unreadable(f"{codes} has rows of {shape[-1]:,} values, no multiple of {block}")
