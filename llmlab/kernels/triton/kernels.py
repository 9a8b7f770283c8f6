"""The device code. Importing this module imports Triton."""

from typing import Any, TypeAlias

import triton
import triton.language as tl

# Used in quotes, which Triton leaves alone. It would take `int` to mean 32 bits, and never None.
Pointer: TypeAlias = Any
Strides: TypeAlias = tuple[int, ...]
Count: TypeAlias = int
Real: TypeAlias = float

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _shift(top: tl.tensor) -> tl.tensor:
    """What to subtract before `exp`. While a row has only -inf, that must not be -inf too."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def softmax(
    out: "Pointer",
    x: "Pointer",
    n_rows: "Count",
    width: "Count",
    row_stride: "Count",
    column_stride: "Count",
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ONE_TILE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :].to(tl.int64)
    x += rows * row_stride + columns * column_stride
    out += rows * width + columns
    if ONE_TILE:
        inside = (rows < n_rows) & (columns < width)
        values = tl.load(x, inside, float("-inf")).to(tl.float32)
        weights = tl.exp(values - tl.max(values, 1)[:, None])
        tl.store(out, weights / tl.sum(weights, 1)[:, None], inside)
    else:
        top = tl.full((ROWS, 1), float("-inf"), tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, width, COLUMNS):
            inside = (rows < n_rows) & (start + columns < width)
            step = tl.cast(start, tl.int64) * column_stride
            values = tl.load(x + step, inside, float("-inf")).to(tl.float32)
            new_top = tl.maximum(top, tl.max(values, 1)[:, None])
            total *= tl.exp(top - _shift(new_top))
            total += tl.sum(tl.exp(values - _shift(new_top)), 1)[:, None]
            top = new_top
        for start in range(0, width, COLUMNS):
            inside = (rows < n_rows) & (start + columns < width)
            step = tl.cast(start, tl.int64) * column_stride
            values = tl.load(x + step, inside, float("-inf")).to(tl.float32)
            tl.store(out + start, tl.exp(values - top) / total, inside)


@triton.jit
def attention(
    out: "Pointer",
    q: "Pointer",
    k: "Pointer",
    v: "Pointer",
    padding: "Pointer",  # [batch, keys] of bytes, dense, or None
    slopes: "Pointer",  # [heads], dense, or None
    out_strides: "Strides",
    q_strides: "Strides",
    k_strides: "Strides",
    v_strides: "Strides",
    n_heads: "Count",
    group: "Count",  # query heads to a KV head
    n_queries: "Count",
    n_keys: "Count",
    scale: "Real",
    window: "Count",  # or None
    softcap: "Real",  # or None
    DIM: tl.constexpr,
    DIMS: tl.constexpr,  # DIM, rounded up to what `dot` takes
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one head's tile of queries through the keys, with an online softmax."""
    n_tiles = tl.cdiv(n_queries, QUERIES)
    first = (n_tiles - 1 - tl.program_id(0) % n_tiles) * QUERIES  # the longest tiles start first
    head = (tl.program_id(0) // n_tiles % n_heads).to(tl.int64)
    row = (tl.program_id(0) // n_tiles // n_heads).to(tl.int64)
    queries, keys = first + tl.arange(0, QUERIES), tl.arange(0, KEYS)
    dims = tl.arange(0, DIMS).to(tl.int64)
    past = n_keys - n_queries

    inside = (queries[:, None] < n_queries) & (dims[None, :] < DIM)
    q += row * q_strides[0] + head * q_strides[1] + dims[None, :] * q_strides[3]
    q_tile = tl.load(q + queries[:, None].to(tl.int64) * q_strides[2], inside, 0.0)
    k += row * k_strides[0] + head // group * k_strides[1] + dims[:, None] * k_strides[3]
    v += row * v_strides[0] + head // group * v_strides[1] + dims[None, :] * v_strides[3]

    top = tl.full((QUERIES,), float("-inf"), tl.float32)  # scores are in powers of two
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, DIMS), tl.float32)

    # The keys before `edge` are seen by every query of the tile, and need no mask.
    begin, edge = 0, 0
    if window is not None:
        begin = tl.maximum(past + first + 1 - window, 0) // KEYS * KEYS
        edge = begin
    elif padding is None:
        edge = (past + first + 1) // KEYS * KEYS
    end = tl.minimum(past + first + QUERIES, n_keys)
    for masked in tl.static_range(2):
        for start in range(edge if masked else begin, end if masked else edge, KEYS):
            at = start + keys
            k_inside, v_inside = dims[:, None] < DIM, dims[None, :] < DIM
            if masked:
                k_inside &= at[None, :] < n_keys
                v_inside &= at[:, None] < n_keys
            k_tile = tl.load(k + at[None, :].to(tl.int64) * k_strides[2], k_inside, 0.0)
            scores = tl.dot(q_tile, k_tile, input_precision="ieee")
            distance = past + queries[:, None] - at[None, :]
            if softcap is None:
                scores *= scale * LOG2_E
            else:  # tanh, which the interpreter lacks
                capped = 1.0 - 2.0 / (tl.exp(scores * (2.0 * scale / softcap)) + 1.0)
                scores = capped * (softcap * LOG2_E)
            if slopes is not None:
                scores -= tl.load(slopes + head) * LOG2_E * distance.to(tl.float32)
            if masked:
                seen = distance >= 0
                if window is not None:
                    seen &= distance < window
                if padding is not None:
                    is_pad = tl.load(padding + row * n_keys + at, at < n_keys, 1)
                    seen &= (is_pad[None, :] == 0) | (distance == 0)
                scores = tl.where(seen, scores, float("-inf"))

            new_top = tl.maximum(top, tl.max(scores, 1))
            weights = tl.exp2(scores - _shift(new_top)[:, None])
            decay = tl.exp2(top - _shift(new_top))
            total, top = total * decay + tl.sum(weights, 1), new_top
            v_tile = tl.load(v + at[:, None].to(tl.int64) * v_strides[2], v_inside, 0.0)
            mixed *= decay[:, None]
            mixed = tl.dot(weights.to(v_tile.dtype), v_tile, mixed, input_precision="ieee")

    out += row * out_strides[0] + head * out_strides[1] + dims[None, :] * out_strides[3]
    tl.store(out + queries[:, None].to(tl.int64) * out_strides[2], mixed / total[:, None], inside)
