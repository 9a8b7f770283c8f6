"""Calls to the native code, written as data. Nothing here imports Numba.

An instruction sees each tensor as `[n0, n1, n2, width]`, dense along the last axis. The native code
checks nothing, so the functions here do.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.kernels.contract.plain import plain
from llmlab.kernels.heap import empty

LINEAR, RMS_NORM, LAYER_NORM, ROPE, ATTENTION, ACTIVATION, ADD, COPY, WIDEN, NARROW, MEASURE = (
    range(11)
)
SILU, GELU, GELU_TANH, RELU = range(4)
_KINDS = {"silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH, "relu": RELU}

# The 64-bit words before the instructions. If TIMES is an address, each instruction's start time
# goes there, as seconds and nanoseconds.
THREAD, THREADS, BARRIER, CLOCK, CLOCK_ID, COUNT, TIMES, HEADER = range(8)

# An instruction's 64-bit words. An operand is an address and three strides in bytes.
CODE, N0, N1, N2, WIDTH = range(5)
OUT, A, B, C, D, E = range(5, 29, 4)
INT0, INT1, INT2, REAL0, REAL1, WORDS = range(29, 35)
_PACKED = struct.Struct(f"{REAL0}q2d")

Operand = tuple[Tensor | None, int, int, int]  # strides in elements
_ABSENT: Operand = (None, 0, 0, 0)


class Instruction(NamedTuple):
    code: int
    shape: tuple[int, ...]
    operands: tuple[Operand, ...]  # the output first
    ints: tuple[int, int, int] = (0, 0, 0)
    reals: tuple[float, float] = (0.0, 0.0)

    @property
    def output(self) -> Tensor:
        out = self.operands[0][0]
        assert out is not None
        return out

    def packed(self) -> bytes:
        words = [self.code, *self.shape]
        for tensor, s0, s1, s2 in self.operands:
            size = 0 if tensor is None else tensor.itemsize
            words += (0 if tensor is None else tensor.data_ptr(), s0 * size, s1 * size, s2 * size)
        return _PACKED.pack(*words, *(0,) * (INT0 - len(words)), *self.ints, *self.reals)


def _operand(t: Tensor | None, like: Tensor, shape: tuple[int, ...]) -> Operand:
    """`t` itself, unless it is a negated view, has gaps in its rows, or must be broadcast."""
    if t is None:
        return _ABSENT
    t = plain(t)
    if t.dtype != like.dtype or not t.is_cpu:
        raise ValueError(f"expected {like.dtype} on the CPU, and got {t.dtype} on {t.device}")
    if t.shape != shape:
        t = t.expand(shape)
    strides = t.stride()
    if len(strides) > 4 or (strides[-1] != 1 and shape[-1] > 1):
        t = t.contiguous()
        strides = (t.flatten(0, -4) if t.ndim > 4 else t).stride()
    s0, s1, s2 = (0, 0, 0, *strides[:-1])[-3:]
    return t, s0, s1, s2


def _four_axes(shape: torch.Size) -> tuple[int, ...]:
    return (shape[:-3].numel(), *(1, 1, *shape)[-3:])


def _rows(
    code: int,
    x: Tensor,
    others: tuple[Tensor | None, ...] = (),
    channels: tuple[Tensor | None, ...] = (),
    number: int = 0,
    reals: tuple[float, float] = (0.0, 0.0),
) -> Instruction:
    """An op whose output is like `x`. `others` are like it too, and `channels` like one row."""
    shape = x.shape
    operands = [_operand(t, x, shape) for t in (empty(shape, x.dtype), x, *others)]
    operands += [_operand(t, x, shape[-1:]) for t in channels]
    return Instruction(code, _four_axes(shape), tuple(operands), (number, 0, 0), reals)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Instruction:
    features, width = len(weight), x.shape[-1]
    rows = x if x.is_contiguous() else x.contiguous()
    operands = (
        (empty((*x.shape[:-1], features), x.dtype), 0, 0, features),
        (_operand(rows, x, x.shape)[0], 0, 0, width),
        _operand(weight, x, (features, width)),
        _operand(bias, x, (features,)),
    )
    return Instruction(LINEAR, (1, 1, x.shape[:-1].numel(), width), operands, (features, 0, 0))


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, cast_first: bool = True
) -> Instruction:
    return _rows(RMS_NORM, x, (), (weight,), int(cast_first), (eps, offset))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Instruction:
    return _rows(LAYER_NORM, x, (), (weight, bias), reals=(eps, 0.0))


def activation(x: Tensor, gate: Tensor | None, *, kind: str = "silu") -> Instruction:
    return _rows(ACTIVATION, x, (gate,), number=_KINDS[kind])


def add(a: Tensor, b: Tensor) -> Instruction:
    if a.shape != b.shape:
        a, b = torch.broadcast_tensors(a, b)
    return _rows(ADD, a, (b,))


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Instruction:
    (batch, _, tokens, dim), pairs = x.shape, cos.shape[-1]
    if 2 * pairs > dim:
        raise ValueError(f"tables of width {pairs} rotate more than a head's {dim} dimensions")
    tables = [_operand(table, x, (batch, tokens, pairs)) for table in (cos, sin)]
    base = _rows(ROPE, x)
    operands = (*base.operands, *((table, s1, 0, s2) for table, _, s1, s2 in tables))
    return Instruction(ROPE, base.shape, operands, (pairs, int(interleaved), 0))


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
) -> Instruction:
    (batch, heads, tokens, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    if heads % kv_heads or tokens > keys:
        raise ValueError("attention needs KV heads that divide the heads, and a key for each query")
    out = q.new_empty((batch, tokens, heads, dim)).transpose(1, 2)  # as `attn_out` reads it
    operands = [_operand(t, q, q.shape) for t in (out, q)]
    operands += [_operand(t, q, (batch, kv_heads, keys, dim)) for t in (k, v)]
    padding, slopes = (
        None if t is None else t.to(d) for t, d in ((padding, torch.bool), (slopes, torch.float32))
    )
    operands += [
        _ABSENT if t is None else _operand(t, t, shape)
        for t, shape in ((padding, (batch, keys)), (slopes, (heads,)))
    ]
    reals = (dim**-0.5 if scale is None else scale, softcap or 0.0)
    return Instruction(
        ATTENTION, q.shape, tuple(operands), (keys, heads // kv_heads, window or 0), reals
    )


def convert(src: Tensor, dst: Tensor) -> Instruction:
    """A copy, or a cast between float32 and half precision. `dst` has dense rows."""
    code = COPY if src.dtype == dst.dtype else WIDEN if dst.dtype == torch.float32 else NARROW
    operands = (_operand(dst, dst, dst.shape), _operand(src, src, dst.shape))
    assert operands[0][0] is dst
    return Instruction(code, _four_axes(dst.shape), operands)


def measure(x: Tensor, out: Tensor) -> Instruction:
    """Statistics of `x [batch, heads, tokens, width]`, into dense float32 `[6, batch, tokens]`."""
    return Instruction(MEASURE, x.shape, ((out, 0, 0, 0), _operand(x, x, x.shape)))


ENCODERS = {
    encode.__name__: encode
    for encode in (linear, rms_norm, layer_norm, rope, attention, activation, add)
} | {"cache_write": convert}
