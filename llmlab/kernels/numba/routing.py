"""Native code for a mixture's router. A token has few scores, so they are worked out in float64."""

import math
from typing import Any

import numpy as np

from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba import vectors as v
from llmlab.kernels.numba.rowwise import F32, nth_row, own_rows, share
from llmlab.kernels.numba.vectors import LANES, Like, fma, get, kernel, load, put


@kernel
def router_linear(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    width = op[w.WIDTH]
    for feature in share(op[w.INT0], thread, threads):
        weight = op[w.B] + feature * op[w.B + 3]
        for row in own_rows(op, 0, 1):
            x, sums = nth_row(op, w.A, row), v.splat(0.0)
            for i in range(0, width, LANES):
                sums = fma(load(F32, weight, i, width - i), load(like, x, i, width - i), sums)
            put(F32, nth_row(op, w.OUT, row), feature, v.total(sums))


@kernel
def _to_scores(values: Any, count: int, sigmoid: int) -> None:
    """The first `count` logits, in place."""
    if sigmoid:
        for i in range(count):
            values[i] = 1 / (1 + math.exp(-values[i]))
        return
    top, total = -np.inf, 0.0
    for i in range(count):
        top = values[i] if values[i] > top else top
    for i in range(count):
        values[i] = math.exp(values[i] - top)
        total += values[i]
    for i in range(count):
        values[i] /= total


@kernel
def _take_best(values: Any, taken: Any, start: int, end: int) -> int:
    """The best in a range that is not yet taken. NaN is best, and a tie goes to the lowest."""
    best = -1
    for i in range(start, end):
        if not taken[i]:
            if values[i] != values[i]:
                best = i
                break
            if best < 0 or values[i] > values[best]:
                best = i
    taken[best] = 1
    return best


@kernel
def _bar_groups(op: Any, values: Any, taken: Any) -> None:
    """Experts outside the best groups get -inf. Each group has a place after the experts'."""
    n, groups = op[w.WIDTH], op[w.INT2]
    size = n // groups
    for group in range(groups):
        total = 0.0
        for _ in range(op[w.INT4]):
            total += values[_take_best(values, taken, group * size, (group + 1) * size)]
        values[n + group], taken[n + group] = total, 0
    for _ in range(op[w.INT3]):
        _take_best(values, taken, n, n + groups)
    for i in range(n):
        values[i], taken[i] = values[i] if taken[n + i // size] else -np.inf, 0


@kernel
def _top_k(op: Any, values: Any, taken: Any, out: int) -> None:
    n, bias = op[w.WIDTH], op[w.B]
    if bias or op[w.INT4] != 1:  # otherwise the logits have the order of the scores
        _to_scores(values, n, op[w.INT1])
    for i in range(n):
        taken[i] = 0
        if bias:
            values[i] += get(F32, bias, i)
    if op[w.INT2] > 1:
        _bar_groups(op, values, taken)
    for place in range(op[w.INT0]):
        put(F32, out, place, _take_best(values, taken, np.int64(0), n))


@kernel
def _router(op: Any, reals: Any, values: Any, weights: Any, chosen: int, out: int) -> None:
    """A number that is no expert's gets NaN."""
    n, k, eps = op[w.WIDTH], op[w.INT0], reals[w.REAL0]
    of_chosen = op[w.INT1] == 0 and op[w.INT2] != 0 and eps == 0  # this cannot divide 0 by 0
    if not of_chosen:
        _to_scores(values, n, op[w.INT1])
    total = eps
    for place in range(k):
        number = get(F32, chosen, place)
        weights[place] = values[np.int64(number)] if 0 <= number < n else np.nan
        total += weights[place]
    if of_chosen:
        _to_scores(weights, k, op[w.INT1])
    factor = reals[w.REAL1]
    for place in range(k):
        weight = weights[place] / total if op[w.INT2] and not of_chosen else weights[place]
        number = get(F32, chosen, place)
        if op[w.C] and 0 <= number < n:
            weight *= get(F32, op[w.C], np.int64(number))
        put(F32, out, place, weight * factor)


@kernel
def route(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    n = op[w.WIDTH]
    values, spare = np.empty(2 * n, np.float64), np.empty(2 * n + op[w.INT0], np.float64)
    for row in own_rows(op, thread, threads):
        logits, out = nth_row(op, w.A, row), nth_row(op, w.OUT, row)
        for i in range(n):
            values[i] = get(like, logits, i)
        if op[w.CODE] == w.TOP_K:
            _top_k(op, values, spare, out)
        else:
            _router(op, reals, values, spare, nth_row(op, w.B, row), out)
