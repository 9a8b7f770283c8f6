"""Writes LLVM's code with Python's operators, for vectors of any element and length.

Numba's type inference would take seconds for each format. This takes a fraction of one, and lets a
format be described by ordinary Python that runs while the code is being written.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from llmlab.kernels.numba import vectors
from llmlab.kernels.numba.vectors import FEATURES, LANES

BIT, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32 = ir.FloatType()
AVX512, _AVX2 = LANES == 16, "+avx2" in FEATURES
VBMI = AVX512 and "+avx512vbmi" in FEATURES  # any byte can go anywhere in one instruction


def _kind(element: Any, lanes: int | None) -> Any:
    return element if lanes is None else ir.VectorType(element, lanes)


def _operator(for_integers: str, for_floats: str) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        build = getattr(self.b, for_floats if self.element == F32 else for_integers)
        return self.new(build(self.raw, self.alike(other).raw))

    return method


class Value:
    """A scalar or a vector in the code. An address is a 64-bit integer, and `>>` brings in zeros.

    Where it meets a vector, a scalar or a Python number goes into every lane, and a list gives one
    number for each lane.
    """

    def __init__(self, builder: Any, raw: Any) -> None:
        self.b, self.raw = builder, raw
        self.lanes: Any = getattr(raw.type, "count", None)
        self.element = raw.type.element if self.lanes else raw.type

    def new(self, raw: Any) -> "Value":
        return Value(self.b, raw)

    def constant(self, element: Any, numbers: Any) -> "Value":
        convert = float if element == F32 else int
        if not isinstance(numbers, Iterable):
            return self.new(element(convert(numbers)))
        lanes = [convert(number) for number in numbers]
        return self.new(ir.Constant(ir.VectorType(element, len(lanes)), lanes))

    def alike(self, other: Any) -> "Value":
        if isinstance(other, Value):
            return other.repeated(self.lanes) if self.lanes and not other.lanes else other
        every = self.lanes and not isinstance(other, Iterable)
        return self.constant(self.element, [other] * self.lanes if every else other)

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv", "")
    __and__ = _operator("and_", "")
    __or__ = _operator("or_", "")
    __xor__ = _operator("xor", "")
    __lshift__ = _operator("shl", "")
    __rshift__ = _operator("lshr", "")

    def test(self, how: str, other: Any) -> "Value":
        compare = self.b.fcmp_ordered if self.element == F32 else self.b.icmp_signed
        return self.new(compare(how, self.raw, self.alike(other).raw))

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        return self.new(self.b.select(condition.raw, self.raw, self.alike(otherwise).raw))

    def at_most(self, other: Any) -> "Value":
        return self.where(self.test("<", other), other)

    def at_least(self, other: Any) -> "Value":
        return self.where(self.test(">", other), other)

    def fma(self, factor: Any, addend: Any) -> "Value":
        name = f"llvm.fmuladd.v{self.lanes}f32"
        return self.call(name, self.raw.type, self, self.alike(factor), self.alike(addend))

    def call(self, name: str, result: Any, *args: "Value") -> "Value":
        return self.new(vectors.call(self.b, name, result, *(arg.raw for arg in args)))

    # Conversions

    def to(self, element: Any, *, signed: bool = False) -> "Value":
        """From integers, to floats or to integers of another size."""
        if element == F32:
            return self.new(self.b.sitofp(self.to(I32, signed=signed).raw, _kind(F32, self.lanes)))
        grow = self.b.sext if signed else self.b.zext
        convert = grow if element.width > self.element.width else self.b.trunc
        return self.new(convert(self.raw, _kind(element, self.lanes)))

    def view(self, element: Any) -> "Value":
        """The same bits, as a vector of other elements."""
        own, other = (getattr(each, "width", 32) for each in (self.element, element))
        kind = ir.VectorType(element, (self.lanes or 1) * own // other)
        return self.new(self.b.bitcast(self.raw, kind))

    def from_half(self) -> "Value":
        return self.new(vectors.widen(self.b, types.uint16, self.raw))

    def to_half(self) -> "Value":
        return self.new(vectors.narrow(self.b, types.uint16, self.raw))

    # Lanes

    def __getitem__(self, lanes: Iterable[int]) -> "Value":
        return self.new(self.b.shuffle_vector(self.raw, self.raw, self.constant(I32, lanes).raw))

    def repeated(self, lanes: int) -> "Value":
        return self.view(self.element)[[0] * lanes]

    def pieces(self, lanes: int) -> list["Value"]:
        return [self[range(start, start + lanes)] for start in range(0, self.lanes, lanes)]

    def field(self, shifts: int | Sequence[int], bits: int, *, to: int = 0) -> "Value":
        """So many bits of each byte, moved up to bit `to`. Each shift serves an equal run of bytes.

        x86 cannot shift bytes, so this shifts words, and masks what came from a neighbour.
        """
        words, each = self.view(I32), [shifts] if isinstance(shifts, int) else shifts
        by = [each[lane * len(each) // words.lanes] - to for lane in range(words.lanes)]
        if AVX512:  # one rotation does both directions
            name, count = f"llvm.fshr.v{words.lanes}i32", words.alike([n % 32 for n in by])
            moved = words.call(name, words.raw.type, words, words, count)
        else:
            moved = words >> [max(n, 0) for n in by] << [max(-n, 0) for n in by]
        return moved.view(I8) & ((1 << bits) - 1 << to)

    # Memory

    def load(self, element: Any, lanes: int | None = None) -> "Value":
        """From this address, which need not be aligned."""
        pointer = self.b.inttoptr(self.raw, _kind(element, lanes).as_pointer())
        return self.new(self.b.load(pointer, align=1))

    def store(self, value: "Value") -> None:
        self.b.store(value.raw, self.b.inttoptr(self.raw, value.raw.type.as_pointer()), align=1)

    def copy_from(self, source: "Value", n_bytes: "Value") -> None:
        ends = (self.b.inttoptr(each.raw, cgutils.voidptr_t) for each in (self, source))
        cgutils.raw_memcpy(self.b, *ends, n_bytes.raw, 1)

    def prefetch(self) -> None:
        pointer = self.b.inttoptr(self.raw, cgutils.voidptr_t)
        vectors.call(self.b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def scratch(self, n_bytes: int) -> "Value":
        """The address of some room on the stack."""
        room = cgutils.alloca_once(self.b, ir.ArrayType(I8, n_bytes))
        room.align = 64
        return self.new(self.b.ptrtoint(room, I64))

    def entry_of(self, name: str, table: Sequence[float]) -> "Value":
        """The float that this integer selects from a constant table."""
        if name not in self.b.module.globals:
            numbers = ir.Constant(ir.ArrayType(F32, len(table)), list(table))
            cgutils.global_constant(self.b.module, name, numbers)
        start = self.new(self.b.ptrtoint(self.b.module.globals[name], I64))
        return (start + self.to(I64) * 4).load(F32)

    # Control

    @contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator["Value"]:
        bounds = (self.alike(each).raw for each in (start, stop, step))
        with cgutils.for_range_slice(self.b, *bounds) as (index, _):
            yield self.new(index)

    def then(self) -> Any:
        return self.b.if_then(self.raw)


class Sum:
    """A vector of floats that starts at zero and is carried around a loop."""

    def __init__(self, near: Value, lanes: int) -> None:
        zero = near.constant(F32, [0] * lanes)
        self._b, self._slot = near.b, cgutils.alloca_once_value(near.b, zero.raw)

    @property
    def value(self) -> Value:
        return Value(self._b, self._b.load(self._slot))

    def add_product(self, x: Value, y: Value) -> None:
        self._b.store(x.fma(y, self.value).raw, self._slot)


def joined(parts: Sequence[Value]) -> Value:
    """One vector from 1, 2, 4 or more of equal length."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    lanes = low.constant(I32, range(2 * low.lanes))
    return low.new(low.b.shuffle_vector(low.raw, high.raw, lanes.raw))


