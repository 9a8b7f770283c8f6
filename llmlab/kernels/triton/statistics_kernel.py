"""The device code that measures a trace's sites. Importing this module imports Triton."""

import triton
import triton.language as tl

from llmlab.kernels.triton.kernels import Count, Pointer


@triton.jit(do_not_specialize=["n_tokens"])
def measure(
    out: "Pointer",  # float32 [sites, 6, batch, tokens]
    table: "Pointer",  # the words of a `statistics.Entry` for each site
    n_tokens: "Count",
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program reads one token of one site: all its heads, a tile of cells at a time."""
    entry = table + tl.program_id(1) * WORDS
    address, dtype = tl.load(entry), tl.load(entry + 1)
    width = tl.load(entry + 3).to(tl.int32)
    n_cells = tl.load(entry + 2).to(tl.int32) * width
    row, token = tl.program_id(0) // n_tokens, tl.program_id(0) % n_tokens
    origin = row * tl.load(entry + 4) + token * tl.load(entry + 6)
    head_stride, column_stride = tl.load(entry + 5), tl.load(entry + 7)
    scores, window, padding = tl.load(entry + 8), tl.load(entry + 9), tl.load(entry + 10)
    own_key = width - n_tokens + token

    tops = tl.zeros((TILE,), tl.float32)
    squares = tl.zeros((TILE,), tl.float64)  # no square of a float32 leaves this range
    counted = tl.zeros((TILE,), tl.int32)
    bad = tl.zeros((TILE,), tl.int32)
    for start in range(0, n_cells, TILE):
        cells = start + tl.arange(0, TILE)
        inside, column = cells < n_cells, cells % width
        at = origin + cells // width * head_stride + column * column_stride
        if dtype == 0:
            x = tl.load(address.to(tl.pointer_type(tl.float32)) + at, inside, 0.0)
        elif dtype == 1:
            x = tl.load(address.to(tl.pointer_type(tl.float16)) + at, inside, 0.0).to(tl.float32)
        else:  # bfloat16 is the upper half of a float32, also where the hardware lacks it
            bits = tl.load(address.to(tl.pointer_type(tl.uint16)) + at, inside, 0)
            x = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        seen, finite = inside, tl.abs(x) < float("inf")
        if scores != 0:
            distance = own_key - column
            seen &= (distance >= 0) & (distance < window)
            if padding != 0:
                pads = padding.to(tl.pointer_type(tl.uint8)) + row.to(tl.int64) * width + column
                seen &= (tl.load(pads, inside, 0) == 0) | (distance == 0)
            if scores == 2:
                bad += (~seen & ~finite & (x != float("-inf"))).to(tl.int32)
        bad += (seen & ~finite).to(tl.int32)
        counted += (seen & finite).to(tl.int32)
        size = tl.where(seen & finite, tl.abs(x), 0.0)
        tops = tl.maximum(tops, size)
        squares += size.to(tl.float64) * size.to(tl.float64)

    n_finite, plane = tl.sum(counted, 0), tl.num_programs(0).to(tl.int64)
    rms = tl.sqrt(tl.sum(squares, 0) / tl.maximum(n_finite, 1).to(tl.float64))
    out += tl.program_id(1) * 6 * plane + tl.program_id(0)
    tl.store(out, tl.max(tops, 0))
    tl.store(out + plane, rms.to(tl.float32))
    tl.store(out + 2 * plane, n_finite.to(tl.float32))
    tl.store(out + 3 * plane, tl.sum(bad, 0).to(tl.float32))
    tl.store(out + 4 * plane, 0.0)
    tl.store(out + 5 * plane, 0.0)
