"""Each op's call as an instruction. A function here takes what its op takes, and checks it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from llmlab.errors import unknown
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Packed, Weight
from llmlab.kernels.heap import empty
from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba.instructions import (
    ABSENT,
    BadArgumentError,
    Instruction,
    Operand,
    four_axes,
    operand,
    result,
)
from llmlab.kernels.numba.packed import layout
from llmlab.kernels.numba.packed.words import FLOATS, INTEGERS, WIDEN

_WIDE = torch.float32
_KINDS = {"silu": w.SILU, "gelu": w.GELU, "gelu_tanh": w.GELU_TANH, "relu": w.RELU}
_SCORES = ("softmax", "sigmoid")
_ALL = 2**62  # as a limit on the rows of a product


def _rows(
    code: int,
    x: Tensor,
    others: tuple[Tensor | None, ...] = (),
    channels: tuple[Tensor | None, ...] = (),
    number: int = 0,
    reals: tuple[float, float] = (0.0, 0.0),
) -> Instruction:
    """An op whose output is like `x`. `others` are like it too, and `channels` like one row."""
    shape, dtype = x.shape, x.dtype
    operands = [result(dtype, shape), operand(x, dtype, shape)]
    for t in others:
        operands.append(operand(t, dtype, shape))
    for t in channels:
        operands.append(operand(t, dtype, shape[-1:]))
    return Instruction(code, four_axes(shape), tuple(operands), (number,), reals)


def linear(x: Tensor, weight: Weight, bias: Tensor | None, *, int8: bool = False) -> Instruction:
    """A packed weight must be one that `reads`. `int8` rounds x for GGUF's formats."""
    shape, dtype = x.shape, x.dtype
    features, width = weight.shape[0], shape[-1]
    rows = x if x.is_contiguous() else x.contiguous()
    operands = (
        (empty((*shape[:-1], features), dtype), 0, 0, features),
        (operand(rows, dtype, shape)[0], 0, 0, width),
        _weight(weight, dtype, (features, width)),
        operand(bias, dtype, (features,)),
    )
    axes, ints = (1, 1, shape[:-1].numel(), width), (features, 1, _ALL)
    if isinstance(weight, Packed):
        return _with_layout(w.PACKED_LINEAR, axes, (*operands, ABSENT), ints, weight, int8)
    return Instruction(w.LINEAR, axes, operands, ints)


def reads(weight: Weight) -> bool:
    """Whether a product with this weight has an instruction."""
    return not isinstance(weight, Packed) or layout.is_native(weight.format, weight.shape[-1])


def check_packed(weight: Packed, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if weight.dtype != dtype or tuple(weight.shape) != shape:
        raise BadArgumentError(
            f"Expected a weight of the shape {list(shape)} in {dtype}, and got one of "
            f"{list(weight.shape)} in {weight.dtype}."
        )
    n_bytes = (*shape[:-2], weight.format.nbytes(*shape[-2:]))
    if weight.data.shape != n_bytes:
        raise BadArgumentError(
            f"A {weight.format.name} weight of the shape {list(shape)} has {list(n_bytes)} bytes, "
            f"and this one has {list(weight.data.shape)}."
        )


def _weight(weight: Weight, dtype: torch.dtype, shape: tuple[int, ...]) -> Operand:
    if not isinstance(weight, Packed):
        return operand(weight, dtype, shape)
    check_packed(weight, dtype, shape)
    if not reads(weight):
        raise BadArgumentError(f"No native code reads {weight.format} in rows of {shape[-1]}.")
    return operand(weight.data, torch.uint8, weight.data.shape)


def _with_layout(
    code: int,
    shape: tuple[int, ...],
    operands: tuple[Operand, ...],
    ints: tuple[int, ...],
    weight: Packed,
    int8: bool,
) -> Instruction:
    rounds = int8 and isinstance(weight.format, Blocks)
    job = INTEGERS if rounds else FLOATS
    words = layout.layout(weight.format, weight.shape[-2], weight.shape[-1], job)
    return Instruction(code, shape, (*operands, (words, 0, 0, 0)), (*ints, int(rounds)))


def prefetching(product: Instruction, following: Instruction) -> Instruction:
    """A packed product that, as it ends, starts to fetch the weight of one that follows it."""
    weight = following.operands[2][0]
    if following.code != w.PACKED_LINEAR or weight is None:  # experts are not chosen yet
        return product
    return product._replace(operands=(*product.operands, (weight, 0, 0, len(weight))))


def widen_rows(weight: Packed, first: int, out: Tensor) -> Instruction:
    """As many rows from `first` on as `out` has, which is dense and float32."""
    (count, width), features = out.shape, len(weight)
    assert 0 <= first <= features - count
    operands = (
        (out, 0, 0, width),
        _weight(weight, weight.dtype, (features, width)),
        (layout.layout(weight.format, features, width, WIDEN), 0, 0, 0),
    )
    return Instruction(w.WIDEN_PACKED, (1, 1, count, width), operands, (1, first))


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, cast_first: bool = True
) -> Instruction:
    return _rows(w.RMS_NORM, x, (), (weight,), int(cast_first), (eps, offset))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Instruction:
    return _rows(w.LAYER_NORM, x, (), (weight, bias), reals=(eps, 0.0))


