"""What a block remembers between the passes of one run: a KV cache, or recurrent states."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.kernels.contract.op import WIDE, Shape
from llmlab.kernels.ops.cache_write import cache_write
from llmlab.models.architecture.outline import CacheShape, outline_of
from llmlab.models.architecture.spec import Spec
from llmlab.models.forward.cache_formats import (
    CacheFormat,
    cache_format,
    decoded,
    encoded,
    head_bytes,
)
from llmlab.nodes.travel import Roaming
from llmlab.placement.memory import HOST, Memory
from llmlab.placement.units import Unit

_FIRST_CAPACITY = 256
_CONVERTED_SLOTS = 256  # at a time, so that a packed cache is never held whole in float32
_SPARE_SHARE = 16  # a window's cache has 1/16 more slots, so that it is not copied at every token


class State(Roaming):
    """The run owns it, and the engine moves it along with its block.

    A pass may write to it, but counts only once it is committed. So a pass that is interrupted, or
    is run again for a closer look, does not advance it twice.
    """

    tensors: dict[str, Tensor]  # by name; there are none before the first pass
    memory: Memory  # that holds them
    bytes_away = 0  # while a Ray node has the tensors, and this has none

    def commit(self) -> None:
        """The latest pass is final."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values()) or self.bytes_away

    def pack_up(self) -> None:
        self.move(HOST)
        self.bytes_away = 0

    def vacate(self) -> None:
        self.bytes_away, self.tensors = self.nbytes, {}

    # Only a KV cache has a format. `None` leaves it as it is.

    def nbytes_as(self, format: CacheFormat) -> int:
        return self.nbytes

    def is_at(self, memory: Memory, format: CacheFormat | None = None) -> bool:
        return not self.tensors or memory == self.memory

    def move(self, memory: Memory, format: CacheFormat | None = None) -> None:
        """Follow the block to its device and format."""
        if self.tensors and memory != self.memory:
            self.tensors = {name: memory.take(x) for name, x in self.tensors.items()}
        self.memory = memory


class _Room(NamedTuple):
    """Where a pass's tokens go."""

    buffer: Tensor
    first: int  # the token in slot 0
    start: int  # of the slots in use
    end: int
    kept: Tensor | None = None  # if the buffer is new: the tokens to copy to its first slots


