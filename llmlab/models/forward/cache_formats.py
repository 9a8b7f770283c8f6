"""How a KV cache holds keys and values in fewer bits, and what attention then sees of them.

It is all PyTorch, so it runs on any device. A packed head is a row of bytes: its codes, and then a
float16 scale for each 32 values. Where 32 does not divide the head, its last block is shorter.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from llmlab.dtypes import DTYPES
from llmlab.kernels.formats import bits

CacheFormat = torch.dtype | str  # "fp8", "q8_0" or "q4_0", if it is not a dtype
_BLOCK = 32


def cache_format(name: str | None, dtype: torch.dtype) -> CacheFormat:
    """What a setting of `cast_cache` means in a unit of this dtype."""
    return dtype if name is None else DTYPES.get(name, name)


def rounded(x: Tensor, name: str | None) -> Tensor:
    """Keys or values `[..., d_head]` as they come back from a cache with this setting.

    Each head of each token is rounded on its own. A value that is not finite never becomes finite.
    """
    format = cache_format(name, x.dtype)
    return decoded(encoded(x, format), format, x.shape[-1]).to(x.dtype)


def head_bytes(format: CacheFormat, d_head: int) -> int:
    """Of one head's key, or its value, for one token."""
    if isinstance(format, torch.dtype):
        return d_head * format.itemsize
    return _code_bytes(format, d_head) + (0 if format == "fp8" else 2 * -(-d_head // _BLOCK))


def encoded(x: Tensor, format: CacheFormat) -> Tensor:
    """`x` in a dtype, or else bytes `[..., head_bytes]`."""
    if isinstance(format, torch.dtype):
        return x.to(format)
    x, d_head = x.float(), x.shape[-1]
    if format == "fp8":  # it has no infinity, and saturating one would hide it
        return bits.to_e4m3(x.masked_fill(x.isinf(), torch.nan))
    blocks = _in_blocks(x)
    codes, scales = _q8_0(blocks) if format == "q8_0" else _q4_0(blocks)
    codes = codes.flatten(-2)
    raw = codes.view(torch.uint8) if format == "q8_0" else bits.as_bytes(codes, 4)
    halves = scales.half().reshape(-1).view(torch.uint8).view(*x.shape[:-1], -1)
    return torch.cat([raw[..., : _code_bytes(format, d_head)], halves], -1)


def decoded(held: Tensor, format: CacheFormat, d_head: int) -> Tensor:
    """The values of what `encoded` made. Those of bytes are float32."""
    if isinstance(format, torch.dtype):
        return held
    if format == "fp8":
        return bits.from_e4m3(held)
    split = _code_bytes(format, d_head)
    raw, halves = held[..., :split], held[..., split:].reshape(-1).clone()
    codes = raw.view(torch.int8) if format == "q8_0" else bits.in_order(raw, 4).view(torch.int8) - 8
    scales = halves.view(torch.float16).view(*held.shape[:-1], -1, 1).float()
    return (_in_blocks(codes) * scales).flatten(-2)[..., :d_head].contiguous()


def _code_bytes(format: str, d_head: int) -> int:
    return -(-d_head // 2) if format == "q4_0" else d_head


def _in_blocks(x: Tensor) -> Tensor:
    """Zeros fill the last block. They change no scale."""
    if missing := -x.shape[-1] % _BLOCK:
        x = pad(x, (0, missing))
    return torch.unflatten(x, -1, (-1, _BLOCK))


# These two follow llama.cpp's arithmetic step by step. A NaN or an infinity makes its block's scale
# one too, whatever the codes are.


def _q8_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = largest / torch.full_like(largest, 127)  # CUDA would multiply by a number's reciprocal
    steps = _steps(blocks, scales).clamp_(-127, 127)
    whole = steps.trunc()
    return (whole + (2 * (steps - whole)).trunc_()).to(torch.int8), scales  # halves away from zero


def _q4_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return (_steps(blocks, scales) + 8.5).clamp_(0, 15).to(torch.uint8), scales


def _steps(blocks: Tensor, scales: Tensor) -> Tensor:
    return (blocks * scales.reciprocal()).nan_to_num_(0.0, 0.0, 0.0)
