"""Each format's values as vectors of floats, which are those that `Format.widen` gives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from numba import types

from llmlab.kernels.formats.bits import E2M1, from_e4m3
from llmlab.kernels.formats.packed import Format
from llmlab.kernels.formats.scaled import Fp8, Integers, Nvfp4, Table
from llmlab.kernels.numba import vectors
from llmlab.kernels.numba.packed.code import BIT, F32, I8, I16, I32, I64, Value, look_up, of_nibbles
from llmlab.kernels.numba.packed.superblocks import IQ4, SUPERBLOCKS, six_bit_scales
from llmlab.kernels.numba.vectors import LANES

Row = Sequence[Value]  # the address of a row in each of its format's parts
Piece = Callable[[Value], list[Value]]  # from a piece's number in its block, to its values in order
Half = Callable[[Value], Value]  # the float16 at an address, as a float32

SIGNED_E2M1 = (*E2M1, *(-each for each in E2M1))
_HALF_POWERS = [2.0 ** (byte - 128) for byte in range(256)]  # of MXFP4's scales


class Reader(NamedTuple):
    """A row is read block by block, and a long block in a loop over pieces, to keep code short."""

    open: Callable[[Row, Value], Piece]  # takes the block's number
    block: int = 32
    piece: int = 32


def reader(format: Format, halves: Value) -> Reader:
    """`halves` is the address of a table of every float16."""

    def half(address: Value) -> Value:
        return (halves + address.load(I16).to(I64) * 4).load(F32)

    def whole(read: Callable[[Row, Value], list[Value]]) -> Reader:
        return Reader(lambda row, block: lambda _: read(row, block))

    match format:
        case Fp8():
            return whole(partial(_fp8, format))
        case Integers():
            return whole(partial(_integers, format))
        case Table():
            return whole(partial(_table, format))
        case Nvfp4():
            return whole(_nvfp4)
    name, size = format.name, format.nbytes(1, format.block)
    if name == "q4_k":
        return Reader(lambda row, block: _q4_k(row[0] + block * size), 256, 64)
    if name in SUPERBLOCKS:
        return Reader(lambda row, block: _superblock(name, row[0] + block * size), 256, 32)
    return whole(lambda row, block: _BLOCKS[name](row[0] + block * size, half))


def _bytes(address: Value, count: int, *, signed: bool = False) -> list[Value]:
    starts = range(0, count, LANES)
    return [(address + start).load(I8, LANES).to(I32, signed=signed) for start in starts]


def _nibbles(address: Value, count: int = 16) -> list[Value]:
    """The bytes' low halves and then their high ones. The bits above a code are not cleared."""
    raw = _bytes(address, count)
    return [*raw, *(each >> 4 for each in raw)]


