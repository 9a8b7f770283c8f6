"""Attention for one new token, with the keys split among the GPU's multiprocessors.

One program for each head would leave most of a large GPU idle.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from llmlab.kernels.triton import runtime

_HEADS = 16  # the fewest rows that `dot` takes
_MOST_SPLITS = 32
_FEWEST_KEYS = 32  # that are worth a program of their own

_idle_counters: dict[tuple[torch.device, int, int], Tensor] = {}  # by device, stream and size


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
    with runtime.launching_on(q.device), _counters(q.device) as arrivals:
        kernels.decode[(*grid, splits)](
            *(out, parts, arrivals, q, k, v, padding, slopes),
            *((q.stride(0), q.stride(1), q.stride(3)), k.stride(), v.stride()),
            *(kv_heads, group, k.shape[2], scale, window, softcap),
            DIM=dim,
            DIMS=dims,
            HEADS=_HEADS,
            SPLITS=_MOST_SPLITS,
            **tiles,
        )
    return out


@contextmanager
def _counters(device: torch.device) -> Iterator[Tensor]:
    """Zeros for a launch to count in. It leaves them zero, so the next needs no op to clear them.

    Launches on two streams may overlap, so each stream has its own. An interrupted launch does not
    give them back, because the interpreter may have stopped halfway.
    """
    size = runtime.multiprocessors(device)  # a grid that is any wider has only one split
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    counters = _idle_counters.pop((device, stream, size), None)
    if counters is None:
        counters = torch.zeros(size, dtype=torch.int32, device=device)
    yield counters
    _idle_counters[device, stream, size] = counters


def _tiles(row_bytes: int, itemsize: int, capability: int) -> dict[str, int]:
    if itemsize == 4 or capability < 80:  # no tensor cores, or only 64 KiB of shared memory
        return {"KEYS": 32 if row_bytes <= 512 else 16, "num_stages": 1}
    return {"KEYS": 64 if row_bytes <= 256 else 32, "num_stages": 3}
