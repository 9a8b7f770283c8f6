"""The routines that call a format's kernel. Operand B is the weight's bytes, and E its layout.

Operand F, if there is one, is the weight that the next product will read. It is only prefetched.
"""

from typing import Any

import numpy as np
from numba import carray

from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba import vectors as v
from llmlab.kernels.numba.packed import words as k
from llmlab.kernels.numba.products import rows_by_matrix
from llmlab.kernels.numba.rowwise import F32, share
from llmlab.kernels.numba.vectors import LANES, Like, inline, kernel, load, store

_PREPARED = 2**19  # bytes of x that are worked on at a time, to stay in a core's own cache


@inline
def _next_matrix(op: Any, starts: Any, matrix: int) -> int:
    """The first from this one on that has rows of x, and not so many that the caller takes them."""
    while matrix < op[w.INT1] and not 0 < starts[matrix + 1] - starts[matrix] <= op[w.INT2]:
        matrix += 1
    return matrix


@kernel
def packed_linear(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    """Every thread prepares x for itself, which is quicker than waiting for another to do so."""
    xs, outs, starts = rows_by_matrix(like, op)
    layout = carray(v.at(op[w.E]), k.PARTS + 2, np.int64)
    row_bytes = layout[k.PARTS + 1]
    code, several, room = layout[k.KERNEL], layout[k.SEVERAL], layout[k.ROOM]
    width, features, rounds = op[w.WIDTH], op[w.INT0], op[w.INT3]
    batch = min(len(xs), (_PREPARED // room // several + 1) * several)

    # The kernel's words, its results, a row of x before it is rounded, and the prepared rows.
    frame = np.empty(k.FRAME + 8 + (4 * several * k.PANEL + room * (batch + 1)) // 8, np.int64)
    words = np.int64(frame.ctypes.data)
    sums = (words + 8 * k.FRAME + 63) & -64
    wide = sums + 4 * several * k.PANEL
    prepared, held = wide + room, 0  # `held` is the row of x that was last prepared in first place

    groups = share((features + 3) // 4, thread, threads)
    begin, end = 4 * groups.start, min(4 * groups.stop, features)
    matrix = _next_matrix(op, starts, np.int64(0))
    own = op[w.B] + matrix * op[w.B + 3] + begin * row_bytes
    for line in range(0, min(k.AHEAD, (end - begin) * row_bytes), 64):
        v.prefetch(own + line)
    while matrix < op[w.INT1]:
        following = _next_matrix(op, starts, matrix + 1)
        frame[k.MATRIX], bias = op[w.B] + matrix * op[w.B + 3], op[w.C] + matrix * op[w.C + 3]
        frame[k.STOP] = frame[k.MATRIX] + end * row_bytes
        if following < op[w.INT1]:
            frame[k.NEXT] = op[w.B] + following * op[w.B + 3] + begin * row_bytes
        elif op[w.F]:
            frame[k.NEXT] = op[w.F] + op[w.F + 3] * thread // threads
        else:  # what is in the cache already
            frame[k.NEXT] = frame[k.STOP] - k.AHEAD
        for first in range(starts[matrix], starts[matrix + 1], batch):
            count = min(batch, starts[matrix + 1] - first)
            for row in range(1 if xs[first] == held else 0, count):
                target = prepared + row * room
                for i in range(0, width, LANES):
                    x = load(like, xs[first + row], i, LANES)
                    store(F32, wide if rounds else target, i, LANES, x)
                if rounds:
                    frame[k.TOKENS], frame[k.SOURCE], frame[k.TARGET] = 0, wide, target
                    v.call_c(code, op[w.E], words)
            held, frame[k.TARGET] = xs[first], sums
            for feature in range(begin, end, k.PANEL):
                row, panel = 0, min(k.PANEL, end - feature)
                frame[k.FIRST], frame[k.END] = feature, feature + panel
                while row < count:
                    tokens = several if row + several <= count else 1
                    frame[k.TOKENS], frame[k.SOURCE] = tokens, prepared + row * room
                    v.call_c(code, op[w.E], words)
                    for token in range(tokens):
                        for i in range(0, panel, LANES):
                            out = load(F32, sums, token * k.PANEL + i, panel - i)
                            if bias:
                                out = out + load(like, bias, feature + i, panel - i)
                            store(like, outs[first + row + token], feature + i, panel - i, out)
                    row += tokens
        matrix = following
    frame[k.TOKENS] = 0  # Numba frees an array after its last use by name


@kernel
def widen_rows(like: Like, op: Any, reals: Any, thread: int, threads: int) -> None:
    """N2 rows from INT1 on, as float32."""
    rows, frame = share(op[w.N2], thread, threads), np.empty(k.FRAME, np.int64)
    frame[k.FIRST], frame[k.END] = op[w.INT1] + rows.start, op[w.INT1] + rows.stop
    frame[k.MATRIX], frame[k.TARGET] = op[w.A], op[w.OUT] + rows.start * op[w.OUT + 3]
    layout = carray(v.at(op[w.B]), k.PARTS, np.int64)
    frame[k.TOKENS] = v.call_c(layout[k.KERNEL], op[w.B], frame.ctypes.data)