class KVCache(State):
    """One buffer, `[planes, batch, kv_heads, slots, d_head]`, that doubles when it is full.

    With a window it stops growing there, and drops the tokens that no later query can see. Free
    slots are never read. The first plane holds the keys, and the last the values.

    The buffer is named "kv". In a packed format it has that format's name, so that the two can only
    change together, and its last axis is a head's bytes.

    On CUDA the slots' axis is outermost in memory. One launch can then store a token's keys and
    values, together with the tokens that move to a new buffer.
    """

    def __init__(self, shape: CacheShape, limit: int) -> None:
        self.tensors, self.memory = {}, HOST
        self.length = 0  # the tokens of the committed passes, dropped ones included
        self._shape, self._most_slots = shape, most_slots(shape, limit)
        self._first = 0  # the token in slot 0
        self._end = 0  # `length`, once the latest pass is committed

    def commit(self) -> None:
        self.length = self._end

    def extend(
        self, k: Tensor, v: Tensor, memory: Memory, past: int, setting: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """Add a pass's keys and values, and give all those that its queries can see.

        They come back in their own dtype, rounded as `setting` (that of `cast_cache`) has it.
        """
        format, d_head = cache_format(setting, k.dtype), k.shape[3]
        room = self._room(len(k), k.shape[2], format, memory, past)
        buffer, start, end = room.buffer, room.start, room.end
        planes = [k, v][: len(buffer)]
        if format != k.dtype:
            planes = [encoded(x, format) for x in planes]
        _store(room, [x[:, :, start - end :] for x in planes])  # a prompt may outrun the window
        self.tensors, self._first = {_name(format): buffer}, room.first
        del room  # it may hold the old buffer
        # A prompt gets its own tensors, so that its bits do not depend on how many tokens follow.
        if past:
            planes = [buffer[index, :, :, start:end] for index in range(len(buffer))]
        if format != k.dtype:
            planes = [memory.claim(decoded(x, format, d_head).to(k.dtype)) for x in planes]
        elif not past:
            return k, v
        return planes[0], planes[-1]

    def reserve(
        self, rows: int, count: int, format: CacheFormat, memory: Memory, past: int
    ) -> tuple[Tensor, int, int]:
        """Make room for `count` tokens. Gives the buffer, and the range of slots in use.

        A pass with no `past` starts the cache afresh.
        """
        room = self._room(rows, count, format, memory, past)
        _store_kept(room)
        self.tensors, self._first = {_name(format): room.buffer}, room.first
        return room.buffer, room.start, room.end

    def _room(self, rows: int, count: int, format: CacheFormat, memory: Memory, past: int) -> _Room:
        """A new buffer is the caller's to adopt, once it holds the tokens that are kept."""
        assert past in (0, self.length)
        name, window = _name(format), self._shape.window
        buffer, self._end = self.tensors.get(name), past + count
        if buffer is None or memory is not self.memory or buffer.dtype is not format:  # seldom
            self.move(memory, format)
            buffer = self.tensors.get(name)
        # A prompt attends to its own tensors, so only what its last token sees need be stored.
        oldest = max(0, (past + 1 if past else count) - window) if window else 0
        first, kept = self._first, None
        if buffer is not None and self._end - first <= buffer.shape[3]:
            return _Room(buffer, first, oldest - first, self._end - first)
        slots = min(self._most_slots, max(_FIRST_CAPACITY, 2 * self._end))
        slots = max(slots, self._end - oldest)  # a check may take many tokens in one pass
        if buffer is not None and past > oldest:
            kept = buffer[:, :, :, oldest - first : past - first]
        return _Room(self._empty(rows, slots, format, memory), oldest, 0, self._end - oldest, kept)

    def nbytes_as(self, format: CacheFormat) -> int:
        heads = sum(math.prod(buffer.shape[:-1]) for buffer in self.tensors.values())
        return heads * head_bytes(format, self._shape.d_head)

    def is_at(self, memory: Memory, format: CacheFormat | None = None) -> bool:
        return super().is_at(memory) and self._is_in(format)

    def move(self, memory: Memory, format: CacheFormat | None = None) -> None:
        if format is not None and not self._is_in(format):
            [(name, old)] = self.tensors.items()
            new = self._empty(old.shape[1], old.shape[3], format, memory)
            for start in range(0, old.shape[3], _CONVERTED_SLOTS):
                slots = slice(start, start + _CONVERTED_SLOTS)
                values = decoded(old[:, :, :, slots], _format(name, old), self._shape.d_head)
                new[:, :, :, slots] = encoded(values, format)
            self.tensors, self.memory = {_name(format): new}, memory
        elif memory != self.memory:
            self.tensors = {name: _moved(x, memory) for name, x in self.tensors.items()}
        self.memory = memory

    def _is_in(self, format: CacheFormat | None) -> bool:
        return format is None or all(_format(*each) == format for each in self.tensors.items())

    def _empty(self, rows: int, slots: int, format: CacheFormat, memory: Memory) -> Tensor:
        kv_heads, d_head, _, planes = self._shape
        dtype = format if isinstance(format, torch.dtype) else torch.uint8
        width = head_bytes(format, d_head) // dtype.itemsize
        if _is_cuda(memory):
            return _by_head(memory.empty((slots, planes, rows, kv_heads, width), dtype))
        return memory.empty((planes, rows, kv_heads, slots, width), dtype)


def _is_cuda(memory: Memory) -> bool:
    return memory.torch_device.type == "cuda"


def _by_token(buffer: Tensor) -> Tensor:
    """A view with the slots' axis first. `_by_head` undoes it."""
    return buffer.movedim(3, 0)


def _by_head(buffer: Tensor) -> Tensor:
    return buffer.movedim(0, 3)


def _moved(buffer: Tensor, memory: Memory) -> Tensor:
    """A copy in `memory`'s order. The host reorders it, so that a card never holds it twice."""
    if _is_cuda(memory):
        return _by_head(memory.take(_by_token(buffer).contiguous()))
    return memory.take(_by_head(HOST.take(_by_token(buffer))) if buffer.is_cuda else buffer)


def _store_kept(room: _Room) -> None:
    if room.kept is not None:
        room.buffer[:, :, :, : room.kept.shape[3]] = room.kept


def _store(room: _Room, planes: list[Tensor]) -> None:
    """Write the kept tokens, and a pass's keys and values in the last slots that are in use.

    On CUDA, `cat` is one launch for tensors of one dtype with up to four axes, whatever their
    strides, as long as none spans 2**31 elements.
    """
    buffer, (_, heads, count, width) = room.buffer, planes[0].shape
    if buffer.is_cuda and room.kept is not None and count == 1:
        pieces = [_by_token(room.kept).flatten(0, 2), *(x[:, :, 0] for x in planes)]
        torch.cat(pieces, out=_by_token(buffer)[: room.end].view(-1, heads, width))
        return
    _store_kept(room)
    slots = buffer[:, :, :, room.end - count : room.end]
    if buffer.is_cuda:
        torch.cat(planes, out=slots.view(-1, heads, count, width))
    else:
        for index, x in enumerate(planes):
            cache_write(x, slots[index])


def _name(format: CacheFormat) -> str:
    return format if isinstance(format, str) else "kv"


def _format(name: str, buffer: Tensor) -> CacheFormat:
    return buffer.dtype if name == "kv" else name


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


def most_slots(shape: CacheShape, limit: int) -> int:
    """The tokens that a cache has room for, in a run of at most `limit`."""
    return min(limit, shape.window + shape.window // _SPARE_SHARE) if shape.window else limit


def state_bytes(spec: Spec, unit: Unit, rows: int, limit: int, format: CacheFormat) -> int:
    """Of a unit's state when it is at its largest."""
    outline = outline_of(spec, unit)
    if shape := outline.cache:
        per_token = shape.planes * shape.kv_heads * head_bytes(format, shape.d_head)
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
