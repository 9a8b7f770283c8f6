"""GGUF's formats as integer codes, and activations rounded to meet them.

A row is read a step at a time: four blocks of 32 values, or one of 256. Codes stay in the order in
which they are quickest to unpack, and the activations are put into that order once.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from llmlab.kernels.formats.packed import Format
from llmlab.kernels.numba.packed.code import (
    F32,
    I8,
    I16,
    I32,
    VBMI,
    Value,
    dot,
    joined,
    look_up_bytes,
)
from llmlab.kernels.numba.packed.floats import SIGNED_E2M1
from llmlab.kernels.numba.packed.superblocks import IQ4, SUPERBLOCKS, six_bit_scales

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's lowest bits


class Term(NamedTuple):
    """Codes whose products share 16 integer sums, each of which has its own scale and minimum.

    A value is `(code - zero) * scale + minimum`. No format has both a zero and minimums.
    """

    codes: list[Value]  # vectors of 64 unsigned bytes
    runs: list[Sequence[int]]  # for each vector, the four runs of 16 of the step's values in it
    largest_code: int
    scales: Value
    zero: int = 0
    minimums: Value | None = None

    @property
    def room(self) -> int:
        """The bytes of its activations: their codes, 16 sums of those, and 16 scales."""
        return 64 * (len(self.codes) + 2)


def step_of(format: Format) -> int:
    return max(128, format.block)


def terms(format: Format, step: Value) -> list[Term]:
    """Of the step at this address."""
    if format.block == 32:
        return [_four_blocks(format.name, step, format.nbytes(1, 32))]
    if format.name == "q4_k":
        return _q4_k(step)
    block, found = SUPERBLOCKS[format.name](step), []
    for i, codes in enumerate(block.codes):
        runs = range(4 * i, 4 * i + 4)
        minimums = None if block.minimums is None else _spread(block.minimums * -1, runs)
        scales = _spread(block.scales, runs)
        found.append(Term([codes], [runs], block.largest_code, scales, block.zero, minimums))
    return found


def _spread(vector: Value, lanes: Sequence[int]) -> Value:
    return vector[[lane for lane in lanes for _ in range(4)]]


def _q4_k(block: Value) -> list[Term]:
    both, raw = six_bit_scales(block) * ([1] * 8 + [-1] * 8), (block + 16).load(I8, 128)
    halves = [raw[[i for i in range(128) if i // 16 % 2 == half]] for half in range(2)]
    return [
        Term(
            [half.field(4 * high, 4) for half in halves],
            [range(2 * high + half, 16, 4) for half in range(2)],
            15,
            _spread(both, range(high, 8, 2)),
            minimums=_spread(both, range(8 + high, 16, 2)),
        )
        for high in range(2)
    ]


def _four_blocks(name: str, step: Value, size: int) -> Term:
    def gathered(at: int) -> Value:
        """16 bytes of each block."""
        if VBMI and size <= 32:
            return picked([i * size + at + byte for i in range(4) for byte in range(16)])
        return joined([(step + (i * size + at)).load(I8, 16) for i in range(4)])

    def picked(places: list[int]) -> Value:
        """Two loads that overlap hold the whole step."""
        second = 4 * size - 64
        both = joined([step.load(I8, 64), (step + second).load(I8, 64)])
        return both[[at if at < 64 else at - second + 64 for at in places]]

    # The blocks' first bytes, and how far apart they are there. One load does if they are near.
    if size <= 20:
        heads, apart = step.load(I8, 64), size
    elif VBMI and size <= 32:
        heads, apart = picked([i // 16 * size + i % 8 for i in range(64)]), 16
    else:
        heads, apart = gathered(0), 16

    def halves(at: int) -> Value:
        return _spread(heads.view(I16), [(i * apart + at) // 2 for i in range(4)]).from_half()

    def fifth_bits(low: Value, at: int) -> Value:
        if VBMI:  # each byte takes eight bits from any place in the block's first eight bytes
            starts = low.alike([8 * at + i % 16 - 4 for i in range(64)])
            bits = low.call("llvm.x86.avx512.pmultishift.qb.512", low.raw.type, starts, heads)
            return low | bits & 16
        spread = heads[[i // 16 * apart + at + i % 16 // 8 for i in range(64)]]
        return (low + 16).where((spread & [1 << i % 8 for i in range(64)]).test("!=", 0), low)

    runs: list[Sequence[int]] = [range(0, 8, 2), range(1, 8, 2)]
    if name == "q8_0":
        return Term([gathered(at) ^ 128 for at in (2, 18)], runs, 255, halves(0), 128)
    raw = gathered(size - 16)
    codes = [raw.field(shift, 4) for shift in (0, 4)]
    if name in ("q5_0", "q5_1"):
        codes = [fifth_bits(low, size - 20 + 2 * i) for i, low in enumerate(codes)]
    if name in ("q4_1", "q5_1"):
        return Term(codes, runs, 31, halves(0), minimums=halves(2))
    if name == "iq4_nl":
        table = [value + 128 for value in IQ4]
        return Term([look_up_bytes(table, each) for each in codes], runs, 255, halves(0), 128)
    if name == "mxfp4":  # the codes are doubled to make them whole, so the scale is halved
        power = _spread(heads, [i * apart for i in range(4)]).to(I32)
        bits = (power - 1 << 23).where(power.test(">", 1), power + 1 << 21)
        table = [int(2 * value) + 12 for value in SIGNED_E2M1]
        return Term([look_up_bytes(table, each) for each in codes], runs, 24, bits.view(F32), 12)
    return Term(codes, runs, 31, halves(0), {"q4_0": 8, "q5_0": 16}[name])


def round_block(values: list[Value]) -> tuple[list[Value], Value]:
    """The codes of a block's runs of 16, and their scale, exactly as `int8.rounded_input`."""
    sizes = [each.view(I32) & 0x7FFFFFFF for each in values]  # as integers, NaN is the largest
    top = sizes[0]
    for size in sizes[1:]:
        top = top.at_least(size)
    largest = top.call("llvm.vector.reduce.smax.v16i32", I32, top).view(F32)
    factor = largest.alike(127) / largest
    scale = (largest / 127).to_half().from_half() if len(values) == 2 else factor.alike(1) / factor
    factor = factor.where(factor.test("<", inf), 0)[[0] * 16]
    return [(each * factor + _ROUNDER).view(I32).to(I8) for each in values], scale


