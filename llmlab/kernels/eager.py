"""Plain PyTorch on any device. These functions define the ops.

They round where transformers' eager code rounds, so they overflow where it does. Given float64
inputs they compute in float64, which is how a trace finds a true value.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import at_least_float32
from llmlab.errors import unknown
from llmlab.kernels import masks
from llmlab.kernels.ops import Tap, Upcast
from llmlab.kernels.registry import built_in

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
TILE = 2**20  # weights widened at a time: few enough to stay in the CPU's cache


def _product_dtype(x: Tensor) -> torch.dtype:
    """On a CPU, half-precision products are slow. Widen and round, which is what a GPU does."""
    return at_least_float32(x.dtype) if x.device.type == "cpu" else x.dtype


@built_in("linear", "eager")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = _product_dtype(x)
    if weight.dtype == dtype:
        return functional.linear(x, weight, bias)
    wide = x.to(dtype)
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    rows = max(1, TILE // weight.shape[1])
    for start in range(0, weight.shape[0], rows):
        tile = slice(start, start + rows)
        tile_bias = None if bias is None else bias[tile].to(dtype)
        out[..., tile] = functional.linear(wide, weight[tile].to(dtype), tile_bias)
    return out


@built_in("rms_norm", "eager")
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, cast_first: bool = True
) -> Tensor:
    """`x / rms(x) * (offset + weight)`. With `cast_first`, it rounds before the weight."""
    wide = x.to(at_least_float32(x.dtype))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if cast_first:
        return normed.to(x.dtype) * (weight + offset if offset else weight)
    return (normed * (weight.to(wide.dtype) + offset)).to(x.dtype)


@built_in("layer_norm", "eager")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


@built_in("rope", "eager")
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates the first `2 * cos.shape[-1]` dimensions of each head and passes the rest."""
    half = cos.shape[-1]
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        first, second = slice(0, half), slice(half, 2 * half)
    cos, sin = cos[:, None], sin[:, None]  # [batch, 1, tokens, half]
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """`a [batch, heads, m, n] @ b [batch, kv_heads, n, p]`, without repeating a shared head."""
    batch, heads, m, n = a.shape
    dtype = _product_dtype(a)
    out = a.reshape(batch, b.shape[1], -1, n).to(dtype) @ b.to(dtype)
    return out.view(batch, heads, m, -1).to(a.dtype)


def scale_scores(
    qk: Tensor, distance: Tensor, scale: float, slopes: Tensor | None, softcap: float | None
) -> Tensor:
    """Scores before the mask. ALiBi promotes them to float32."""
    scores = qk * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    return scores if slopes is None else scores + masks.alibi_bias(distance, slopes)


@built_in("attention", "eager")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    padding: Tensor | None = None,
    window: int | None = None,
    slopes: Tensor | None = None,
    softcap: float | None = None,
    upcast: Upcast = False,
    tap: Tap | None = None,
) -> Tensor:
    wide = at_least_float32(q.dtype)
    qk_dtype, scores_dtype = (wide if upcast in (True, s) else q.dtype for s in ("qk", "scores"))
    qk = grouped_product(q.to(qk_dtype), k.to(qk_dtype).mT)  # [batch, heads, queries, keys]
    if tap is not None:
        qk = tap("qk", qk)

    distance = masks.distances(q.shape[2], k.shape[2], q.device)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = scale_scores(qk, distance, scale, slopes, softcap).to(scores_dtype)
    scores.masked_fill_(~masks.visible(distance, padding, window), -torch.inf)

    pattern = softmax(scores) if tap is None else tap.softmax(tap("scores", scores))
    return grouped_product(pattern.to(v.dtype), v)


@built_in("softmax", "eager")
def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1, dtype=at_least_float32(x.dtype)).to(x.dtype)


@built_in("activation", "eager")
def activation(x: Tensor, gate: Tensor | None, *, kind: str = "silu") -> Tensor:
    if kind not in ACTIVATIONS:
        raise unknown("activation", kind, ACTIVATIONS)
    out = ACTIVATIONS[kind](x)
    return out if gate is None else out * gate


@built_in("add", "eager")
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@built_in("copy", "eager")
def copy(src: Tensor, dst: Tensor) -> Tensor:
    return dst.copy_(src)