def activation(x: Tensor, gate: Tensor | None, *, kind: str = "silu") -> Instruction:
    return _rows(w.ACTIVATION, x, (gate,), number=_KINDS[kind])


def add(a: Tensor, b: Tensor) -> Instruction:
    if a.shape != b.shape:
        a, b = torch.broadcast_tensors(a, b)
    return _rows(w.ADD, a, (b,))


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Instruction:
    (batch, _, tokens, dim), pairs = x.shape, cos.shape[-1]
    if 2 * pairs > dim:
        raise BadArgumentError(
            f"tables of width {pairs} rotate more than a head's {dim} dimensions"
        )
    tables = [operand(table, x.dtype, (batch, tokens, pairs)) for table in (cos, sin)]
    base = _rows(w.ROPE, x)
    operands = (*base.operands, *((table, s1, 0, s2) for table, _, s1, s2 in tables))
    return Instruction(w.ROPE, base.shape, operands, (pairs, int(interleaved)))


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
    upcast: object = False,  # always met: scores stay in float32
    sinks: Tensor | None = None,
) -> Instruction:
    (batch, heads, tokens, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    if heads % kv_heads or tokens > keys:
        raise BadArgumentError(
            "attention needs KV heads that divide the heads, and a key for each query"
        )
    out = q.new_empty((batch, tokens, heads, dim)).transpose(1, 2)  # as `attn_out` reads it
    operands = [operand(t, q.dtype, q.shape) for t in (out, q)]
    operands += [operand(t, q.dtype, (batch, kv_heads, keys, dim)) for t in (k, v)]
    operands += [
        ABSENT if t is None else operand(t.to(dtype), dtype, shape)
        for t, dtype, shape in (
            (padding, torch.bool, (batch, keys)),
            (slopes, _WIDE, (heads,)),
            (sinks, _WIDE, (heads,)),
        )
    ]
    reals = (dim**-0.5 if scale is None else scale, softcap or 0.0)
    return Instruction(
        w.ATTENTION, q.shape, tuple(operands), (keys, heads // kv_heads, window or 0), reals
    )


def head_linear(x: Tensor, weight: Tensor) -> Instruction:
    (batch, heads, tokens, width), features = x.shape, weight.shape[1]
    out = result(x.dtype, (batch, heads, tokens, features))
    operands = (out, _whole(x), operand(weight, x.dtype, (heads, features, width)))
    return Instruction(w.HEAD_LINEAR, x.shape, operands, (features, heads, _ALL))


def normalize(x: Tensor, eps: float, factor: float) -> Instruction:
    return _rows(w.RMS_NORM, x, reals=(eps, factor))


def scale(x: Tensor, factor: float) -> Instruction:
    return _rows(w.SCALE, x, reals=(factor, 0.0))


def multiply(a: Tensor, b: Tensor) -> Instruction:
    return _with_factor(w.MULTIPLY, a, b)


def gain(x: Tensor, weight: Tensor) -> Instruction:
    return _with_factor(w.MULTIPLY, x, weight)


def sigmoid(x: Tensor, gated: Tensor | None) -> Instruction:
    return _with_factor(w.SIGMOID, gated, x)


def _with_factor(code: int, x: Tensor | None, factor: Tensor) -> Instruction:
    """The factor is operand A. It is like `x`, or has one channel that serves a whole row."""
    shape, dtype = factor.shape if x is None else x.shape, factor.dtype
    single = factor.shape[-1:].numel() == 1
    operands = (
        result(dtype, shape),
        operand(factor, dtype, (*shape[:-1], 1) if single else shape),
        operand(x, dtype, shape),
    )
    return Instruction(code, four_axes(shape), operands, (int(single),))


def clamped_swiglu(x: Tensor, up: Tensor, alpha: float, limit: float) -> Instruction:
    return _rows(w.CLAMPED_SWIGLU, x, (up,), reals=(alpha, limit))


def narrow(x: Tensor, start: int, width: int) -> Instruction:
    return _rows(w.COPY, x.narrow(-1, start, width))


def concat(a: Tensor, b: Tensor) -> Instruction:
    rows, more = a.shape[:-1], b.shape[-1]
    out = result(a.dtype, (*rows, a.shape[-1] + more))
    operands = (out, _whole(a), operand(b, a.dtype, (*rows, more)))
    return Instruction(w.CONCAT, four_axes(a.shape), operands, (0, more))


# Mixtures of experts. A choice is `[batch, tokens, k]` in float32.


def router_linear(x: Tensor, weight: Tensor) -> Instruction:
    features = len(weight)
    operands = (
        result(_WIDE, (*x.shape[:-1], features)),
        _whole(x),
        operand(weight, _WIDE, (features, x.shape[-1])),
    )
    return Instruction(w.ROUTER_LINEAR, four_axes(x.shape), operands, (features,))


def top_k(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    *,
    score: str = "softmax",
    groups: int = 1,
    kept_groups: int = 1,
    group_best: int = 1,
) -> Instruction:
    n = logits.shape[-1]
    if not 0 < k <= n:
        raise BadArgumentError(f"top_k cannot choose {k} of {n} experts.")
    if groups > 1 and (n % groups or not 0 < group_best <= n // groups):
        raise BadArgumentError(
            f"{n} experts do not make {groups} equal groups that are ranked by {group_best} each."
        )
    operands = (
        result(_WIDE, (*logits.shape[:-1], k)),
        _whole(logits),
        operand(bias, _WIDE, (n,)),
    )
    ints = k, _is_sigmoid(score), groups, min(kept_groups, groups), group_best
    return Instruction(w.TOP_K, four_axes(logits.shape), operands, ints)


def router(
    logits: Tensor,
    chosen: Tensor,
    expert_scales: Tensor | None,
    *,
    score: str = "softmax",
    renormalise: bool = False,
    eps: float = 0.0,
    scale: float = 1.0,
) -> Instruction:
    shape = (*logits.shape[:-1], chosen.shape[-1])
    operands = (
        result(_WIDE, shape),
        _whole(logits),
        operand(chosen, _WIDE, shape),
        operand(expert_scales, _WIDE, logits.shape[-1:]),
    )
    ints = shape[-1], _is_sigmoid(score), int(renormalise)
    return Instruction(w.ROUTER, four_axes(logits.shape), operands, ints, (eps, scale))


def _is_sigmoid(score: str) -> int:
    if score not in _SCORES:
        raise unknown("router score", score, _SCORES)
    return _SCORES.index(score)


def expert_linear(
    x: Tensor,
    chosen: Tensor,
    weight: Weight,
    bias: Tensor | None,
    most_rows: int = _ALL,
    *,
    int8: bool = False,
) -> Instruction:
    """An expert that was chosen more than `most_rows` times is left for the caller to compute."""
    (batch, tokens, k), (experts, features, _), width = chosen.shape, weight.shape, x.shape[-1]
    shape = batch, k, tokens, width
    operands = (
        result(x.dtype, (batch, k, tokens, features)),
        operand(x if x.ndim == 4 else x[:, None], x.dtype, shape),
        _weight(weight, x.dtype, (experts, features, width)),
        operand(bias, x.dtype, (experts, features)),
        operand(chosen, _WIDE, chosen.shape),
    )
    ints = features, experts, most_rows
    if isinstance(weight, Packed):
        return _with_layout(w.PACKED_EXPERT_LINEAR, shape, operands, ints, weight, int8)
    return Instruction(w.EXPERT_LINEAR, shape, operands, ints)


def expert_sum(x: Tensor, weights: Tensor) -> Instruction:
    batch, k, tokens, width = x.shape
    out, (rows, by_row, by_place, by_token) = result(x.dtype, (batch, tokens, width)), _whole(x)
    operands = out, (rows, 0, by_row, by_token), operand(weights, _WIDE, (batch, tokens, k))
    ints = k, by_place * x.itemsize
    return Instruction(w.EXPERT_SUM, (1, batch, tokens, width), operands, ints)


# Recurrent mixers. Their two states are the operands STATE and NEXT.


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    next_state: Tensor | None,
    *,
    silu: bool = False,
) -> Instruction:
    (batch, tokens, channels), taps = x.shape, weight.shape[1]
    if not taps:
        raise BadArgumentError("A convolution needs at least one tap.")
    operands = (
        result(x.dtype, x.shape),
        _whole(x),
        operand(weight, x.dtype, (channels, taps)),
        operand(bias, x.dtype, (channels,)),
        *(ABSENT,) * 3,
        *_states(state, next_state, (batch, 1, taps - 1, channels)),
    )
    return Instruction(w.CONV, (1, batch, tokens, channels), operands, (taps, int(silu)))


def time_step(
    x: Tensor, bias: Tensor, *, low: float = 0.0, high: float | None = None
) -> Instruction:
    return _by_head(w.TIME_STEP, x, bias)._replace(reals=(low, math.inf if high is None else high))


def decay(dt: Tensor, log_rate: Tensor) -> Instruction:
    return _by_head(w.DECAY, dt, log_rate)


def _by_head(code: int, x: Tensor, weight: Tensor) -> Instruction:
    operands = (result(_WIDE, x.shape), _whole(x), operand(weight, _WIDE, x.shape[-1:]))
    return Instruction(code, four_axes(x.shape), operands, (16,))


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    next_state: Tensor | None,
) -> Instruction:
    return _scan(w.DELTA_RULE, q, k, v, decay, (beta, v.dtype), None, state, next_state)


def ssm_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    decay: Tensor,
    skip: Tensor,
    state: Tensor | None,
    next_state: Tensor | None,
) -> Instruction:
    return _scan(w.SSM_SCAN, c, b, x, decay, (dt, _WIDE), skip, state, next_state)


