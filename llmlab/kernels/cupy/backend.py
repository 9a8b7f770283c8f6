"""The `cupy` backend. Matrix products stay with cuBLAS, through `eager`."""

from functools import partial

import torch
from torch import Tensor

from llmlab.kernels.cupy import driver
from llmlab.kernels.cupy.launching import run
from llmlab.kernels.registry import built_in

_KINDS = ("silu", "gelu", "gelu_tanh", "relu")

kernel = partial(built_in, backend="cupy", unavailable=lambda *where: driver.unavailable(*where))


@kernel("rms_norm")
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, cast_first: bool = True
) -> Tensor:
    out = x.new_empty(x.shape)
    run("rms_norm", [out, x, weight], float(eps), float(offset), int(cast_first), by_row=True)
    return out


@kernel("layer_norm")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    run("layer_norm", [out, x, weight, bias], float(eps), by_row=True)
    return out


@kernel("softmax")
def softmax(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    run("softmax", [out, x], by_row=True)
    return out


@kernel("rope")
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    out, pairs = x.new_empty(x.shape), cos.shape[-1]
    if x.ndim != 4 or sin.shape != cos.shape or not 0 < 2 * pairs <= x.shape[-1]:
        raise ValueError(
            "rope needs x [batch, heads, tokens, dim], and tables at most dim / 2 wide"
        )
    run(
        "rope", [out, x, cos[:, None], sin[:, None]], pairs, pairs=pairs, flags=(bool(interleaved),)
    )
    return out


@kernel("activation")
def activation(x: Tensor, gate: Tensor | None, *, kind: str = "silu") -> Tensor:
    out = x.new_empty(x.shape)
    run("activation", [out, x, gate], _KINDS.index(kind))
    return out


@kernel("add")
def add(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(a.shape if a.shape == b.shape else torch.broadcast_shapes(a.shape, b.shape))
    run("add", [out, a, b])
    return out


@kernel("copy")
def copy(src: Tensor, dst: Tensor) -> Tensor:
    """The driver brings the bytes to `dst`'s device; the kernel does the strides and the cast."""
    run("copy", [dst, src.to(dst.device)])
    return dst