def totals(four: Sequence[Value]) -> Value:
    """The sum of each vector's lanes."""

    def halved(x: Value, run: int) -> Value:
        low = [lane for lane in range(x.lanes) if lane % run < run // 2]
        return x[low] + x[[lane + run // 2 for lane in low]]

    run = four[0].lanes
    sums = joined([halved(joined(four[:2]), run), halved(joined(four[2:]), run)])
    while (run := run // 2) > 1:
        sums = halved(sums, run)
    return sums


def look_up(table: Value, codes: Value) -> Value:
    """One of 16 floats for each lane, by its lowest four bits."""
    kind, b = ir.VectorType(F32, LANES), table.b
    if AVX512:
        return table.call("llvm.x86.avx512.permvar.sf.512", kind, table, codes)
    if _AVX2:
        low, high = (table.call("llvm.x86.avx2.permps", kind, t, codes) for t in table.pieces(8))
        return high.where((codes << 28).test("<", 0), low)
    indices = (b.extract_element((codes & 15).raw, I32(lane)) for lane in range(LANES))
    return joined([table.new(b.extract_element(table.raw, index)).view(F32) for index in indices])


def of_nibbles(value: Callable[[Value], Value], near: Value) -> Callable[[Value], Value]:
    """Applies `value` to each lane's lowest four bits. With AVX-512, a table is faster."""
    if not AVX512:
        return lambda codes: value((codes & 15).to(F32))
    table = value(near.constant(F32, range(16)))
    return lambda codes: look_up(table, codes)


def look_up_bytes(table: Sequence[int], codes: Value) -> Value:
    """One of 16 bytes for each of 64 codes."""
    if not _AVX2:
        found = codes
        for code, entry in enumerate(table):
            found = codes.alike(entry).where(codes.test("==", code), found)
        return found
    name = "llvm.x86.avx512.pshuf.b.512" if AVX512 else "llvm.x86.avx2.pshuf.b"
    tables = codes.constant(I8, [*table] * (LANES // 4))
    return joined([c.call(name, c.raw.type, tables, c) for c in codes.pieces(4 * LANES)])


def dot(sums: Value, codes: Value, x: Value, largest_code: int) -> Value:
    """Adds four products of unsigned `codes` and signed `x`, 64 bytes each, to each of 16 sums."""
    if not _AVX2:
        products = (codes.to(I16) * x.to(I16, signed=True)).to(I32, signed=True)
        return reduce(operator.add, (products[range(lane, 64, 4)] for lane in range(4)), sums)
    pieces = zip(sums.pieces(LANES), codes.pieces(4 * LANES), x.pieces(4 * LANES), strict=True)
    return joined([_x86_dot(*piece, largest_code) for piece in pieces])


def _x86_dot(sums: Value, codes: Value, x: Value, largest_code: int) -> Value:
    if ("+avx512vnni" if AVX512 else "+avxvnni") in FEATURES:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return sums.call(name, sums.raw.type, sums, codes.view(I32), x.view(I32))
    of_bytes, of_words = (
        ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
        if AVX512
        else ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
    )
    # The sum of two products has 16 bits, and would saturate with codes above 128.
    for part in [codes] if largest_code <= 128 else [codes & 127, codes & 128]:
        pairs = part.call(of_bytes, ir.VectorType(I16, 2 * LANES), part, x)
        sums = sums + pairs.call(of_words, sums.raw.type, pairs, pairs.alike(1))
    return sums
