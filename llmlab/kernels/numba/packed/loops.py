"""Generates a format's kernel. `layout.py` says what it is called with.

A sum has the same order for one token as for several, so the bits depend on neither the batch nor
the threads.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from numba import extending, types

from llmlab.kernels.formats.packed import Format
from llmlab.kernels.numba.packed import floats, integers
from llmlab.kernels.numba.packed import words as w
from llmlab.kernels.numba.packed.code import AVX512, F32, I8, I32, I64, Sum, Value, totals
from llmlab.kernels.numba.packed.floats import Row
from llmlab.kernels.numba.vectors import LANES
from llmlab.kernels.numba.worker import compile_cached

SEVERAL = 4 if AVX512 else 2  # tokens, whose sums for four features fit in the registers

# By name, since a string is all that a compiled function can hold and still be found in the cache.
_WRITERS: dict[str, Callable[[Value, Value], None]] = {}


def room(columns: int) -> int:
    """The bytes for a row of x, as floats or prepared for any format, in whole steps."""
    return 4 * (columns + -columns % 128)


@cache
def compiled(format: Format, job: str) -> Any:
    name = re.sub(r"\W+", "_", f"{job}_{format!r}")
    _WRITERS[name] = lambda layout, frame: _JOBS[job](_Call(format, layout, frame))

    def kernel(layout: int, frame: int) -> Any:
        return _written(name, layout, frame)

    return compile_cached(kernel, name, types.int32(types.int64, types.int64))


@extending.intrinsic(prefer_literal=True)
def _written(_: Any, name: Any, layout: Any, frame: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _WRITERS[name.literal_value](Value(builder, args[1]), Value(builder, args[2]))
        return I32(0)

    return types.int32(name, layout, frame), write


class _Call:
    """A kernel's arguments."""

    def __init__(self, format: Format, layout: Value, frame: Value) -> None:
        def word(address: Value, index: int) -> Value:
            return (address + 8 * index).load(I64)

        self.format = format
        self.room, self.columns = word(layout, w.ROOM), word(layout, w.COLUMNS)
        self.reader = floats.reader(format, word(layout, w.HALVES))
        self.tokens, self.first, self.end, self.source, self.target = (
            word(frame, index) for index in (w.TOKENS, w.FIRST, w.END, w.SOURCE, w.TARGET)
        )
        self._stop, self._next = word(frame, w.STOP), word(frame, w.NEXT)
        self._parts = [
            (word(frame, w.MATRIX) + word(layout, at), word(layout, at + 1), part.step)
            for at, part in zip(range(w.PARTS, 99, 2), format.parts(format.block), strict=False)
        ]
        self.row_bytes = self._parts[0][1]

    def row(self, feature: Value) -> Row:
        return [
            start if step is None else start + feature // step * size
            for start, size, step in self._parts
        ]

    def prefetch(self, first_row: Value, step: Value, values: int) -> None:
        """Four rows are read side by side. This asks for later ones in the order of memory."""
        part = self.format.parts(values)[0]
        size = 4 * part.columns * part.dtype.itemsize
        ahead = first_row + (self.row_bytes * 4).at_least(w.AHEAD)
        start = (
            ahead.where(ahead.test("<", self._stop), ahead - self._stop + self._next) + step * size
        )
        for line in range(0, size, 64):
            (start + line).prefetch()


# Adds the products of four rows with each of some prepared rows of x to `sums[token][row]`.
_Accumulate = Callable[[_Call, Sequence[Row], Sequence[Value], Sequence[Sequence[Sum]]], None]


def _products(accumulate: _Accumulate, lanes: int, call: _Call) -> None:
    for tokens in (1, SEVERAL):
        with call.tokens.test("==", tokens).then(), call.end.loop(call.first, call.end, 4) as first:
            rows = [call.row((first + i).at_most(call.end - 1)) for i in range(4)]
            xs = [call.source + call.room * token for token in range(tokens)]
            sums = [[Sum(first, lanes) for _ in rows] for _ in xs]
            accumulate(call, rows, xs, sums)
            for token, four in enumerate(sums):
                out = totals([each.value for each in four])
                if accumulate is _in_integers:
                    # An infinite scale, spread over a block's values, gives NaN. So must their sum.
                    out = out + (out - out)
                (call.target + (first - call.first + token * w.PANEL) * 4).store(out)


