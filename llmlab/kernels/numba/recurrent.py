"""Native code for the recurrent mixers. They go token by token, so no NaN spreads backwards.

A state that is absent (its address is 0) is read as zeros, and a next state that is absent is not
written.
"""

import math
from typing import Any

import numpy as np

from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba import vectors as v
from llmlab.kernels.numba.rowwise import F32, exp, nth_row, own_rows, row_address, share
from llmlab.kernels.numba.vectors import (
    LANES,
    Like,
    Vector,
    fma,
    get,
    inline,
    kernel,
    load,
    put,
    store,
)

_CHUNK = 32  # tokens whose updates are summed apart from the state; see `scan`


@inline
def _silu(x: Vector) -> Vector:
    return x / (exp(x * -1.0) + 1.0)


@inline
def _load_if(like: Like, address: int, i: int, count: int) -> Vector:
    """Zeros for an absent operand. A masked load at the null address would be safe, but slow."""
    return load(like, address, i, count) if address else v.splat(0.0)


@inline
def _conv_input(like: Like, op: Any, row: int, index: int, i: int) -> Vector:
    """Channels from `i` on. `index` counts the state's tokens first, and then the pass's."""
    before, count = op[w.INT0] - 1, op[w.WIDTH] - i
    if index >= before:
        return load(like, row_address(op, w.A, 0, row, index - before), i, count)
    return _load_if(F32, row_address(op, w.STATE, row, 0, index), i, count)


