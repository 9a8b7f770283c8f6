"""The roundings that other engines apply to activations and to their KV cache.

Each is a round trip along the last axis: the values that remain after packing and unpacking.
"""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from llmlab.errors import unknown

_NAME = re.compile(
    r"(?P<type>\w+)(?P<turned>\+hadamard(?P<size>64|128|256|512|1024)?)?"
    r"((?P<paired>\+paired)|\+tiled(?P<keys>[1-9]\d{0,4})x(?P<each>[1-9]\d{0,4}))?"
)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def rounded(x: Tensor, name: str) -> Tensor:
    """`x` after the rounding `name`, in float32.

    A name is a dtype's, one of llama.cpp's block types such as `"Q8_0"`, or bitsandbytes'
    `"int8_row"`. A last block that is short is padded with zeros. Endings say how llama.cpp holds
    the values, as in `"Q4_0+hadamard64+paired"`. Each is undone after the rounding:

    - `+paired`: the channels are first put in the order 0, half, 1, half + 1 and so on
    - `+tiled16x2`: or the heads, 2 for each of 16 key heads, in the order 0, 2, 4 … 1, 3, 5 …
    - `+hadamard64`: each 64 values are then rotated by a Hadamard matrix. Without a size, it is the
      largest power of two that divides the width, if that is at least 64
    """
    parts = _NAME.fullmatch(name)
    if parts is None or (rounding := _ROUNDINGS.get(parts["type"])) is None:
        raise unknown("rounding", name, _ROUNDINGS)
    x = x.float()
    if not x.numel():
        return x
    width = x.shape[-1]
    size = int(parts["size"] or width & -width)
    if parts["turned"] and size >= 64:
        rounding = _in_blocks(size, partial(_rotated, rounding))
    order = torch.arange(width, device=x.device)
    if parts["paired"]:
        order = order // 2 + order % 2 * ((width + 1) // 2)
    elif parts["keys"] and width % (int(parts["keys"]) * int(parts["each"])) == 0:
        order = order.view(int(parts["keys"]), int(parts["each"]), -1).transpose(0, 1).flatten()
    else:
        return rounding(x)
    return rounding(x[..., order])[..., order.argsort()]


def gelu_table(x: Tensor) -> Tensor:
    """GELU as llama.cpp has it on the CPU: the tanh formula, from float16 to float16."""
    x = x.float()
    looked_up = _half(F.gelu(_half(x), approximate="tanh"))
    return torch.where(x <= -10, 0.0, torch.where(x >= 10, x, looked_up))


def _half(x: Tensor) -> Tensor:
    return x.half().float()


def _inverse(scale: Tensor, times: int = 1) -> Tensor:
    return torch.where(scale == 0, 0.0, torch.full_like(scale, times) / scale)


def _extreme(x: Tensor) -> Tensor:
    """The first value of the largest magnitude, with its sign."""
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))


def _bytes(x: Tensor, *, half_scale: bool) -> Tensor:
    """Codes from -127 to 127."""
    peak = x.abs().amax(-1, keepdim=True)
    codes = (x * _inverse(peak, 127)).round()
    return codes * (_half(peak / 127) if half_scale else peak / 127)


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


def _rotated(rounding: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return _hadamard(rounding(_hadamard(x)))  # it is its own inverse


def _hadamard(x: Tensor) -> Tensor:
    """By sums and differences in llama.cpp's order, so that the same codes come of it."""
    size = x.shape[-1]
    x = x * (1 / x.new_tensor(size).sqrt())
    for level in range(size.bit_length() - 1):
        a, b = x.reshape(*x.shape[:-1], -1, 2, 1 << level).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x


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
    # bitsandbytes by default: outliers of 6 or more stay as they are, and do not set the scale.
    "int8_row_below_6": lambda x: x.where(
        x.abs() >= 6, _bytes(x.where(x.abs() < 6, 0.0), half_scale=False)
    ),
}
