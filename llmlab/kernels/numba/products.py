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
from llmlab.kernels.numba.rowwise import F32, exp, nth_row, row_address, share
from llmlab.kernels.numba.vectors import LANES, Like, fma, get, inline, kernel, load, put, store

_TILE_ROWS = 6  # of x; against four rows of the weight, their sums fill 24 registers
_HAS_32_REGISTERS = LANES == 16
_AHEAD = 2048  # bytes, in each row of the weight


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
def _finish(like: Like, sums: Any, bias: int, out: int, feature: int, features: int) -> None:
    totals, count = v.totals(sums[0], sums[1], sums[2], sums[3]), min(4, features - feature)
    store(like, out, feature, count, totals + load(like, bias, feature, count) if bias else totals)


@inline
def _accumulate_six(like: Like, six: Any, four: Any, xs: Any, i: int, count: int) -> Any:
    weights = _load_four(like, four, i, count)
    return (
        _accumulate(six[0], weights, load(like, xs[0], i, count)),
        _accumulate(six[1], weights, load(like, xs[1], i, count)),
        _accumulate(six[2], weights, load(like, xs[2], i, count)),
        _accumulate(six[3], weights, load(like, xs[3], i, count)),
        _accumulate(six[4], weights, load(like, xs[4], i, count)),
        _accumulate(six[5], weights, load(like, xs[5], i, count)),
    )


@inline
def _tile(like: Like, four: Any, xs: Any, row: int, width: int, ahead: int) -> Any:
    """The sums of six rows of x. Each value that is loaded and widened serves four or six."""
    rows = (xs[row], xs[row + 1], xs[row + 2], xs[row + 3], xs[row + 4], xs[row + 5])
    whole, zero = width - width % LANES, v.splat(0.0)
    zeros = (zero, zero, zero, zero)
    six = (zeros, zeros, zeros, zeros, zeros, zeros)
    for i in range(0, whole, LANES):
        v.prefetch(ahead + i * v.size_of(like))
        six = _accumulate_six(like, six, four, rows, i, LANES)
    if whole < width:
        six = _accumulate_six(like, six, four, rows, whole, width - whole)
    return six


@inline
def _against_one(like: Like, four: Any, x: int, width: int) -> Any:
    whole, size, zero = width - width % LANES, v.size_of(like), v.splat(0.0)
    sums = (zero, zero, zero, zero)
    for i in range(0, whole, LANES):
        if i * size % 64 == 0:
            for row in four:
                v.prefetch(row + i * size + _AHEAD)
        sums = _accumulate(sums, _load_four(like, four, i, LANES), load(like, x, i, LANES))
    if whole < width:
        weights = _load_four(like, four, whole, width - whole)
        sums = _accumulate(sums, weights, load(like, x, whole, width - whole))
    return sums


@inline
def _one_row(like: Like, op: Any, weight: int, bias: int, x: int, out: int, groups: Any) -> None:
    """Decoding, which waits for memory. The four rows come from the four quarters of this thread's
    part of the weight, since a core reads four long streams faster than it reads one.
    """
    step, last, apart = op[w.B + 3], op[w.INT0] - 1, len(groups)
    for first in range(4 * groups.start, 4 * groups.start + apart):
        four = (
            weight + first * step,
            weight + min(first + apart, last) * step,
            weight + min(first + 2 * apart, last) * step,
            weight + min(first + 3 * apart, last) * step,
        )
        sums = _against_one(like, four, x, op[w.WIDTH])
        totals = (v.total(sums[0]), v.total(sums[1]), v.total(sums[2]), v.total(sums[3]))
        for quarter in range(4):
            feature, total = first + quarter * apart, totals[quarter]
            if feature <= last:
                put(like, out, feature, total + get(like, bias, feature) if bias else total)


