"""GGUF's blocks of 256 values, unpacked in registers. Each function takes a block's address."""

from collections.abc import Callable
from typing import NamedTuple

from llmlab.kernels.numba.packed.code import F32, I8, I16, I32, Value, joined, look_up_bytes

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Superblock(NamedTuple):
    """A value is `(code - zero) * scale - minimum`."""

    codes: list[Value]  # four vectors of 64 unsigned bytes, in order
    largest_code: int
    scales: Value  # 16 floats: one for each 16 values
    zero: int = 0
    minimums: Value | None = None


def _half(address: Value) -> Value:
    return address.load(I16).repeated(16).from_half()


def six_bit_scales(block: Value) -> Value:
    """Of Q4_K and Q5_K: eight scales and then eight minimums, one for each 32 values."""
    head = block.load(I8, 16)
    low = head[[4, 5, 6, 7, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15]].view(I32)
    top = head.view(I32)[[1, 1, 2, 2]] >> 2 & [0, 0x30303030] * 2
    codes = low >> [0, 0, 0, 4] & [0x3F3F3F3F, 0x0F0F0F0F] * 2 | top
    return codes.view(I8).to(F32) * head.view(I16)[[0] * 8 + [1] * 8].from_half()


def _twice(address: Value) -> Value:
    return address.load(I8, 32)[[*range(32)] * 2]


def _with_minimums(block: Value, codes: list[Value], largest_code: int) -> Superblock:
    both, lanes = six_bit_scales(block), [lane // 2 for lane in range(16)]
    return Superblock(codes, largest_code, both[lanes], 0, both[[8 + lane for lane in lanes]])


def _nibbles(address: Value) -> list[Value]:
    return [_twice(address + 32 * i).field([0, 4], 4) for i in range(4)]


def _two_bits(address: Value) -> list[Value]:
    halves = [_twice(address + start) for start in (0, 32)]
    return [each.field(shifts, 2) for each in halves for shifts in ([0, 2], [4, 6])]


def _with_top_bit(codes: list[Value], address: Value, bit: int) -> list[Value]:
    bits = _twice(address)
    return [low | bits.field([2 * i, 2 * i + 1], 1, to=bit) for i, low in enumerate(codes)]


def _q2_k(block: Value) -> Superblock:
    both = block.load(I8, 16).to(I32)
    scales = (both & 15).to(F32) * _half(block + 80)
    minimums = (both >> 4).to(F32) * _half(block + 82)
    return Superblock(_two_bits(block + 16), 3, scales, 0, minimums)


def _q3_k(block: Value) -> Superblock:
    low = (block + 96).load(I8, 8)[[*range(8)] * 2].field([0, 4], 4)
    top = (block + 104).load(I8, 4)[[*range(4)] * 4].field([0, 2, 4, 6], 2, to=4)
    scales = ((low | top) - 32).to(F32, signed=True) * _half(block + 108)
    return Superblock(_with_top_bit(_two_bits(block + 32), block, 2), 7, scales, 4)


def _q4_k(block: Value) -> Superblock:
    return _with_minimums(block, _nibbles(block + 16), 15)


def _q5_k(block: Value) -> Superblock:
    return _with_minimums(block, _with_top_bit(_nibbles(block + 48), block + 16, 4), 31)


def _q6_k(block: Value) -> Superblock:
    codes = []
    for i in range(2):
        low, top = (block + 64 * i).load(I8, 64), _twice(block + (128 + 32 * i))
        codes += [low.field(at, 4) | top.field([at, at + 2], 2, to=4) for at in (0, 4)]
    scales = (block + 192).load(I8, 16).to(F32, signed=True) * _half(block + 208)
    return Superblock(codes, 63, scales, 32)


def _iq4_xs(block: Value) -> Superblock:
    runs = [(block + (8 + 16 * i)).load(I8, 16) for i in range(8)]
    pairs = [joined([a, a, b, b]) for a, b in zip(runs[::2], runs[1::2], strict=True)]
    table = [value + 128 for value in IQ4]
    codes = [look_up_bytes(table, pair.field([0, 4, 0, 4], 4)) for pair in pairs]
    low = (block + 4).load(I32).repeated(16) >> [lane // 2 * 4 for lane in range(16)] & 15
    top = (block + 2).load(I16).to(I32).repeated(16) >> [lane // 2 * 2 for lane in range(16)] & 3
    return Superblock(codes, 255, ((low | top << 4) - 32).to(F32) * _half(block), 128)


SUPERBLOCKS: dict[str, Callable[[Value], Superblock]] = {
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_xs": _iq4_xs,
}
