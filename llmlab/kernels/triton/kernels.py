"""The ops' device code. Importing this module imports Triton."""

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
def _tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has none. Near zero the usual formula cancels, so a series takes over."""
    s = x * x
    series = 62.0 / 2835.0 + s * (-1382.0 / 155925.0 + s * (21844.0 / 6081075.0))
    series = x + x * s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * series)))
    return tl.where(s < 0.16, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def _scores(q_tile: tl.tensor, k_tile: tl.tensor, scale: "Real", softcap: "Real") -> tl.tensor:
    """Scaled and capped, in powers of two."""
    scores = tl.dot(q_tile, k_tile, input_precision="ieee")
    if softcap is None:
        scores *= scale * LOG2_E
    else:
        scores = _tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
    return scores


@triton.jit
def _absorb(
    scores: tl.tensor, v_tile: tl.tensor, top: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One tile of an online softmax: the largest score, sum of weights and weighted sum so far."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - _shift(new_top)[:, None])
    decay = tl.exp2(top - _shift(new_top))
    mixed = tl.dot(weights.to(v_tile.dtype), v_tile, mixed * decay[:, None], input_precision="ieee")
    return new_top, total * decay + tl.sum(weights, 1), mixed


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


@triton.jit(do_not_specialize=["n_heads", "group", "n_queries", "n_keys", "window"])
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
            scores = _scores(q_tile, k_tile, scale, softcap)
            distance = past + queries[:, None] - at[None, :]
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

            v_tile = tl.load(v + at[:, None].to(tl.int64) * v_strides[2], v_inside, 0.0)
            top, total, mixed = _absorb(scores, v_tile, top, total, mixed)

    out += row * out_strides[0] + head * out_strides[1] + dims[None, :] * out_strides[3]
    tl.store(out + queries[:, None].to(tl.int64) * out_strides[2], mixed / total[:, None], inside)


@triton.jit(do_not_specialize=["n_kv_heads", "group", "n_keys", "window"])
def decode(
    out: "Pointer",  # [batch, heads, DIM], dense
    parts: "Pointer",  # [batch, heads, splits, DIM + 2]: the weighted sum, top score and total
    arrivals: "Pointer",  # a zero for each set of programs that split their keys
    q: "Pointer",
    k: "Pointer",
    v: "Pointer",
    padding: "Pointer",
    slopes: "Pointer",
    q_strides: "Strides",  # each by row, head and dimension
    k_strides: "Strides",  # by row, head, token and dimension
    v_strides: "Strides",
    n_kv_heads: "Count",
    group: "Count",
    n_keys: "Count",
    scale: "Real",
    window: "Count",
    softcap: "Real",
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,  # at least the grid's last size
) -> None:
    """For one query. A program takes the heads of one KV head through some of the keys.

    Of the programs that share those heads, the last to finish joins their results.
    """
    row = (tl.program_id(0) // n_kv_heads).to(tl.int64)
    kv_head = (tl.program_id(0) % n_kv_heads).to(tl.int64)
    members = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    heads, split, n_splits = kv_head * group + members, tl.program_id(2), tl.num_programs(2)
    dims = tl.arange(0, DIMS).to(tl.int64)

    first = 0
    if window is not None:
        first = tl.maximum(n_keys - window, 0)
    share = tl.cdiv(tl.cdiv(n_keys - first, KEYS), n_splits) * KEYS
    begin = first + split * share
    end = tl.minimum(begin + share, n_keys)

    keys = k + row * k_strides[0] + kv_head * k_strides[1] + dims * k_strides[3]
    values = v + row * v_strides[0] + kv_head * v_strides[1] + dims * v_strides[3]
    inside = (members[:, None] < group) & (dims[None, :] < DIM)
    q += row * q_strides[0] + heads[:, None] * q_strides[1] + dims[None, :] * q_strides[2]
    q_tile = tl.load(q, inside, 0.0)
    top = tl.full((HEADS,), float("-inf"), tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    mixed = tl.zeros((HEADS, DIMS), tl.float32)
    for start in range(begin, end, KEYS):
        at = (start + tl.arange(0, KEYS)).to(tl.int64)
        seen = at < end
        k_inside = (dims[:, None] < DIM) & seen[None, :]
        v_inside = (dims[None, :] < DIM) & seen[:, None]
        k_tile = tl.load(keys[:, None] + at[None, :] * k_strides[2], k_inside, 0.0)
        v_tile = tl.load(values[None, :] + at[:, None] * v_strides[2], v_inside, 0.0)
        scores = _scores(q_tile, k_tile, scale, softcap)
        if slopes is not None:
            slope = tl.load(slopes + heads, members < group, 0.0) * LOG2_E
            scores -= slope[:, None] * (n_keys - 1 - at).to(tl.float32)[None, :]
        if padding is not None:
            seen &= (tl.load(padding + row * n_keys + at, seen, 1) == 0) | (at == n_keys - 1)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        top, total, mixed = _absorb(scores, v_tile, top, total, mixed)

    first_head = (row * n_kv_heads + kv_head) * group + tl.program_id(1) * HEADS
    places = first_head + tl.arange(0, HEADS)
    if n_splits == 1:
        tl.store(out + places[:, None] * DIM + dims[None, :], mixed / total[:, None], inside)
    else:
        own = parts + (places * n_splits + split) * (DIM + 2)
        tl.store(own[:, None] + dims[None, :], mixed, inside)
        tl.store(own + DIM, top, members < group)
        tl.store(own + DIM + 1, total, members < group)
        counter = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if _is_last(counter, n_splits):
            for member in range(tl.minimum(group - tl.program_id(1) * HEADS, HEADS)):
                _join(out, parts, first_head + member, n_splits, DIM, DIMS, SPLITS)


@triton.jit
def _is_last(counter: "Pointer", n_programs: "Count") -> tl.tensor:
    """Counts this program in. The last one sees what all have stored, and zeroes the counter.

    One thread does the atomic, so a barrier on each side extends its ordering to the other threads.
    No program waits for another.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == n_programs - 1
    tl.debug_barrier()
    tl.store(counter, 0, last)
    return last


@triton.jit
def _join(
    out: "Pointer",
    parts: "Pointer",
    head: tl.tensor,
    n_splits: "Count",
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Sums one head's splits in a fixed order, so the bits do not depend on which came last.

    The loads skip the L1 cache, which does not follow other multiprocessors' stores.
    """
    splits, dims = tl.arange(0, SPLITS), tl.arange(0, DIMS)
    parts += (head * n_splits + splits) * (DIM + 2)
    inside = (splits[:, None] < n_splits) & (dims[None, :] < DIM)
    tops = tl.load(parts + DIM, splits < n_splits, float("-inf"), cache_modifier=".cg")
    totals = tl.load(parts + DIM + 1, splits < n_splits, 0.0, cache_modifier=".cg")
    mixed = tl.load(parts[:, None] + dims[None, :], inside, 0.0, cache_modifier=".cg")
    weights = tl.exp2(tops - _shift(tl.max(tops, 0)))
    joined = tl.sum(weights[:, None] * mixed, 0) / tl.sum(weights * totals, 0)
    tl.store(out + head * DIM + dims, joined, dims < DIM)
