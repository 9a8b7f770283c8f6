"""A routed weight of which only the chosen experts have been fetched.

It has its full shape, so kernels index it by the experts' own numbers wherever it rests. The other
experts are zeros, which take no RAM.
"""

import math
import mmap
import sys
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from llmlab.kernels.contract.op import Shape
from llmlab.placement.memory import HOST, Memory

_SMALL = 2**18  # bytes; quicker to clear than to map
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13 on


def numbers_in(chosen: Tensor) -> list[int]:
    """The experts that any token chose, in order."""
    return [int(number) for number in chosen.cpu().unique().tolist()]


def gathered(
    source: Callable[[int], Tensor],
    numbers: Iterable[int],
    shape: Shape,
    memory: Memory,
    dtype: torch.dtype,
    *,
    pinned: bool = False,
) -> Tensor:
    """`source` gives one expert's values on the CPU, in order. They may be `pinned`."""
    whole = _unwritten(shape, dtype) if memory == HOST else memory.empty(shape, dtype).zero_()
    for number in numbers:
        values = source(number)
        whole[number].view(values.shape).copy_(values, non_blocking=pinned)
    if pinned:  # the next change of settings may free the source
        memory.synchronize()
    return whole


def _unwritten(shape: Shape, dtype: torch.dtype) -> Tensor:
    """Zeros on the CPU. The system gives a page of them memory only when it is written to."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if n_bytes < _SMALL:
        return HOST.empty(shape, dtype).zero_()
    try:
        if sys.platform == "linux":
            pages = mmap.mmap(-1, n_bytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        else:
            pages = mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"Cannot map {n_bytes:,} bytes for experts: {error}") from None
    return torch.frombuffer(pages, dtype=dtype).view(shape)
