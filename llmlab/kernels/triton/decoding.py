"""Attention for one new token, with the keys split among the GPU's multiprocessors.

One program for each head would leave most of a large GPU idle.
"""

import torch
from torch import Tensor

from llmlab.kernels.triton import runtime

_HEADS = 16  # the fewest rows that `dot` takes
_MOST_SPLITS = 32
_FEWEST_KEYS = 32  # that are worth a program of their own


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    padding: Tensor | None,
    window: int | None,
    slopes: Tensor | None,
    softcap: float | None,
) -> Tensor:
    from llmlab.kernels.triton import kernels

    (batch, heads, _, dim), kv_heads = q.shape, k.shape[1]
    group, dims = heads // kv_heads, max(16, runtime.power_of_two(dim))
    grid = batch * kv_heads, -(-group // _HEADS)
    wanted = 2 * runtime.multiprocessors(q.device) // (grid[0] * grid[1])
    splits = max(1, min(wanted, _MOST_SPLITS, k.shape[2] // _FEWEST_KEYS))
    parts = q.new_empty((batch, heads, splits, dim + 2), dtype=torch.float32)
    out = q.new_empty(q.shape)
    tiles = _tiles(dims * q.itemsize, q.itemsize, runtime.capability(q.device))
    if runtime.needs_huge_tiles(k.shape[2]):
        tiles["KEYS"] = runtime.HUGE_TILE
    with runtime.launching_on(q.device):
        kernels.decode[(*grid, splits)](
            *(parts, q, k, v, padding, slopes),
            *((q.stride(0), q.stride(1), q.stride(3)), k.stride(), v.stride()),
            *(kv_heads, group, k.shape[2], scale, window, softcap),
            DIM=dim,
            DIMS=dims,
            HEADS=_HEADS,
            **tiles,
        )
        kernels.join_splits[(batch * heads,)](
            out, parts, splits, DIM=dim, DIMS=dims, SPLITS=_MOST_SPLITS
        )
    return out


def _tiles(row_bytes: int, itemsize: int, capability: int) -> dict[str, int]:
    if itemsize == 4 or capability < 80:  # no tensor cores, or only 64 KiB of shared memory
        return {"KEYS": 32 if row_bytes <= 512 else 16, "num_stages": 1}
    return {"KEYS": 64 if row_bytes <= 256 else 32, "num_stages": 3}
