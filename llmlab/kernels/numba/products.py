"""Native code for matrix-vector products and attention.

An output is summed in the same order however the work is shared out, so the bits do not depend on
the number of threads, the batch, or the alignment of the weights.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba import vectors as v
from llmlab.kernels.numba.rowwise import F32, exp, row_address
from llmlab.kernels.numba.vectors import LANES, Like, fma, get, inline, kernel, load, put, store


@inline
def _load_four(like: Like, rows: Any, i: int, count: int) -> Any:
    return (
        load(like, rows[0], i, count),
        load(like, rows[1], i, count),
        load(like, rows[2], i, count),
        load(like, rows[3], i, count),
    )


@inline
def _accumulate(sums: Any, four: Any, x: Any) -> Any:
    return (
        fma(four[0], x, sums[0]),
        fma(four[1], x, sums[1]),
        fma(four[2], x, sums[2]),
        fma(four[3], x, sums[3]),
    )


@inline
def _finish(like: Like, op: Any, sums: Any, row: int, feature: int) -> None:
    totals = (v.total(sums[0]), v.total(sums[1]), v.total(sums[2]), v.total(sums[3]))
    for j in range(min(4, op[w.INT0] - feature)):
        value = totals[j] + get(like, op[w.C], feature + j) if op[w.C] else totals[j]
        put(like, op[w.OUT] + row * op[w.OUT + 3], feature + j, value)


@kernel
def linear(like: Like, op: Any, thread: int, threads: int) -> None:
    """Four rows of the weight at a time, against one or two rows of x."""
    rows, width, features = op[w.N2], op[w.WIDTH], op[w.INT0]
    whole, groups, step = width - width % LANES, (features + 3) // 4, op[w.B + 3]
    zero = v.splat(0.0)
    zeros, size = (zero, zero, zero, zero), op[w.A + 3] // max(width, 1)
    for group in range(groups * thread // threads, groups * (thread + 1) // threads):
        feature = 4 * group
        start, last = op[w.B] + feature * step, op[w.B] + (features - 1) * step
        four = (
            start,
            min(start + step, last),
            min(start + 2 * step, last),
            min(start + 3 * step, last),
        )
        for row in range(0, rows - 1, 2):
            x, y = op[w.A] + row * op[w.A + 3], op[w.A] + (row + 1) * op[w.A + 3]
            with_x = with_y = zeros
            for i in range(0, whole, LANES):
                weights = _load_four(like, four, i, LANES)
                with_x = _accumulate(with_x, weights, load(like, x, i, LANES))
                with_y = _accumulate(with_y, weights, load(like, y, i, LANES))
            if whole < width:
                weights = _load_four(like, four, whole, width - whole)
                with_x = _accumulate(with_x, weights, load(like, x, whole, width - whole))
                with_y = _accumulate(with_y, weights, load(like, y, whole, width - whole))
            _finish(like, op, with_x, row, feature)
            _finish(like, op, with_y, row + 1, feature)
        if rows % 2:
            x, sums, ahead = op[w.A] + (rows - 1) * op[w.A + 3], zeros, start + 4 * step
            for i in range(0, whole, LANES):
                # The next four rows, in memory order.
                for line in range(0, 4 * LANES * size, 64):
                    v.prefetch(ahead + 4 * i * size + line)
                sums = _accumulate(sums, _load_four(like, four, i, LANES), load(like, x, i, LANES))
            if whole < width:
                weights = _load_four(like, four, whole, width - whole)
                sums = _accumulate(sums, weights, load(like, x, whole, width - whole))
            _finish(like, op, sums, rows - 1, feature)


@inline
def _softmax_numerators(scores: int, count: int) -> Any:
    """In place. Gives their sum."""
    tops, sums = v.splat(-np.inf), v.splat(0.0)
    for i in range(0, count, LANES):
        x = v.first(load(F32, scores, i, count - i), count - i, -np.inf)
        tops = v.if_less(tops, x, x, tops)
    top = v.largest(tops)
    for i in range(0, count, LANES):
        x = v.first(exp(load(F32, scores, i, count - i) - top), count - i, 0.0)
        store(F32, scores, i, count - i, x)
        sums = sums + x
    return v.total(sums)


@kernel
def attention(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    """One query at a time, reading keys and values where they are."""
    heads, tokens, dim, n_keys, window = op[w.N1], op[w.N2], op[w.WIDTH], op[w.INT0], op[w.INT2]
    scale, softcap = np.float32(reals[w.REAL0]), reals[w.REAL1]
    scores, zero = np.empty(n_keys, np.float32), v.splat(0.0)
    queries = op[w.N0] * heads * tokens
    for query in range(queries * thread // threads, queries * (thread + 1) // threads):
        row, head, token = query // tokens // heads, query // tokens % heads, query % tokens
        own = n_keys - tokens + token
        begin = max(0, own + 1 - window) if window else 0
        q, count = row_address(op, w.A, row, head, token), own + 1 - begin
        k = row_address(op, w.B, row, head // op[w.INT1], begin)
        values = row_address(op, w.C, row, head // op[w.INT1], begin)
        padding = carray(v.at(op[w.D] + row * op[w.D + 3]), n_keys, np.uint8)
        slope = get(F32, op[w.E], head) if op[w.E] else F32
        for j in range(count):
            sums = zero
            for i in range(0, dim, LANES):
                key = load(like, k + j * op[w.B + 3], i, dim - i)
                sums = fma(load(like, q, i, dim - i), key, sums)
            score = v.total(sums) * scale
            if softcap:
                score = np.float32(softcap * math.tanh(score / softcap))
            masked = op[w.D] and padding[begin + j] and begin + j != own
            scores[j] = -np.inf if masked else score - slope * np.float32(count - 1 - j)

        denominator = _softmax_numerators(scores.ctypes.data, count)
        out = row_address(op, w.OUT, row, head, token)
        for i in range(0, dim, 2 * LANES):
            low = high = zero
            for j in range(count):
                value, share = values + j * op[w.C + 3], scores[j] / denominator
                low = fma(load(like, value, i, dim - i), share, low)
                high = fma(load(like, value, i + LANES, dim - i - LANES), share, high)
            store(like, out, i, dim - i, low)
            store(like, out, i + LANES, dim - i - LANES, high)
