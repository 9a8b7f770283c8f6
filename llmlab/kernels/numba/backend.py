"""The `numba` backend. Each op is one instruction, except long products, which go to the BLAS."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.kernels import sdpa
from llmlab.kernels.heap import empty
from llmlab.kernels.numba import instructions, machine
from llmlab.kernels.ops.linear import TILE
from llmlab.kernels.registry import built_in

_MOST_QUERIES = 16

_buffers = threading.local()


def _as_kernel(encode: Callable[..., instructions.Instruction]) -> Callable[..., Tensor]:
    @wraps(encode)
    def kernel(x: Tensor, *args: Any, **options: Any) -> Tensor:
        return machine.run(encode(x, *args, **options), x.dtype)

    return kernel


for _op in ("rms_norm", "layer_norm", "rope", "activation", "add"):
    built_in(_op, "numba", machine.unavailable)(_as_kernel(instructions.ENCODERS[_op]))


@built_in("linear", "numba", machine.unavailable)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (features, width), dtype = weight.shape, x.dtype
    if x.numel() <= machine.native_rows() * x.shape[-1]:
        return machine.run(instructions.linear(x, weight, bias), dtype)
    if dtype == torch.float32 or weight.dtype != dtype:
        return functional.linear(x, weight, bias)

    wide, out = (
        _cast(x, torch.float32).view(-1, x.shape[-1]),
        empty((*x.shape[:-1], features), dtype),
    )
    step = max(1, TILE // width)
    for start in range(0, features, step):
        part = weight[start : start + step]
        tile = machine.run(instructions.convert(part, _buffer(part.shape)), dtype)
        tile_bias = None if bias is None else bias[start : start + step].float()
        product = functional.linear(wide, tile, tile_bias)
        machine.run(
            instructions.convert(product, out.view(-1, features)[:, start : start + step]), dtype
        )
    return out


@built_in("attention", "numba", machine.unavailable)
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, softcap: float | None = None, **options: Any
) -> Tensor:
    if q.shape[2] > _MOST_QUERIES and softcap is None:
        wide = (_cast(x, torch.float32) for x in (q, k, v))
        return _cast(sdpa.attention(*wide, **options), q.dtype)
    return machine.run(instructions.attention(q, k, v, softcap=softcap, **options), q.dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """From half precision to float32, or back."""
    if x.dtype == dtype:
        return x
    half = dtype if x.dtype == torch.float32 else x.dtype
    return machine.run(instructions.convert(x, empty(x.shape, dtype)), half)


def _buffer(shape: torch.Size) -> Tensor:
    """This thread's float32 tile, which stays in the CPU's cache from one product to the next."""
    tile = getattr(_buffers, "tile", None)
    if tile is None or len(tile) < shape.numel():
        with torch.inference_mode(False):
            tile = torch.empty(max(TILE, shape.numel()), dtype=torch.float32, device="cpu")
        _buffers.tile = tile
    return tile[: shape.numel()].view(shape)
