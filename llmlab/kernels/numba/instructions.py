"""Calls to the native code, written as data. Nothing here imports Numba.

An instruction sees each tensor as `[n0, n1, n2, width]`, dense along the last axis. The native code
checks no shape, so the functions that make instructions do. Those of the ops are in `encoders.py`.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.kernels.contract.plain import plain
from llmlab.kernels.heap import empty

LINEAR, HEAD_LINEAR, EXPERT_LINEAR, ATTENTION, MEASURE = range(5)
RMS_NORM, LAYER_NORM, ROPE, ACTIVATION, ADD, COPY, WIDEN, NARROW = range(5, 13)
SCALE, MULTIPLY, SIGMOID, CLAMPED_SWIGLU, CONCAT, EXPERT_SUM = range(13, 19)
ROUTER_LINEAR, TOP_K, ROUTER = range(19, 22)
CONV, TIME_STEP, DECAY, DELTA_RULE, SSM_SCAN, GATED_NORM = range(22, 28)
PACKED_LINEAR, PACKED_EXPERT_LINEAR, WIDEN_PACKED = range(28, 31)
SILU, GELU, GELU_TANH, RELU = range(4)

# The 64-bit words before the instructions. If TIMES is an address, each instruction's start time
# goes there, as seconds and nanoseconds.
THREAD, THREADS, BARRIER, CLOCK, CLOCK_ID, COUNT, TIMES, HEADER = range(8)

# An instruction's 64-bit words. ROUTINE is the address of the code that runs it. An operand is an
# address and three strides in bytes.
ROUTINE, CODE, N0, N1, N2, WIDTH = range(6)
OUT, A, B, C, D, E, F, STATE, NEXT = range(6, 42, 4)
INT0, INT1, INT2, INT3, INT4, REAL0, REAL1, WORDS = range(42, 50)
# By the numbers of operands and of integers that are given. The other words are zero.
_PACKERS = {
    (operands, ints): struct.Struct(
        f"{OUT + 4 * operands}q{8 * (INT0 - OUT - 4 * operands)}x"
        f"{ints}q{8 * (REAL0 - INT0 - ints)}x2d"
    )
    for operands in range((INT0 - OUT) // 4 + 1)
    for ints in range(REAL0 - INT0 + 1)
}

Operand = tuple[Tensor | None, int, int, int]  # strides in elements
ABSENT: Operand = (None, 0, 0, 0)


class BadArgumentError(LlmlabError, ValueError):
    """A native kernel was called with arguments that do not fit its op, or each other."""


class Instruction(NamedTuple):
    code: int
    shape: tuple[int, ...]
    operands: tuple[Operand, ...]  # the output first
    ints: tuple[int, ...] = (0,)  # the first tells how much work there is for each element
    reals: tuple[float, float] = (0.0, 0.0)

    @property
    def output(self) -> Tensor:
        out = self.operands[0][0]
        assert out is not None
        return out

    @property
    def first_input(self) -> Tensor:
        x = self.operands[1][0]
        assert x is not None
        return x

    def packed(self, routine: int) -> bytes:
        words = [routine, self.code, *self.shape]
        for tensor, s0, s1, s2 in self.operands:
            if tensor is None:
                words += (0, 0, 0, 0)
            else:
                size = tensor.itemsize
                words += (tensor.data_ptr(), s0 * size, s1 * size, s2 * size)
        return _PACKERS[len(self.operands), len(self.ints)].pack(*words, *self.ints, *self.reals)


def result(dtype: torch.dtype, shape: tuple[int, ...]) -> Operand:
    """A new, dense tensor."""
    n1, n2, width = (1, 1, *shape)[-3:]
    return empty(shape, dtype), n1 * n2 * width, n2 * width, width


def operand(t: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> Operand:
    """`t` itself, unless it is a negated view, has gaps in its rows, or must be broadcast."""
    if t is None:
        return ABSENT
    t = plain(t)
    if t.dtype != dtype or not t.is_cpu:
        raise BadArgumentError(f"Expected {dtype} on the CPU, and got {t.dtype} on {t.device}.")
    if t.shape != shape:
        try:
            t = t.expand(shape)
        except RuntimeError:
            words = f"Expected the shape {list(shape)}, and got {list(t.shape)}."
            raise BadArgumentError(words) from None
    strides = t.stride()
    if len(strides) > 4 or (strides[-1] != 1 and shape[-1] > 1):
        t = t.contiguous()
        strides = (t.flatten(0, -4) if t.ndim > 4 else t).stride()
    s0, s1, s2 = (0, 0, 0, *strides[:-1])[-3:]
    return t, s0, s1, s2


def four_axes(shape: torch.Size) -> tuple[int, ...]:
    return (shape[:-3].numel(), *(1, 1, *shape)[-3:])


def convert(src: Tensor, dst: Tensor) -> Instruction:
    """A copy, or a cast between float32 and half precision. `dst` has dense rows."""
    code = COPY if src.dtype == dst.dtype else WIDEN if dst.dtype == torch.float32 else NARROW
    operands = (operand(dst, dst.dtype, dst.shape), operand(src, src.dtype, dst.shape))
    assert operands[0][0] is dst
    return Instruction(code, four_axes(dst.shape), operands)


def measure(x: Tensor, out: Tensor) -> Instruction:
    """Statistics of `x [batch, heads, tokens, width]`, into dense float32 `[6, batch, tokens]`."""
    return Instruction(MEASURE, x.shape, ((out, 0, 0, 0), operand(x, x.dtype, x.shape)))
