"""The device code of `linear` on packed weights. Importing this module imports Triton.

`formats/blocks.py` defines the values. Here `step` numbers a row's runs of 32, `part` those in one
block of 256, and `j` is the place in a run.
"""

import triton
import triton.language as tl

from llmlab.kernels.triton.kernels import Count, Pointer


@triton.jit
def _byte(at: "Pointer") -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed(at: "Pointer") -> tl.tensor:
    return ((_byte(at) ^ 128) - 128).to(tl.float32)


@triton.jit
def _from_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _half(at: "Pointer") -> tl.tensor:
    """A byte at a time, since a matrix may start anywhere in a file."""
    return _from_half(_byte(at) | (_byte(at + 1) << 8))


@triton.jit
def _nibbles(codes: "Pointer", j: tl.tensor) -> tl.tensor:
    """Of 16 bytes, the low halves and then the high ones."""
    return (_byte(codes + j % 16) >> (j // 16 * 4)) & 15


@triton.jit
def _q4_k(block: "Pointer", part: "Count", j: tl.tensor) -> tl.tensor:
    at = block + 4 + part % 4
    first, second, rest = _byte(at), _byte(at + 4), _byte(at + 8)
    scale = tl.where(part < 4, first & 63, (rest & 15) | ((first >> 6) << 4))
    minimum = tl.where(part < 4, second & 63, (rest >> 4) | ((second >> 6) << 4))
    codes = (_byte(block + 16 + part // 2 * 32 + j) >> (part % 2 * 4)) & 15
    scale, minimum = _half(block) * scale.to(tl.float32), _half(block + 2) * minimum.to(tl.float32)
    return scale * codes.to(tl.float32) - minimum


@triton.jit
def _q6_k(block: "Pointer", part: "Count", j: tl.tensor) -> tl.tensor:
    low = (_byte(block + part // 4 * 64 + part % 2 * 32 + j) >> (part % 4 // 2 * 4)) & 15
    high = (_byte(block + 128 + part // 4 * 32 + j) >> (part % 4 * 2)) & 3
    scale = _half(block + 208) * _signed(block + 192 + 2 * part + j // 16)
    return scale * ((low | (high << 4)) - 32).to(tl.float32)


@triton.jit
def _blocks(row: "Pointer", step: "Count", j: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "q8_0":
        block = row + 34 * step
        values = _half(block) * _signed(block + 2 + j)
    elif FORMAT == "q5_0":
        block = row + 22 * step
        fifth = (_byte(block + 2 + j // 8) >> (j % 8)) & 1
        values = _half(block) * ((_nibbles(block + 6, j) | (fifth << 4)) - 16).to(tl.float32)
    elif FORMAT == "q4_0":
        block = row + 18 * step
        values = _half(block) * (_nibbles(block + 2, j) - 8).to(tl.float32)
    elif FORMAT == "q4_k":
        values = _q4_k(row + 144 * (step // 8), step % 8, j)
    else:
        values = _q6_k(row + 210 * (step // 8), step % 8, j)
    return values


@triton.jit
def _e4m3(code: tl.tensor) -> tl.tensor:
    """By way of float16's bits, since GPUs before sm_89 have no such type."""
    size = code & 127
    return 256.0 * _from_half(tl.where(size == 127, 0x7E00, ((code & 128) << 8) | (size << 7)))


@triton.jit
def _as_bfloat16(x: tl.tensor) -> tl.tensor:
    """Rounded to the nearest even, and still float32."""
    bits = x.to(tl.int32, bitcast=True)
    bits = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) << 16
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def linear(
    out: "Pointer",
    x: "Pointer",
    data: "Pointer",
    scales: "Pointer",  # fp8's, one for each tile
    bias: "Pointer",
    n_tokens: "Count",
    n_features: "Count",
    width: "Count",
    token_stride: "Count",
    column_stride: "Count",
    row_bytes: "Count",
    tile_rows: "Count",
    tile_columns: "Count",
    tiles_across: "Count",
    FORMAT: tl.constexpr,
    AS_BFLOAT16: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(n_tokens, TOKENS)
    tokens = program % down * TOKENS + tl.arange(0, TOKENS)[:, None]
    features = program // down * FEATURES + tl.arange(0, FEATURES)[None, :]
    rows = tl.minimum(features, n_features - 1)  # past the end, the last is read again
    total = tl.zeros((TOKENS, FEATURES), tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside, row = tl.minimum(columns, width - 1)[:, None], data + rows * row_bytes
        if FORMAT == "fp8":
            scale = tl.load(scales + rows // tile_rows * tiles_across + inside // tile_columns)
            weights = _e4m3(_byte(row + inside)) * scale
        elif COLUMNS == 32:  # one scale serves them all, and is loaded once
            weights = _blocks(row, start // 32, tl.arange(0, 32)[:, None], FORMAT)
        else:
            weights = _blocks(row, inside // 32, inside % 32, FORMAT)
        weights = tl.where(columns[:, None] < width, weights, 0.0)
        if AS_BFLOAT16:
            weights = _as_bfloat16(weights)
        at = x + tokens * token_stride + columns[None, :].to(tl.int64) * column_stride
        inputs = tl.load(at, (tokens < n_tokens) & (columns[None, :] < width), 0.0)
        total = tl.dot(inputs, weights.to(inputs.dtype), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    stored = (tokens < n_tokens) & (features < n_features)
    tl.store(out + tokens * n_features + features, total.to(out.dtype.element_ty), stored)