def store_activations(
    term: Term, codes: Sequence[Value], scales: Sequence[Value], target: Value
) -> None:
    """`codes` and `scales` have an entry for each run of the step."""
    sums = target.constant(I32, [0] * 16)
    for i, runs in enumerate(term.runs):
        x = joined([codes[run] for run in runs])
        (target + 64 * i).store(x)
        sums = dot(sums, x.alike(1), x, 1)
    (target + (term.room - 128)).store(sums * -term.zero if term.zero else sums.to(F32))
    (target + (term.room - 64)).store(joined([scales[run][[0] * 4] for run in term.runs[0]]))


def product(term: Term, activations: Value) -> tuple[Value, Value]:
    """16 sums, and the activations' scales that they are still to be multiplied by.

    The minimums are applied lane by lane. If they were summed apart, one huge activation would
    leave the rounding errors of two large totals in a small result.
    """
    extra = activations + (term.room - 128)
    sums = extra.load(I32, 16) if term.zero else extra.constant(I32, [0] * 16)
    for i, codes in enumerate(term.codes):
        sums = dot(sums, codes, (activations + 64 * i).load(I8, 64), term.largest_code)
    scales = (extra + 64).load(F32, 16)
    if term.minimums is None:
        return sums.to(F32) * term.scales, scales
    return sums.to(F32).fma(term.scales, term.minimums * extra.load(F32, 16)), scales