def _scan(
    code: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strength: tuple[Tensor, torch.dtype],  # with which each token writes to the state
    skip: Tensor | None,
    state: Tensor | None,
    next_state: Tensor | None,
) -> Instruction:
    (batch, heads, tokens, d_value), (_, key_heads, _, d_key) = v.shape, q.shape
    if not key_heads or heads % key_heads:
        raise BadArgumentError(f"{heads} heads cannot share {key_heads} heads of keys equally.")
    operands = (
        result(v.dtype, v.shape),
        _whole(v),
        *(operand(t, v.dtype, (batch, key_heads, tokens, d_key)) for t in (q, k)),
        operand(decay, _WIDE, (batch, tokens, heads)),
        operand(*strength, (batch, tokens, heads)),
        operand(skip, _WIDE, (heads,)),
        *_states(state, next_state, (batch, heads, d_key, d_value)),
    )
    return Instruction(code, v.shape, operands, (d_key, heads // key_heads))


def _states(
    state: Tensor | None, next_state: Tensor | None, shape: tuple[int, ...]
) -> tuple[Operand, Operand]:
    if next_state is not None and (next_state.shape != shape or not next_state.is_contiguous()):
        raise BadArgumentError(
            f"next_state must be dense and of the shape {list(shape)}. It has the shape "
            f"{list(next_state.shape)} and the strides {list(next_state.stride())}."
        )
    return operand(state, _WIDE, shape), operand(next_state, _WIDE, shape)


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, groups: int = 1
) -> Instruction:
    if groups < 1 or x.shape[-1] % groups:
        raise BadArgumentError(f"{x.shape[-1]} channels do not make {groups} equal groups.")
    return _rows(w.GATED_NORM, x, (gate,), (weight,), reals=(eps, 0.0))._replace(ints=(2, groups))


def _whole(x: Tensor) -> Operand:
    """The input whose shape and dtype the others must fit."""
    return operand(x, x.dtype, x.shape)


# `scale`, `narrow` and `concat` have no kernel to choose. Only the tape uses their instructions,
# which give the very bits of their definitions.
_ENCODERS: tuple[Callable[..., Instruction], ...] = (
    *(linear, rms_norm, layer_norm, rope, attention, activation, add, head_linear, normalize),
    *(scale, multiply, gain, sigmoid, clamped_swiglu, narrow, concat),
    *(router_linear, top_k, router, expert_linear, expert_sum),
    *(conv, time_step, decay, delta_rule, ssm_scan, gated_norm),
)
ENCODERS = {encode.__name__: encode for encode in _ENCODERS} | {"cache_write": w.convert}
