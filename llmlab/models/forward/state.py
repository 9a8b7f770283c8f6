"""What a block remembers between the passes of one run: a KV cache, or recurrent states."""

import math
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from llmlab.kernels.contract.op import WIDE, Shape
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
    """One buffer, `[planes, batch, kv_heads, slots, d_head]`, that doubles when it is full.

    With a window it stops growing there, and drops the tokens that no later query can see. Free
    slots are never read. The first plane holds the keys, and the last the values.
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
        for index, x in enumerate((k, v)[: len(buffer)]):
            cache_write(x[:, :, -count:], buffer[index, :, :, end - count : end])
        if not past:  # so that a prompt's bits do not depend on how many tokens will follow
            return k, v
        return buffer[0, :, :, start:end], buffer[-1, :, :, start:end]

    def reserve(
        self, rows: int, count: int, dtype: torch.dtype, memory: Memory, past: int
    ) -> tuple[Tensor, int, int]:
        """Make room for `count` tokens. Gives the buffer, and the range of slots in use.

        A pass with no `past` starts the cache afresh.
        """
        assert past in (0, self.length)
        self.move(memory, dtype)
        kv_heads, d_head, window, planes = self._shape
        buffer, self._end = self.tensors.get("kv"), past + count
        # A prompt attends to its own tensors, so only what its last token sees need be stored.
        oldest = max(0, (past + 1 if past else count) - window) if window else 0
        if buffer is None or self._end - self._first > buffer.shape[3]:
            slots = min(self._most_slots, max(_FIRST_CAPACITY, 2 * self._end))
            slots = max(slots, self._end - oldest)  # a check may take many tokens in one pass
            old, buffer = buffer, memory.empty((planes, rows, kv_heads, slots, d_head), dtype)
            if old is not None and past > oldest:
                kept = old[:, :, :, oldest - self._first : past - self._first]
                buffer[:, :, :, : past - oldest] = kept
            self.tensors, self._first = {"kv": buffer}, oldest
        return buffer, oldest - self._first, self._end - self._first


class RecurrentState(State):
    """The states of a block's recurrent ops, by site. They are float32 in any unit.

    Each has two tensors. A pass reads one and fills the other, and `commit` swaps them.
    """

    def __init__(self) -> None:
        self.tensors, self.memory = {}, HOST
        self._filled: set[str] = set()  # by the latest pass

    def commit(self) -> None:
        for name in self._filled:
            old, new = self.tensors[name], self.tensors[f"{name}.next"]
            self.tensors |= {name: new, f"{name}.next": old}
        self._filled = set()

    def pair(self, name: str, shape: Shape, memory: Memory, past: int) -> tuple[Tensor, Tensor]:
        """The state to read and the one to fill. A pass with no `past` starts from zeros."""
        self.move(memory)
        if not past:
            for each in (name, f"{name}.next"):
                self.tensors.pop(each, None)
                self.tensors[each] = memory.empty(shape, torch.float32).zero_()
        self._filled.add(name)
        return self.tensors[name], self.tensors[f"{name}.next"]

    def nbytes_as(self, dtype: torch.dtype) -> int:
        return self.nbytes

    def is_at(self, memory: Memory, dtype: torch.dtype | None = None) -> bool:
        return super().is_at(memory)

    def move(self, memory: Memory, dtype: torch.dtype | None = None) -> None:
        super().move(memory)


def most_slots(shape: CacheShape, limit: int) -> int:
    """The tokens that a cache has room for, in a run of at most `limit`."""
    return min(limit, shape.window + shape.window // _SPARE_SHARE) if shape.window else limit


def state_bytes(spec: Spec, unit: Unit, rows: int, limit: int, dtype: torch.dtype) -> int:
    """Of a unit's state when it is at its largest."""
    outline = outline_of(spec, unit)
    if shape := outline.cache:
        per_token = shape.planes * shape.kv_heads * shape.d_head * dtype.itemsize
        return rows * most_slots(shape, limit) * per_token
    return 2 * rows * WIDE * sum(map(math.prod, outline.carried.values()))


def new_states(spec: Spec, limit: int, units: Iterable[Unit] | None = None) -> dict[Unit, State]:
    """For a run of at most `limit` tokens. With 0, the run is a single pass and needs none."""
    units = range(spec.n_blocks) if units is None else units
    outlines = {unit: outline_of(spec, unit) for unit in units if limit}
    return {
        unit: KVCache(outline.cache, limit) if outline.cache else RecurrentState()
        for unit, outline in outlines.items()
        if outline.cache or outline.carried
    }
