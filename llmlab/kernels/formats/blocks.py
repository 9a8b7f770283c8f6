"""GGUF's formats. A row is a series of blocks, and each block holds its own scales.

The `gguf` package packs them, and can widen them all, but only on the CPU. So the common ones are
also widened here in PyTorch, to the same bits, on whichever device holds them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmlab.kernels.formats.bits import fields, from_e2m1, in_order
from llmlab.kernels.formats.packed import TILE, Format, Part, Parts


@dataclass(frozen=True)
class Blocks(Format):
    name: str  # GGUF's, in lower case

    @property
    def block(self) -> int:
        return _sizes(self.name)[0]

    def parts(self, columns: int) -> tuple[Part, ...]:
        values, n_bytes = _sizes(self.name)
        return (Part("blocks", torch.uint8, columns // values * n_bytes),)

    def widen(self, parts: Parts, columns: int) -> Tensor:
        raw = parts["blocks"]
        if self.name in _WIDEN:
            return _WIDEN[self.name](raw.reshape(-1, _sizes(self.name)[1])).view(-1, columns)
        with np.errstate(all="ignore"):  # a NaN or infinite scale is kept, for a trace to report
            wide = _gguf().dequantize(raw.cpu().numpy(), _kind(self.name))
        return torch.from_numpy(wide).to(raw.device)

    def pack(self, matrix: Tensor) -> Parts:
        tiles = matrix.split(max(1, TILE // matrix.shape[1]))
        with np.errstate(all="ignore"):
            raw = [_gguf().quantize(tile.numpy(), _kind(self.name)) for tile in tiles]
        blocks = torch.from_numpy(np.concatenate(raw))
        if self.name == "mxfp4":  # the package would make a NaN finite; these bytes are infinite
            spoiled = ~matrix.isfinite().reshape(-1, self.block).all(1)
            blocks.view(len(spoiled), -1)[spoiled] = 255
        return {"blocks": blocks}


def block_names() -> list[str]:
    return [
        kind.name.lower() for kind, (values, _) in _gguf().GGML_QUANT_SIZES.items() if values > 1
    ]


def _gguf() -> Any:
    import gguf

    return gguf


def _kind(name: str) -> Any:
    return _gguf().GGMLQuantizationType[name.upper()]


@cache
def _sizes(name: str) -> tuple[int, int]:
    """The values and the bytes in one block."""
    values, n_bytes = _gguf().GGML_QUANT_SIZES[_kind(name)]
    return values, n_bytes


# Each of these takes `[blocks, bytes]`, and gives a block's values in order.


def _half(raw: Tensor, at: int) -> Tensor:
    return raw[:, at : at + 2].reshape(-1).clone().view(torch.float16).float()[:, None]


def _nibbles(raw: Tensor, run: int) -> Tensor:
    """Of each `run` bytes, the low halves come first, and then the high ones."""
    return fields(torch.unflatten(raw, 1, (-1, run)), 4, 2).flatten(1)


def _five_bits(raw: Tensor) -> Tensor:
    return _nibbles(raw[:, 4:], 16) | in_order(raw[:, :4], 1) << 4


def _with_minimums(raw: Tensor, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K have a six-bit scale and a six-bit minimum for each 32 values."""
    first, rest = raw[:, 4:12].view(-1, 2, 4), fields(raw[:, 12:16], 4, 1)
    scales, minimums = torch.cat([first & 63, rest | first >> 6 << 4], 2).unbind(1)
    scales, minimums = _half(raw, 0) * scales, _half(raw, 2) * minimums
    return scales[..., None] * codes.view(-1, 8, 32) - minimums[..., None]


def _q5_k(raw: Tensor) -> Tensor:
    fifth = fields(raw[:, 16:48], 1, 1).flatten(1)
    return _with_minimums(raw, _nibbles(raw[:, 48:], 32) | fifth << 4)


def _q6_k(raw: Tensor) -> Tensor:
    high = fields(torch.unflatten(raw[:, 128:192], 1, (2, 32)), 2, 2).flatten(1)
    codes = (_nibbles(raw[:, :128], 64) | high << 4).view(-1, 16, 16).float() - 32
    return (_half(raw, 208) * raw[:, 192:208].view(torch.int8))[..., None] * codes


def _mxfp4(raw: Tensor) -> Tensor:
    """The scale is 2^(byte - 127). Half of that fits a float32 for every byte."""
    half_scale = torch.exp2(raw[:, :1].float() - 128)
    return half_scale * (2 * from_e2m1(_nibbles(raw[:, 1:], 16)))


_WIDEN: dict[str, Callable[[Tensor], Tensor]] = {
    "q8_0": lambda raw: _half(raw, 0) * raw[:, 2:].view(torch.int8),
    "q5_1": lambda raw: _half(raw, 0) * _five_bits(raw[:, 4:]) + _half(raw, 2),
    "q5_0": lambda raw: _half(raw, 0) * (_five_bits(raw[:, 2:]).float() - 16),
    "q4_1": lambda raw: _half(raw, 0) * _nibbles(raw[:, 4:], 16) + _half(raw, 2),
    "q4_0": lambda raw: _half(raw, 0) * (_nibbles(raw[:, 2:], 16).float() - 8),
    "q4_k": lambda raw: _with_minimums(raw, _nibbles(raw[:, 16:], 32)),
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "mxfp4": _mxfp4,
}
