"""The `triton` backend: picks tiles and grids."""

from functools import partial

import torch
from torch import Tensor

from llmlab.kernels.formats.packed import Packed, Weight
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import Upcast
from llmlab.kernels.registry import ANY_FORMAT, built_in
from llmlab.kernels.triton import decoding, packed, runtime

_WIDEST_TILE = 8192

kernel = partial(built_in, backend="triton", unavailable=runtime.unavailable)


@kernel("linear", formats=[ANY_FORMAT])
def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Any other weight is left to the op's definition, which never widens a matrix whole."""
    if isinstance(weight, Packed) and weight.format.name in packed.FORMATS:
        return packed.product(x, weight, bias)
    return OPS["linear"].definition(x, weight, bias)


@kernel("softmax")
def softmax(x: Tensor) -> Tensor:
    from llmlab.kernels.triton import kernels

    if x.dtype == torch.bfloat16 and runtime.lacks_bfloat16(x.device):
        return softmax(x.float()).to(x.dtype)
    rows, out = x.reshape(-1, x.shape[-1]), x.new_empty(x.shape)
    columns = min(runtime.power_of_two(rows.shape[1]), _WIDEST_TILE)
    per_program = max(1, min(2048 // columns, 64))
    with runtime.launching_on(x.device):
        kernels.softmax[(-(-len(rows) // per_program),)](
            out,
            rows,
            *rows.shape,
            *rows.stride(),
            ROWS=per_program,
            COLUMNS=columns,
            ONE_TILE=rows.shape[1] <= columns,
            num_warps=8 if columns >= 4096 else 4,
        )
    return out


@kernel("attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    padding: Tensor | None = None,
    window: int | None = None,
    slopes: Tensor | None = None,
    softcap: float | None = None,
    upcast: Upcast = False,  # always met: scores stay in float32
) -> Tensor:
    from llmlab.kernels.triton import kernels

    dtype = q.dtype
    if dtype == torch.bfloat16 and runtime.lacks_bfloat16(q.device):
        q, k, v = q.float(), k.float(), v.float()
    batch, heads, n_queries, dim = q.shape
    padding = None if padding is None else padding.contiguous().view(torch.uint8)
    slopes = None if slopes is None else slopes.float().contiguous()
    scale = float(dim**-0.5 if scale is None else scale)
    softcap = None if softcap is None else float(softcap)
    if n_queries == 1:
        return decoding.attend(q, k, v, scale, padding, window, slopes, softcap).to(dtype)

    out = q.new_empty((batch, n_queries, heads, dim)).transpose(1, 2)  # as `attn_out` reads it
    tiles = _tiles(n_queries, dim, q.itemsize, runtime.capability(q.device))
    if runtime.needs_huge_tiles(k.shape[2]):
        tiles["KEYS"] = runtime.HUGE_TILE
        tiles["QUERIES"] = 16 if n_queries <= 32 else 128
    with runtime.launching_on(q.device):
        kernels.attention[(batch * heads * -(-n_queries // tiles["QUERIES"]),)](
            *(out, q, k, v, padding, slopes),
            *(out.stride(), q.stride(), k.stride(), v.stride()),
            *(heads, heads // k.shape[1], n_queries, k.shape[2]),
            *(scale, window, softcap),
            DIM=dim,
            **tiles,
        )
    return out.to(dtype)


def _tiles(n_queries: int, dim: int, itemsize: int, capability: int) -> dict[str, int]:
    """The largest tiles that fit the GPU's shared memory. They have not been tuned on a GPU."""
    dims = max(16, runtime.power_of_two(dim))
    row_bytes = dims * itemsize
    if itemsize == 4 or capability < 80:  # no tensor cores, or only 64 KiB
        queries, keys, stages = (32, 32, 1) if row_bytes <= 512 else (16, 16, 1)
    elif row_bytes > 256:
        queries, keys, stages = 64, 32, 2
    else:  # A100 and H100 have 163 and 227 KiB; the others have 99
        queries, keys, stages = 128, 64, 3 if capability in (80, 90) else 2
    if n_queries <= 32:  # no size in between, because each takes seconds to compile
        queries = 16
    warps = 8 if queries == 128 and dims >= 128 else 4
    return {
        "DIMS": dims,
        "QUERIES": queries,
        "KEYS": keys,
        "num_warps": warps,
        "num_stages": stages,
    }
