"""The roundings that other engines apply to activations and to their KV cache.

Each is a round trip along the last axis: the values that remain after packing and unpacking.
"""

import re
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from llmlab.errors import unknown

_ROTATED = re.compile(r"(?P<name>.+)\+hadamard(?P<size>64|128|256|512|1024)")
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def rounded(x: Tensor, name: str) -> Tensor:
    """`x` after the rounding `name`, in float32.

    A name is a dtype's, one of llama.cpp's block types such as `"Q8_0"`, or bitsandbytes'
    `"int8_row"`. `"Q4_0+hadamard64"` rotates each 64 values first, and rotates them back after,
    as llama.cpp does with a quantised cache. A last block that is short is padded with zeros.
    """
    rotated = _ROTATED.fullmatch(name)
    rounding = _ROUNDINGS.get(rotated["name"] if rotated else name)
    if rounding is None:
        raise unknown("rounding", name, _ROUNDINGS)
    x = x.float()
    if not x.numel():
        return x
    if not rotated:
        return rounding(x)
    matrix = _hadamard(int(rotated["size"]))  # it is its own inverse
    return _in_blocks(len(matrix), lambda blocks: rounding(blocks @ matrix) @ matrix)(x)


def gelu_table(x: Tensor) -> Tensor:
    """GELU as llama.cpp has it on the CPU: the tanh formula, from float16 to float16."""
    x = x.float()
    looked_up = _half(F.gelu(_half(x), approximate="tanh"))
    return torch.where(x <= -10, 0.0, torch.where(x >= 10, x, looked_up))


def _half(x: Tensor) -> Tensor:
    return x.half().float()


def _inverse(scale: Tensor) -> Tensor:
    return torch.where(scale == 0, 0.0, 1 / scale)


def _extreme(x: Tensor) -> Tensor:
    """The first value of the largest magnitude, with its sign."""
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))


def _bytes(x: Tensor, *, half_scale: bool) -> Tensor:
    """Codes from -127 to 127."""
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x * _inverse(scale)).round() * (_half(scale) if half_scale else scale)


def _symmetric(x: Tensor, *, bits: int) -> Tensor:
    """The extreme value gets the lowest code, which has no positive twin."""
    zero = 1 << (bits - 1)
    scale = _extreme(x) / -zero
    codes = (x * _inverse(scale) + (zero + 0.5)).trunc().clamp(max=2 * zero - 1)
    return (codes - zero) * _half(scale)


def _affine(x: Tensor, *, bits: int) -> Tensor:
    low, high = x.aminmax(dim=-1, keepdim=True)
    scale = (high - low) / ((1 << bits) - 1)
    return ((x - low) * _inverse(scale) + 0.5).trunc() * _half(scale) + _half(low)


def _iq4_nl(x: Tensor) -> Tensor:
    """The nearest of 16 levels, and then the scale that best fits the large values."""
    levels = torch.tensor(_IQ4_LEVELS, dtype=x.dtype, device=x.device)
    scaled = (x * _inverse(_extreme(x) / levels[0])).contiguous()
    codes = levels[torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, right=True)]
    weighted = x * x * codes
    fit = (weighted * x).sum(-1, keepdim=True) * _inverse((weighted * codes).sum(-1, keepdim=True))
    return codes * _half(fit)


def _in_blocks(size: int, rounding: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        width = x.shape[-1]
        blocks = F.pad(x, (0, -width % size)).reshape(*x.shape[:-1], -1, size)
        return rounding(blocks).flatten(-2)[..., :width]

    return apply


@cache
def _hadamard(size: int) -> Tensor:
    signs = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device="cpu")
    matrix = signs
    while len(matrix) < size:
        matrix = torch.kron(signs, matrix)
    return matrix.mul(size**-0.5)


_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "float32": lambda x: x,
    "float16": _half,
    "bfloat16": lambda x: x.bfloat16().float(),
    "F8_E4M3": lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
    "Q8_0": _in_blocks(32, partial(_bytes, half_scale=True)),
    # It also stores each block's sum in float16, which shows in a product and not in the values.
    "Q8_1": _in_blocks(32, partial(_bytes, half_scale=True)),
    "Q8_K": _in_blocks(256, partial(_bytes, half_scale=False)),
    "Q5_0": _in_blocks(32, partial(_symmetric, bits=5)),
    "Q4_0": _in_blocks(32, partial(_symmetric, bits=4)),
    "Q5_1": _in_blocks(32, partial(_affine, bits=5)),
    "Q4_1": _in_blocks(32, partial(_affine, bits=4)),
    "IQ4_NL": _in_blocks(32, _iq4_nl),
    "int8_row": partial(_bytes, half_scale=False),
}
