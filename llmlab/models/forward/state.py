"""What a block remembers between the passes of one run. Today that is always a KV cache."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from llmlab.kernels.ops.cache_write import cache_write
from llmlab.models.architecture.outline import CacheShape, outline_of
from llmlab.models.architecture.spec import Spec
from llmlab.placement.memory import HOST, Memory
from llmlab.placement.units import Unit

_FIRST_CAPACITY = 256
_SPARE_SHARE = 16  # a window's cache has 1/16 more slots, so that it is not copied at every token


class State(Protocol):
    """The run owns it, and the engine moves it along with its block.

    A pass may write to it, but counts only once it is committed. So a pass that is interrupted, or
    is run again for a closer look, does not advance it twice.
    """

    tensors: dict[str, Tensor]  # by name; there are none before the first pass
    memory: Memory  # that holds them

    def commit(self) -> None:
        """The latest pass is final."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def nbytes_as(self, dtype: torch.dtype) -> int:
        return sum(tensor.numel() * dtype.itemsize for tensor in self.tensors.values())

    def is_at(self, memory: Memory, dtype: torch.dtype | None = None) -> bool:
        return all(
            memory == self.memory and dtype in (None, tensor.dtype)
            for tensor in self.tensors.values()
        )

    def move(self, memory: Memory, dtype: torch.dtype | None = None) -> None:
        """Follow the block to its device and dtype."""
        if not self.is_at(memory, dtype):
            self.tensors = {name: memory.take(x, dtype) for name, x in self.tensors.items()}
        self.memory = memory


class KVCache(State):
    """One buffer, `[2, batch, kv_heads, slots, d_head]`, that doubles when it is full.

    With a window it stops growing there, and drops the tokens that no later query can see. Free
    slots are never read.
    """

    def __init__(self, shape: CacheShape, limit: int) -> None:
        self.tensors, self.memory = {}, HOST
        self.length = 0  # the tokens of the committed passes, dropped ones included
        self._shape, self._most_slots = shape, most_slots(shape, limit)
        self._first = 0  # the token in slot 0
        self._end = 0  # `length`, once the latest pass is committed

    def commit(self) -> None:
        self.length = self._end

    def extend(self, k: Tensor, v: Tensor, memory: Memory, past: int) -> tuple[Tensor, Tensor]:
        """Add a pass's keys and values, and give all those that its queries can see."""
        buffer, start, end = self.reserve(len(k), k.shape[2], k.dtype, memory, past)
        count = min(k.shape[2], end - start)  # a prompt may be longer than the window
        for index, x in enumerate((k, v)):
            cache_write(x[:, :, -count:], buffer[index, :, :, end - count : end])
        if not past:  # so that a prompt's bits do not depend on how many tokens will follow
            return k, v
        return buffer[0, :, :, start:end], buffer[1, :, :, start:end]

    def reserve(
        self, rows: int, count: int, dtype: torch.dtype, memory: Memory, past: int
    ) -> tuple[Tensor, int, int]:
        """Make room for `count` tokens. Gives the buffer, and the range of slots in use.

        A pass with no `past` starts the cache afresh.
        """
        assert past in (0, self.length)
        self.move(memory, dtype)
        kv_heads, d_head, window = self._shape
        buffer, self._end = self.tensors.get("kv"), past + count
        # A prompt attends to its own tensors, so only what its last token sees need be stored.
        oldest = max(0, (past + 1 if past else count) - window) if window else 0
        if buffer is None or self._end - self._first > buffer.shape[3]:
            slots = min(self._most_slots, max(_FIRST_CAPACITY, 2 * self._end))
            slots = max(slots, self._end - oldest)  # a check may take many tokens in one pass
            old, buffer = buffer, memory.empty((2, rows, kv_heads, slots, d_head), dtype)
            if old is not None and past > oldest:
                kept = old[:, :, :, oldest - self._first : past - self._first]
                buffer[:, :, :, : past - oldest] = kept
            self.tensors, self._first = {"kv": buffer}, oldest
        return buffer, oldest - self._first, self._end - self._first


def most_slots(shape: CacheShape, limit: int) -> int:
    """The tokens that a cache has room for, in a run of at most `limit`."""
    return min(limit, shape.window + shape.window // _SPARE_SHARE) if shape.window else limit


def cache_values(spec: Spec, unit: Unit, rows: int, limit: int) -> int:
    """The numbers in a unit's state when it is at its largest."""
    shape = outline_of(spec, unit).cache
    return 2 * rows * shape.kv_heads * most_slots(shape, limit) * shape.d_head if shape else 0


def new_states(spec: Spec, limit: int, units: Iterable[Unit] | None = None) -> dict[Unit, State]:
    """For a run of at most `limit` tokens. With 0, the run is a single pass and needs none."""
    units = range(spec.n_blocks) if units is None else units
    shapes = {unit: outline_of(spec, unit).cache for unit in units if limit}
    return {unit: KVCache(shape, limit) for unit, shape in shapes.items() if shape}