def _in_order(address: Value, bits: int) -> list[Value]:
    """32 codes, of which neighbours share a byte. The bits above a code are not cleared."""
    if bits == 8:
        return _bytes(address, 32)
    starts = [bits * lane for lane in range(LANES)]
    found = []
    for first in range(0, 32 * bits, LANES * bits):
        words = (address + first // 32 * 4).load(I32, max(1, LANES * bits // 32))
        found.append(words[[at // 32 for at in starts]] >> [(first + at) % 32 for at in starts])
    return found


def _fifth_bits(address: Value) -> list[Value]:
    kind = I16 if LANES == 16 else I8
    return [(address + start // 8).load(kind).view(BIT) for start in range(0, 32, LANES)]


def _q8_0(block: Value, half: Half) -> list[Value]:
    scale = half(block)
    return [codes.to(F32) * scale for codes in _bytes(block + 2, 32, signed=True)]


def _q4_0(block: Value, half: Half) -> list[Value]:
    value = of_nibbles(lambda codes: (codes - 8) * half(block), block)
    return [*map(value, _nibbles(block + 2))]


def _q4_1(block: Value, half: Half) -> list[Value]:
    value = of_nibbles(lambda codes: codes.fma(half(block), half(block + 2)), block)
    return [*map(value, _nibbles(block + 4))]


def _q5_0(block: Value, half: Half) -> list[Value]:
    scale = half(block)
    lows = map(of_nibbles(lambda codes: (codes - 16) * scale, block), _nibbles(block + 6))
    pairs = zip(lows, _fifth_bits(block + 2), strict=True)
    return [scale.repeated(LANES).fma(16, low).where(bit, low) for low, bit in pairs]


def _q5_1(block: Value, half: Half) -> list[Value]:
    scale, minimum = half(block), half(block + 2)
    pairs = zip(_nibbles(block + 8), _fifth_bits(block + 4), strict=True)
    return [(low & 15 | 16).where(bit, low & 15).to(F32).fma(scale, minimum) for low, bit in pairs]


def _mxfp4(block: Value, half: Half) -> list[Value]:
    doubled = block.constant(F32, [2 * each for each in SIGNED_E2M1])
    table = doubled * block.load(I8).entry_of("half_powers", _HALF_POWERS)
    return [look_up(table, codes) for codes in _nibbles(block + 1)]


def _iq4_nl(block: Value, half: Half) -> list[Value]:
    table = block.constant(F32, IQ4) * half(block)
    return [look_up(table, codes) for codes in _nibbles(block + 2)]


_BLOCKS = {
    "q8_0": _q8_0,
    "q5_1": _q5_1,
    "q5_0": _q5_0,
    "q4_1": _q4_1,
    "q4_0": _q4_0,
    "mxfp4": _mxfp4,
    "iq4_nl": _iq4_nl,
}


def _q4_k(block: Value) -> Piece:
    scales = block.scratch(64)
    scales.store(six_bit_scales(block) * ([1] * 8 + [-1] * 8))

    def values(at: Value, codes: list[Value]) -> list[Value]:
        return [*map(of_nibbles(lambda c: c.fma(at.load(F32), (at + 32).load(F32)), at), codes)]

    def piece(number: Value) -> list[Value]:
        codes, at = _nibbles(block + 16 + number * 32, 32), scales + number * 8
        return values(at, codes[: 32 // LANES]) + values(at + 4, codes[32 // LANES :])

    return piece


def _superblock(name: str, block: Value) -> Piece:
    """Its codes are unpacked 64 at a time, onto the stack."""
    unpacked, codes, scales = SUPERBLOCKS[name](block), block.scratch(256), block.scratch(128)
    for i, part in enumerate(unpacked.codes):
        (codes + 64 * i).store(part - unpacked.zero)
    scales.store(unpacked.scales)
    if unpacked.minimums is not None:
        (scales + 64).store(unpacked.minimums * -1)

    def piece(number: Value) -> list[Value]:
        found = []
        for i, part in enumerate(_bytes(codes + number * 32, 32, signed=True)):
            at, wide = scales + number * 8 + i * LANES // 16 * 4, part.to(F32)
            if unpacked.minimums is None:
                found.append(wide * at.load(F32))
            else:
                found.append(wide.fma(at.load(F32), (at + 64).load(F32)))
        return found

    return piece


def _fp8(format: Fp8, row: Row, block: Value) -> list[Value]:
    """Moved into the bits of a float16, an E4M3 is 256 times too small."""
    tile = block // (format.tile_columns // 32) * 4 if format.tile_columns else 0
    scale = (row[1] + tile).load(F32) * 256
    moved = (row[0] + block * 32).load(I8, 32).to(I16, signed=True) << 7 & 0xBF80
    with_nan = moved | moved + 0x80 & 0x4000  # only NaN's seven ones carry into that bit
    return [part.from_half() * scale for part in with_nan.pieces(LANES)]


def _nvfp4(row: Row, block: Value) -> list[Value]:
    e4m3 = from_e4m3(torch.arange(256, dtype=torch.uint8, device="cpu")).tolist()
    scales = [(row[1] + block * 2 + i).load(I8).entry_of("e4m3", e4m3) for i in range(2)]
    tables = [block.constant(F32, SIGNED_E2M1) * (scale * row[2].load(F32)) for scale in scales]
    codes = _in_order(row[0] + block * 16, 4)
    return [look_up(tables[i * LANES // 16], part) for i, part in enumerate(codes)]


def _integers(format: Integers, row: Row, block: Value) -> list[Value]:
    group, dtype = block // (format.group // 32), format.scale_dtype
    at = row[1] + group * dtype.itemsize
    if dtype == torch.float32:
        scale = at.load(F32)
    else:
        like = types.uint16 if dtype == torch.float16 else types.int16
        scale = at.new(vectors.widen(at.b, like, at.load(I16).repeated(LANES).raw))
    zero = (row[2] + group).load(I8).to(F32) if format.zeros else 2 ** (format.bits - 1)
    codes = _in_order(row[0] + block * (4 * format.bits), format.bits)
    if format.bits == 4:
        return [*map(of_nibbles(lambda each: (each - zero) * scale, block), codes)]
    return [((each & 2**format.bits - 1).to(F32) - zero) * scale for each in codes]


def _table(format: Table, row: Row, block: Value) -> list[Value]:
    table = row[2].load(F32, 16) * (row[1] + block // (format.group // 32) * 4).load(F32)
    return [look_up(table, codes) for codes in _in_order(row[0] + block * 16, 4)]
