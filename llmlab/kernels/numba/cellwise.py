"""Native code for gates, gains and other ops that need no sum along a row."""

from typing import Any

from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba import vectors as v
from llmlab.kernels.numba.rowwise import F32, exp, nth_row, own_rows
from llmlab.kernels.numba.vectors import LANES, Like, Vector, fma, get, inline, kernel, load, store


@inline
def _clamped_swiglu(x: Vector, up: Vector, alpha: float, limit: float) -> Vector:
    x = v.if_less(limit, x, limit, x)
    up = v.if_less(limit, up, limit, v.if_less(up, -limit, -limit, up))
    return (up + 1.0) * (x / (exp(x * -alpha) + 1.0))


@kernel
def by_cell(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    code, width = op[w.CODE], op[w.WIDTH]
    for row in own_rows(op, thread, threads):
        out, a, b = nth_row(op, w.OUT, row), nth_row(op, w.A, row), nth_row(op, w.B, row)
        for i in range(0, width, LANES):
            count = width - i
            if code == w.EXPERT_SUM:
                x = v.splat(0.0)
                for place in range(op[w.INT0]):
                    x = fma(load(like, a + place * op[w.INT1], i, count), get(F32, b, place), x)
            else:  # with INT0, one channel of A serves the whole row
                x = v.splat(get(like, a, 0)) if op[w.INT0] else load(like, a, i, count)
                if code == w.SCALE:
                    x = x * reals[w.REAL0]
                elif code == w.SIGMOID:
                    x = v.rounded(like, 1.0 / (exp(x * -1.0) + 1.0))
                if b and code != w.CONCAT:
                    other = load(like, b, i, count)
                    if code == w.CLAMPED_SWIGLU:
                        x = _clamped_swiglu(x, other, reals[w.REAL0], reals[w.REAL1])
                    else:
                        x = x * other
            store(like, out, i, count, x)
        if code == w.CONCAT:
            more = op[w.INT1]
            for i in range(0, more, LANES):
                store(like, out, width + i, more - i, load(like, b, i, more - i))
