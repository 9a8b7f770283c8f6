"""The keys and values of one block in one run."""

import torch
from torch import Tensor

from llmlab.placement.memory import HOST, Memory
from llmlab.placement.units import Unit

_FIRST_CAPACITY = 256


class BlockCache:
    """Doubles its buffer when it is full, up to `limit` tokens. Free slots are never read."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.length = 0
        self.buffer: Tensor | None = None  # [2, batch, kv_heads, capacity, d_head]
        self.memory: Memory = HOST

    @property
    def nbytes(self) -> int:
        return 0 if self.buffer is None else self.buffer.nbytes

    def nbytes_as(self, dtype: torch.dtype) -> int:
        return 0 if self.buffer is None else self.buffer.numel() * dtype.itemsize

    def extend(self, k: Tensor, v: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Add this pass's keys and values, and return all so far."""
        start, end = self.length, self.length + k.shape[2]
        buffer = self.reserve(k.shape, k.dtype, memory)
        buffer[0, :, :, start:end] = k
        buffer[1, :, :, start:end] = v
        self.length = end
        if start == 0:  # so that a prompt's bits do not depend on how many tokens will follow
            return k, v
        return buffer[0, :, :, :end], buffer[1, :, :, :end]

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype, memory: Memory) -> Tensor:
        """The buffer, with room after `length` for keys of this shape."""
        start, end = self.length, self.length + shape[2]
        self.move(memory, dtype)
        if self.buffer is None or end > self.buffer.shape[3]:
            capacity = min(self.limit, max(_FIRST_CAPACITY, 2 * end))
            grown = memory.empty((2, *shape[:2], capacity, shape[3]), dtype)
            if self.buffer is not None:
                grown[:, :, :, :start] = self.buffer[:, :, :, :start]
            self.buffer = grown
        return self.buffer

    def move(self, memory: Memory, dtype: torch.dtype | None = None) -> None:
        """Follow the block to its device and dtype."""
        if self.buffer is not None and (
            memory != self.memory or dtype not in (None, self.buffer.dtype)
        ):
            self.buffer = memory.take(self.buffer, dtype)
        self.memory = memory


def new_caches(n_blocks: int, limit: int) -> dict[Unit, BlockCache]:
    """One for each block, or with a `limit` of 0 none."""
    return {block: BlockCache(limit) for block in range(n_blocks) if limit}