@inline
def _product(like: Like, op: Any, matrix: int, xs: Any, outs: Any, groups: Any) -> None:
    """Four rows of the weight at a time, against six, two or one of x.

    `xs` and `outs` are the rows' addresses, and `groups` says which fours are this thread's.
    """
    rows, width, features, step = len(xs), op[w.WIDTH], op[w.INT0], op[w.B + 3]
    weight, bias = op[w.B] + matrix * op[w.B + 2], op[w.C] + matrix * op[w.C + 3]
    if rows == 1:
        _one_row(like, op, weight, bias, xs[0], outs[0], groups)
        return
    whole, zero = width - width % LANES, v.splat(0.0)
    zeros = (zero, zero, zero, zero)
    tiled = rows - rows % _TILE_ROWS if _HAS_32_REGISTERS else 0
    for group in groups:
        feature = 4 * group
        start, last = weight + feature * step, weight + (features - 1) * step
        four = (
            start,
            min(start + step, last),
            min(start + 2 * step, last),
            min(start + 3 * step, last),
        )
        for row in range(0, tiled, _TILE_ROWS):
            ahead = start + (4 + row // _TILE_ROWS % 4) * step  # one of the next four rows
            six = _tile(like, four, xs, row, width, ahead)
            _finish(like, six[0], bias, outs[row], feature, features)
            _finish(like, six[1], bias, outs[row + 1], feature, features)
            _finish(like, six[2], bias, outs[row + 2], feature, features)
            _finish(like, six[3], bias, outs[row + 3], feature, features)
            _finish(like, six[4], bias, outs[row + 4], feature, features)
            _finish(like, six[5], bias, outs[row + 5], feature, features)
        for row in range(tiled, rows - 1, 2):
            x, y = xs[row], xs[row + 1]
            with_x = with_y = zeros
            for i in range(0, whole, LANES):
                weights = _load_four(like, four, i, LANES)
                with_x = _accumulate(with_x, weights, load(like, x, i, LANES))
                with_y = _accumulate(with_y, weights, load(like, y, i, LANES))
            if whole < width:
                weights = _load_four(like, four, whole, width - whole)
                with_x = _accumulate(with_x, weights, load(like, x, whole, width - whole))
                with_y = _accumulate(with_y, weights, load(like, y, whole, width - whole))
            _finish(like, with_x, bias, outs[row], feature, features)
            _finish(like, with_y, bias, outs[row + 1], feature, features)
        if rows % 2:
            sums = _against_one(like, four, xs[rows - 1], width)
            _finish(like, sums, bias, outs[rows - 1], feature, features)


@inline
def _matrix_of(op: Any, row: int) -> Any:
    """Which of the stacked matrices a row of x meets. -1 stands for an expert that is not there."""
    if op[w.CODE] == w.LINEAR or op[w.CODE] == w.PACKED_LINEAR:
        return 0
    token, second = row % op[w.N2], row // op[w.N2] % op[w.N1]
    if op[w.CODE] == w.HEAD_LINEAR:
        return second
    number = get(F32, row_address(op, w.D, 0, row // op[w.N2] // op[w.N1], token), second)
    return np.int64(number) if 0 <= number < op[w.INT1] else -1


@inline
def rows_by_matrix(like: Like, op: Any) -> Any:
    """The addresses of the rows of x and of the output, sorted, and where each matrix's start."""
    rows, matrices, features = op[w.N0] * op[w.N1] * op[w.N2], op[w.INT1], op[w.INT0]
    scratch = np.empty(2 * rows + matrices + 1, np.int64)
    xs, outs, starts = scratch[:rows], scratch[rows : 2 * rows], scratch[2 * rows :]
    for matrix in range(matrices + 1):
        starts[matrix] = 0
    for row in range(rows):
        matrix = _matrix_of(op, row)
        if matrix >= 0:
            starts[matrix] += 1
    for matrix in range(matrices):  # they are the ends now, and move down as rows are filled in
        starts[matrix + 1] += starts[matrix]
    for row in range(rows):
        matrix, out = _matrix_of(op, row), nth_row(op, w.OUT, row)
        if matrix >= 0:
            starts[matrix] -= 1
            xs[starts[matrix]], outs[starts[matrix]] = nth_row(op, w.A, row), out
        else:
            for feature in range(features):
                put(like, out, feature, np.nan)
    return xs, outs, starts


@kernel
def linear(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    """One matrix, or one for each head or expert.

    Rows are sorted by their matrix, so each matrix is read once, and one that nobody chose is not
    read. Every thread takes a part of every matrix, which is even however the tokens are routed.
    """
    xs, outs, starts = rows_by_matrix(like, op)
    matrices, features = op[w.INT1], op[w.INT0]
    groups = share((features + 3) // 4, thread, threads)
    for matrix in range(matrices):
        start, end = starts[matrix], starts[matrix + 1]
        if 0 < end - start <= op[w.INT2]:
            _product(like, op, matrix, xs[start:end], outs[start:end], groups)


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
    scores, zero = np.empty(n_keys + 1, np.float32), v.splat(0.0)
    for query in share(op[w.N0] * heads * tokens, thread, threads):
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

        if op[w.F]:  # a sink is one more score, which has no value
            scores[count] = get(F32, op[w.F], head)
        denominator = _softmax_numerators(scores.ctypes.data, count + 1 if op[w.F] else count)
        out = row_address(op, w.OUT, row, head, token)
        for i in range(0, dim, 2 * LANES):
            low = high = zero
            for j in range(count):
                value, part = values + j * op[w.C + 3], scores[j] / denominator
                low = fma(load(like, value, i, dim - i), part, low)
                high = fma(load(like, value, i + LANES, dim - i - LANES), part, high)
            store(like, out, i, dim - i, low)
            store(like, out, i + LANES, dim - i - LANES, high)