def _in_floats(
    call: _Call, rows: Sequence[Row], xs: Sequence[Value], sums: Sequence[Sequence[Sum]]
) -> None:
    reader, loop = call.reader, call.end.loop
    with loop(0, call.columns // reader.block) as block:
        call.prefetch(rows[0][0], block, reader.block)
        pieces = [reader.open(row, block) for row in rows]
        with loop(0, reader.block // reader.piece) as number:
            start = (block * reader.block + number * reader.piece) * 4
            for row, piece in enumerate(pieces):
                for i, values in enumerate(piece(number)):
                    for x, own in zip(xs, sums, strict=True):
                        own[row].add_product(values, (x + start + 4 * LANES * i).load(F32, LANES))


def _in_integers(
    call: _Call, rows: Sequence[Row], xs: Sequence[Value], sums: Sequence[Sequence[Sum]]
) -> None:
    """The last step of a row overlaps the one before, so that it stays within the weight."""
    values = integers.step_of(call.format)
    size, starts = call.format.nbytes(1, values), [row[0] for row in rows]
    if values > call.format.block:
        starts = [_padded(start, call.row_bytes, size) for start in starts]
    last = (call.row_bytes - size).at_least(0)
    with call.end.loop(0, (call.columns + (values - 1)) // values) as step:
        call.prefetch(rows[0][0], step, values)
        for row, start in enumerate(starts):
            at = step * (4 * values)
            for term in integers.terms(call.format, start + (step * size).at_most(last)):
                for x, own in zip(xs, sums, strict=True):
                    own[row].add_product(*integers.product(term, x + at))
                at = at + term.room


def _padded(row: Value, n_bytes: Value, size: int) -> Value:
    """A row that is shorter than one step is read from a copy, with zeros after it."""
    copy, short = row.scratch(size), n_bytes.test("<", size)
    with short.then():
        copy.store(row.constant(I8, [0] * size))
        copy.copy_from(row, n_bytes)
    return copy.where(short, row)


def _prepare(call: _Call) -> None:
    """Rounds a row of x. What a step shares with the one before, or has past the end, is zero."""
    values, block = integers.step_of(call.format), call.format.block
    with call.end.loop(0, call.columns, values) as own:
        start = own.at_most((call.columns - values).at_least(0))
        codes, scales = [], []
        for first in (start + i for i in range(0, values, block)):
            counts = first.test(">=", own) & first.test("<", call.columns)
            runs = [(call.source + (first + i) * 4).load(F32, 16) for i in range(0, block, 16)]
            rounded, scale = integers.round_block([run.where(counts, 0) for run in runs])
            codes += rounded
            scales += [scale] * len(runs)
        target = call.target + own * 4
        for term in integers.terms(call.format, call.source):  # only for their order: none is read
            integers.store_activations(term, codes, scales, target)
            target = target + term.room


def _integer_kernel(call: _Call) -> None:
    with call.tokens.test("==", 0).then():
        _prepare(call)
    _products(_in_integers, 16, call)


def _widen(call: _Call) -> None:
    reader, loop = call.reader, call.end.loop
    with loop(call.first, call.end) as feature:
        row, target = call.row(feature), call.target + (feature - call.first) * call.columns * 4
        with loop(0, call.columns // reader.block) as block:
            piece = reader.open(row, block)
            with loop(0, reader.block // reader.piece) as number:
                start = target + (block * reader.block + number * reader.piece) * 4
                for i, values in enumerate(piece(number)):
                    (start + 4 * LANES * i).store(values)


_JOBS: dict[str, Callable[[_Call], None]] = {
    w.FLOATS: partial(_products, _in_floats, LANES),
    w.INTEGERS: _integer_kernel,
    w.WIDEN: _widen,
}
