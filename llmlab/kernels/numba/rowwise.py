"""Native code for the ops that work on one row at a time. `op` holds an instruction's words."""

import math
from typing import Any

import numpy as np

from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba import vectors as v
from llmlab.kernels.numba.vectors import LANES, Like, Vector, fma, get, inline, kernel, load, store

F32 = np.float32(0)
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to a whole number


@inline
def exp(x: Vector) -> Vector:
    """To 2e-7. It gives zero below -86 and infinity above 88.7, and keeps a NaN."""
    shifted = fma(
        v.if_less(89.0, x, 89.0, v.if_less(x, -86.0, -86.0, x)), 1 / math.log(2), _ROUNDER
    )
    n = shifted - _ROUNDER
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # x - n ln 2, with ln 2 in two parts
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    out = (series + series) * v.power_of_two(shifted - 1.0)  # 2**128 itself does not exist
    return v.if_less(89.0, x, np.inf, v.if_less(x, -86.0, 0.0, out))


@inline
def activate(x: Vector, kind: int) -> Vector:
    if kind == w.RELU:
        return v.if_less(x, 0.0, 0.0, x)
    if kind == w.GELU:  # the normal tail by Abramowitz and Stegun's 7.1.26, to 1e-7
        t = 1.0 / fma(v.absolute(x), 0.3275911 / math.sqrt(2), 1.0)
        series = fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736)
        tail = fma(series, t, 0.254829592) * t * exp(x * x * -0.5) * 0.5
        return x * v.if_less(x, 0.0, tail, 1.0 - tail)
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    slope = v.splat(-1.0) if kind == w.SILU else fma(x * x, 0.044715, 1.0) * -math.sqrt(8 / math.pi)
    return x / (exp(x * slope) + 1.0)


@inline
def row_address(op: Any, operand: int, i0: int, i1: int, i2: int) -> Any:
    return op[operand] + i0 * op[operand + 1] + i1 * op[operand + 2] + i2 * op[operand + 3]


@inline
def nth_row(op: Any, operand: int, row: int) -> Any:
    """The address of a row, counted over the instruction's first three axes."""
    n1, n2 = op[w.N1], op[w.N2]
    return row_address(op, operand, row // n2 // n1, row // n2 % n1, row % n2)


@inline
def share(count: int, thread: int, threads: int) -> Any:
    """A thread's part of so many pieces of work."""
    return range(count * thread // threads, count * (thread + 1) // threads)


@inline
def own_rows(op: Any, thread: int, threads: int) -> Any:
    return share(op[w.N0] * op[w.N1] * op[w.N2], thread, threads)


@inline
def _norm(like: Like, op: Any, reals: Any, out: int, x: int, width: int) -> None:
    centred, weight, bias = op[w.CODE] == w.LAYER_NORM, op[w.B], op[w.C]
    mean, sums, squares = F32, v.splat(0.0), v.splat(0.0)
    if centred:
        for i in range(0, width, LANES):
            sums = sums + load(like, x, i, width - i)
        mean = v.total(sums) / np.float32(width)
    for i in range(0, width, LANES):
        deviation = v.first(load(like, x, i, width - i) - mean, width - i, 0.0)
        squares = fma(deviation, deviation, squares)
    scale = 1 / math.sqrt(v.total(squares) / width + reals[w.REAL0])
    if centred and scale == 0:  # the squares overflowed, which must not pass for a quiet row
        scale = np.nan
    for i in range(0, width, LANES):
        normed = (load(like, x, i, width - i) - mean) * scale
        if op[w.INT0]:
            normed = v.rounded(like, normed)
        gain = load(like, weight, i, width - i) if weight else v.splat(0.0)
        normed = normed * (gain + reals[w.REAL1])
        store(like, out, i, width - i, normed + load(like, bias, i, width - i) if bias else normed)


@inline
def _rope(like: Like, op: Any, out: int, x: int, cos: int, sin: int, width: int) -> None:
    pairs = op[w.INT0]
    if op[w.INT1]:
        for i in range(0, 2 * pairs, LANES):
            a, left = load(like, x, i, 2 * pairs - i), pairs - i // 2
            c, s = (
                v.doubled(load(like, cos, i // 2, left)),
                v.doubled(load(like, sin, i // 2, left)),
            )
            store(like, out, i, 2 * left, a * c + v.turned(a) * s)
    else:
        for i in range(0, pairs, LANES):
            a, b = load(like, x, i, pairs - i), load(like, x, pairs + i, pairs - i)
            c, s = load(like, cos, i, pairs - i), load(like, sin, i, pairs - i)
            store(like, out, i, pairs - i, a * c - b * s)
            store(like, out, pairs + i, pairs - i, b * c + a * s)
    for i in range(2 * pairs, width, LANES):
        store(like, out, i, width - i, load(like, x, i, width - i))


@kernel
def by_row(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    code, width, n1, n2 = op[w.CODE], op[w.WIDTH], op[w.N1], op[w.N2]
    for row in own_rows(op, thread, threads):
        i0, i1, i2 = row // n2 // n1, row // n2 % n1, row % n2
        out, a = row_address(op, w.OUT, i0, i1, i2), row_address(op, w.A, i0, i1, i2)
        b = row_address(op, w.B, i0, i1, i2)
        if code in (w.RMS_NORM, w.LAYER_NORM):
            _norm(like, op, reals, out, a, width)
        elif code == w.ROPE:
            _rope(like, op, out, a, b, row_address(op, w.C, i0, i1, i2), width)
        elif code == w.ACTIVATION:
            for i in range(0, width, LANES):
                x = activate(load(like, a, i, width - i), op[w.INT0])
                x = v.rounded(like, x) * load(like, b, i, width - i) if b else x
                store(like, out, i, width - i, x)
        elif code == w.WIDEN:
            for i in range(0, width, LANES):
                store(F32, out, i, width - i, load(like, a, i, width - i))
        else:  # ADD, COPY and NARROW
            for i in range(0, width, LANES):
                x = load(F32, a, i, width - i) if code == w.NARROW else load(like, a, i, width - i)
                store(like, out, i, width - i, x + load(like, b, i, width - i) if b else x)


@kernel
def measure(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    """Per token: absmax, rms, and the counts of finite values, NaN, +inf and -inf."""
    heads, tokens, width = op[w.N1], op[w.N2], op[w.WIDTH]
    cells = op[w.N0] * tokens
    for cell in share(cells, thread, threads):
        tops, sums = v.splat(0.0), v.splat(0.0)
        for head in range(heads):
            x = row_address(op, w.A, cell // tokens, head, cell % tokens)
            for i in range(0, width, LANES):
                size = v.absolute(load(like, x, i, width - i))
                tops, sums = v.if_less(tops, size, size, tops), fma(size, size, sums)
        top, squares = np.float64(v.largest(tops)), np.float64(v.total(sums))
        nans = above = below = 0
        if not (squares < np.inf and top > 1e-12):  # rare: count, and square in float64
            top = squares = np.float64(0)
            for head in range(heads):
                x = row_address(op, w.A, cell // tokens, head, cell % tokens)
                for i in range(width):
                    value = np.float64(get(like, x, i))
                    nans += value != value
                    above += value == np.inf
                    below += value == -np.inf
                    if abs(value) < np.inf:
                        top, squares = max(top, abs(value)), squares + value * value
        finite = heads * width - nans - above - below
        rms = math.sqrt(squares / max(finite, 1))
        results = (top, rms, float(finite), float(nans), float(above), float(below))
        for index in range(6):
            v.put(F32, op[w.OUT], index * cells + cell, results[index])