@kernel
def conv(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    """Each thread takes some of the channels."""
    tokens, width, taps = op[w.N2], op[w.WIDTH], op[w.INT0]
    vectors = (width + LANES - 1) // LANES
    first = vectors * thread // threads * LANES
    end = min(width, vectors * (thread + 1) // threads * LANES)
    own = max(0, end - first)
    by_tap = np.empty(taps * own, np.float32)
    for channel in range(own):
        for tap in range(taps):
            by_tap[tap * own + channel] = get(like, op[w.B] + (first + channel) * op[w.B + 3], tap)
    for row in range(op[w.N1]):
        for token in range(tokens):
            out = row_address(op, w.OUT, 0, row, token)
            for i in range(first, end, LANES):
                total = _load_if(like, op[w.C], i, end - i)
                for tap in range(taps):
                    weight = load(F32, by_tap.ctypes.data, tap * own + i - first, end - i)
                    total = fma(_conv_input(like, op, row, token + tap, i), weight, total)
                store(like, out, i, end - i, _silu(v.rounded(like, total)) if op[w.INT1] else total)
        for kept in range(taps - 1 if op[w.NEXT] else 0):
            out = row_address(op, w.NEXT, row, 0, kept)
            for i in range(first, end, LANES):
                store(F32, out, i, end - i, _conv_input(like, op, row, tokens + kept, i))


@kernel
def steps(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    """`time_step` and `decay`, which have one value for each head and token."""
    low, high = reals[w.REAL0], reals[w.REAL1]
    for row in own_rows(op, thread, threads):
        out, a = nth_row(op, w.OUT, row), nth_row(op, w.A, row)
        for i in range(op[w.WIDTH]):
            x: Any = np.float64(get(like, a, i))
            weight = np.float64(get(F32, op[w.B], i))
            if op[w.CODE] == w.DECAY:
                x *= -np.float32(math.exp(weight))
            else:
                x += weight
                x = x if x > 40 else math.log1p(math.exp(x))
                x = low if x < low else x
                x = high if x > high else x
            put(F32, out, i, x)


@inline
def _at(address: int, i: int) -> Vector:
    return load(F32, address, i * LANES, LANES)


@inline
def _set(address: int, i: int, x: Vector) -> None:
    store(F32, address, i * LANES, LANES, x)


@inline
def _read(start: int, recent: int, left: Any, kept: Any, key: int, d_key: int) -> Vector:
    """`key @ state` after this token's decay. Two sums, so that neither waits for the other."""
    even = odd = v.splat(0.0)
    for i in range(d_key):
        state = fma(_at(start, i), left, _at(recent, i) * kept)
        even, odd = odd, fma(state, get(F32, key, i), even)
    return even + odd


@inline
def _write(
    start: int, recent: int, left: Any, kept: Any, key: int, query: int, d_key: int, update: Vector
) -> Vector:
    """Takes in `outer(key, update)`, and gives `query @ state`."""
    even = odd = v.splat(0.0)
    for i in range(d_key):
        written = fma(update, get(F32, key, i), _at(recent, i) * kept)
        _set(recent, i, written)
        even, odd = odd, fma(fma(_at(start, i), left, written), get(F32, query, i), even)
    return even + odd


@kernel
def scan(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    """The recurrence of `kernels/scans.py`, for one vector of a head's value channels at a time.

    The state is held as `left * start + recent`: what it was some tokens ago, and what has been
    written since. Rounding a slowly decaying state at every token would drift over a long prompt.
    """
    heads, tokens, d_value, d_key = op[w.N1], op[w.N2], op[w.WIDTH], op[w.INT0]
    vectors, padded = (d_value + LANES - 1) // LANES, d_key + LANES
    scratch = np.empty(2 * (d_key * LANES + padded) + LANES, np.float32)
    start = (np.int64(scratch.ctypes.data) + 4 * LANES - 1) & -(4 * LANES)
    recent = start + 4 * d_key * LANES
    query = recent + 4 * d_key * LANES
    key, zero = query + 4 * padded, v.splat(0.0)
    for piece in share(op[w.N0] * heads * vectors, thread, threads):
        row, head, j = piece // vectors // heads, piece // vectors % heads, piece % vectors * LANES
        count, left = d_value - j, 1.0
        for i in range(d_key):
            before = row_address(op, w.STATE, row, head, i)
            _set(start, i, _load_if(F32, before, j, count))
            _set(recent, i, zero)
        for token in range(tokens):
            if token and token % _CHUNK == 0:
                for i in range(d_key):
                    _set(start, i, fma(_at(start, i), left, _at(recent, i)))
                    _set(recent, i, zero)
                left = 1.0
            q = row_address(op, w.B, row, head // op[w.INT1], token)
            k = row_address(op, w.C, row, head // op[w.INT1], token)
            for i in range(0, d_key, LANES):
                store(F32, query, i, LANES, load(like, q, i, d_key - i))
                store(F32, key, i, LANES, load(like, k, i, d_key - i))
            kept = math.exp(np.float64(get(F32, row_address(op, w.D, 0, row, token), head)))
            left *= kept
            value = load(like, row_address(op, w.A, row, head, token), j, count)
            strengths = row_address(op, w.E, 0, row, token)
            if op[w.CODE] == w.DELTA_RULE:
                held = _read(start, recent, left, kept, key, d_key)
                update = (value - held) * get(like, strengths, head)
            else:
                update = value * get(F32, strengths, head)
            out = _write(start, recent, left, kept, key, query, d_key, update)
            if op[w.F]:
                out = fma(value, get(F32, op[w.F], head), out)
            store(like, row_address(op, w.OUT, row, head, token), j, count, out)
        for i in range(d_key if op[w.NEXT] else 0):
            after = row_address(op, w.NEXT, row, head, i)
            store(F32, after, j, count, fma(_at(start, i), left, _at(recent, i)))
    scratch[0] = 0  # Numba frees an array after its last use, and an address does not count as one


@kernel
def gated_norm(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    size = op[w.WIDTH] // op[w.INT1]
    gated = np.empty(size, np.float32)
    for row in own_rows(op, thread, threads):
        out, x, gate = nth_row(op, w.OUT, row), nth_row(op, w.A, row), nth_row(op, w.B, row)
        for group in range(op[w.INT1]):
            first, squares = group * size, v.splat(0.0)
            for i in range(0, size, LANES):
                at, count = first + i, size - i
                product = load(like, x, at, count) * _silu(load(like, gate, at, count))
                store(F32, gated.ctypes.data, i, count, product)
                squares = fma(product, product, squares)
            scale = 1 / math.sqrt(v.total(squares) / size + reals[w.REAL0])
            for i in range(0, size, LANES):
                at, count = first + i, size - i
                normed = v.rounded(like, load(F32, gated.ctypes.data, i, count) * scale)
                store(like, out, at, count, normed * load(like, op[w.C], at, count))
