"""The fused path: a decoding step of several blocks, recorded once and replayed in a native call.

Running each op from Python costs more than the op itself in a small model. `recording.py` makes
the instructions. Here they are packed, pointed at the blocks' states for each token, and run.
`stops.py` runs the hooks in between.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor

from llmlab.kernels.contract.recurrence import as_site
from llmlab.kernels.numba import instructions as words
from llmlab.kernels.numba import machine
from llmlab.kernels.numba.encoders import ENCODERS
from llmlab.kernels.numba.instructions import Instruction
from llmlab.models.architecture import decoder
from llmlab.models.forward.cache_formats import cache_format
from llmlab.models.forward.dispatch import Pass, UnitPass
from llmlab.models.forward.recording import Apart, Buffer, Recording
from llmlab.models.forward.state import KVCache, RecurrentState
from llmlab.models.forward.stops import HookedReplay, Lent, Stop, last_reads_in, stops_of
from llmlab.models.program.events import Summariser, Summary
from llmlab.models.program.program import UnitProgram
from llmlab.placement.units import Unit

_MOST_ROWS = machine.NATIVE_ROWS  # past that, `linear` may leave the native code

# A cache's pointers and sizes change at every token. Each block has one number of each of these
# kinds, and the instructions' words are patched from those. The first five are addresses, in the
# order of `CacheStandIns`. After the caches' numbers come two addresses for each recurrent state.
_KINDS = range(9)
_KEYS, _VALUES, _NEW_KEY, _NEW_VALUE, _PADDING, _PADDING_STRIDE, _ROW, _HEAD, _N_KEYS = _KINDS
_Numbers = dict[int, tuple[int, int | None]]  # see `_numbers_by_address`
_Packed = tuple[bytes, list[tuple[int, int]]]  # an instruction, and its `_patches`
_Room = tuple[Tensor, int, int]  # a cache's buffer, and the range of its slots in use


def replay(m: UnitPass, x: Tensor) -> tuple[int, Tensor] | None:
    """How many blocks from `m`'s on were replayed, and their output. `None` if none was."""
    whole, first, rows = m.whole, int(m.program.unit), x.shape[0]
    if whole.tapes is None or not m.batch.past or rows > _MOST_ROWS:
        return None
    by_op = _hooked_op_by_op(whole)
    if first in by_op:
        return None
    key = rows, m.batch.padding is None, by_op
    recorded_for, tape = whole.tapes.get(first, (None, None))
    if recorded_for != key:
        blocks = _stretch(whole, first, by_op)
        tape = Tape(blocks, x) if blocks else None
        whole.tapes[first] = key, tape
    if tape is None:
        return None
    out = None if tape.running else tape.run(m, x)
    # Either this pass was started by a hook, in a replay that still needs the tape's buffers, or
    # the observer wants to see each op. Both hold for the rest of the pass.
    if out is None:
        whole.tapes = None
        return None
    return len(tape.blocks), out


def _hooked_op_by_op(whole: Pass) -> set[Unit]:
    """An observer sees a site before and after its hooks, and native attention cannot stop."""
    if whole.observer is not None:
        return whole.hooked_units
    sites = (whole.program.sites[name] for name in whole.hooks)
    return {site.unit for site in sites if site.axes == "scores"}


def _stretch(whole: Pass, first: int, by_op: set[Unit]) -> list[UnitPass]:
    """The blocks from `first` on that can be recorded, up to the next transfer."""
    blocks: list[UnitPass] = []
    for index in range(first, whole.spec.n_blocks):
        unit = whole.program.units[index]
        apart = index in by_op or (blocks and "transfer" in unit.sites)
        apart = apart or cache_format(unit.cache_format, unit.dtype) != unit.dtype
        if apart or not _is_native(unit) or not whole.feed.stays_put(unit):
            break
        blocks.append(UnitPass(whole, unit))
    return blocks


def _is_native(unit: UnitProgram) -> bool:
    """Whether each op runs as an instruction, or else has none and is not a user's."""
    return all(
        binding.kernel.native if op in ENCODERS else binding.kernel.ours
        for op, binding in unit.bindings.items()
        if op != "copy"  # the transfer into the first block is made before the replay
    )


class Tape:
    def __init__(self, blocks: list[UnitPass], x: Tensor) -> None:
        self.blocks = [m.program for m in blocks]
        spec, recording = blocks[0].whole.spec, Recording(blocks[0])
        self._input = x.new_empty(x.shape)
        stream = Buffer(self._input)
        for recording.unit in blocks:
            block = spec.blocks[int(recording.unit.program.unit)]
            stream = decoder.block(recording, spec, block, stream)
        # Not the recording itself, which holds on to the pass, with its observer and its caches.
        self._output, self._tables, self._cached = (
            stream.tensor,
            recording.tables,
            [*recording.caches],
        )
        self._carried = [(each.site, each.after.shape) for each in recording.states]

        self._count = len(recording.steps)
        # An overflow in a step that is no site shows in the site that it is part of.
        named = [each for each in recording.sites if each.site.part_of is None]
        self._sites, self._backends, values, makers = zip(*named, strict=True)
        self._makers = np.array([self._count if maker is None else maker for maker in makers])
        self._owners = np.array(recording.blocks) - recording.blocks[0]
        self._measured = x.new_empty((len(self._sites), 6, len(x), 1), dtype=torch.float32)
        measures = [  # they come last, and run only for an observer
            words.measure(value if value.ndim == 4 else value[:, None], out)
            for value, out in zip(values, self._measured, strict=True)
        ]
        self._times = np.zeros((self._count + len(measures), 2), np.int64)
        numbers = _numbers_by_address(recording)
        self._steps: list[Apart | _Packed] = [
            step
            if isinstance(step, Apart)
            else (machine.packed(step, step.first_input.dtype), _patches(step, numbers))
            for step in [*recording.steps, *measures]
        ]
        last_reads = last_reads_in(recording, self._output)
        self._stops = stops_of(recording, last_reads)
        self._input_needed_until = last_reads[self._input.data_ptr()]
        self._hooked: tuple[str, ...] | None = None  # the sites that the words are laid out for
        self.running = False

        # The stand-ins are let go, since a recurrent state is large. `_summary` shows the real one.
        self._held = [  # the words have only these tensors' addresses
            tensor
            for step in recording.steps
            if isinstance(step, Instruction)
            for tensor, *_ in step.operands
            if tensor is not None and tensor.data_ptr() not in numbers
        ]
        self._computed = [
            (each.site, each.backend, x[:0].clone() if each.site.axes == "state" else each.value)
            for each in recording.sites
        ]
        self._values = [value for site, _, value in self._computed if site.part_of is None]
        places = {each.site.name: place for place, each in enumerate(named)}
        self._state_places = [  # in `_computed`, and in `_values` if it has a name
            (place, places.get(each.site.name))
            for place, each in enumerate(recording.sites)
            if each.site.axes == "state"
        ]

    def _lay_out(self, hooked: tuple[str, ...]) -> None:
        """Put a header before each run of instructions, and note which words to patch.

        A run ends at an op that Python computes, and at a hooked site.
        """
        stops: dict[int, list[Stop]] = {}
        names = set(hooked)
        for stop in self._stops:
            if stop.site.name in names:
                stops.setdefault(stop.position, []).append(stop)
        apart = [index for index, step in enumerate(self._steps) if isinstance(step, Apart)]
        ends = sorted({0, len(self._steps), *stops, *apart, *(index + 1 for index in apart)})
        program, patches = bytearray(), []
        calls: list[tuple[int, Apart | list[Stop] | int]] = []  # an int is a header's place
        for start, end in pairwise(ends):
            if start in stops:
                calls.append((start, stops[start]))
            if isinstance(step := self._steps[start], Apart):
                calls.append((start, step))
                continue
            calls.append((start, len(program) // 8))
            program += machine.header(end - start)
            for code, own in cast(list[_Packed], self._steps[start:end]):
                patches += [(len(program) // 8 + word, number) for word, number in own]
                program += code
        self._hooked = None  # until all of the new layout is in place
        self._calls, self._words = calls, np.frombuffer(program, np.int64).copy()
        self._patched, self._sources = np.array(patches, np.int64).reshape(-1, 2).T
        self._hooked = hooked

    def run(self, m: UnitPass, x: Tensor) -> Tensor | None:
        """The last block's output, or `None` if the observer wants the blocks run op by op."""
        try:
            self.running = True
            return self._replay(m, x)
        finally:
            self.running = False

    def _replay(self, m: UnitPass, x: Tensor) -> Tensor | None:
        observer, rows, dtype = m.whole.observer, len(x), x.dtype
        if (hooked := tuple(m.whole.hooks)) != self._hooked:
            self._lay_out(hooked)
        rooms = {
            block: cast(KVCache, m.whole.states[block]).reserve(
                rows, 1, dtype, m.memory, m.batch.past
            )
            for block in self._cached
        }
        # A replay reads one of each pair and fills the other. Only the pass's commit swaps them.
        pairs = [
            cast(RecurrentState, m.whole.states[site.unit]).pair(
                site.local, shape, m.memory, m.batch.past
            )
            for site, shape in self._carried
        ]
        numbers = _cache_numbers(m, rooms.values())
        numbers += [state.data_ptr() for pair in pairs for state in pair]
        self._words[self._patched] = np.array(numbers, np.int64)[self._sources]
        self._input.copy_(x)
        for rotary, tables in self._tables.items():
            for table, now in zip(tables, m.rotary_tables(rotary), strict=True):
                table.copy_(now)
        for block in self.blocks if observer else ():
            m.whole.feed.touch(block)

        given = Lent(self._input, x, self._input_needed_until)
        hooks = HookedReplay(m.whole, given, [after for _, after in pairs])
        program, times, threads = self._words, self._times, torch.get_num_threads()
        address, times_address = program.ctypes.data, times.ctypes.data
        for index, call in self._calls:
            if isinstance(call, list):
                hooks.stop(call, index)
                continue
            if isinstance(call, Apart):
                times[index] = divmod(time.clock_gettime_ns(time.CLOCK_MONOTONIC), 10**9)
                call.run()
                continue
            if index == self._calls[-1][0]:
                program[call + words.COUNT] = (len(times) if observer else self._count) - index
            program[call + words.TIMES] = times_address + 16 * index if observer else 0
            if observer or index < self._count:
                machine.start(address + 8 * call, threads)
        if observer and not cast(Summariser, observer).summarised(self._summary(rooms, pairs)):
            return None
        return hooks.value_of(self._output)

    def _summary(
        self, rooms: Mapping[int, _Room], pairs: Sequence[tuple[Tensor, Tensor]]
    ) -> Summary:
        def cached(block: int) -> tuple[Tensor, Tensor]:
            buffer, start, end = rooms[block]
            return buffer[0, :, :, start:end], buffer[-1, :, :, start:end]

        computed, values = list(self._computed), list(self._values)
        for (place, named), (_, after) in zip(self._state_places, pairs, strict=True):
            computed[place] = (*computed[place][:2], as_site(after))
            if named is not None:
                values[named] = computed[place][2]

        stamps = self._times[: self._count + 1]  # each step's start, and then the end of the last
        seconds = np.diff(stamps[:, 0] * 10**9 + stamps[:, 1]) / 1e9
        return Summary(
            *(self._sites, self._backends, values, self._measured.numpy().copy()),
            seconds=np.append(seconds, 0)[self._makers],
            unit_seconds=np.bincount(self._owners, seconds).tolist(),
            computed=computed,
            cached=cached,
        )


def _numbers_by_address(recording: Recording) -> _Numbers:
    """For a cache's stand-in, where its block's numbers start, and its kind.

    A recurrent state's has no kind, and just one number.
    """
    numbers: _Numbers = {
        tensor.data_ptr(): (order * len(_KINDS), kind)
        for order, stand_ins in enumerate(recording.caches.values())
        for kind, tensor in enumerate(stand_ins)
        if tensor is not None
    }
    states = (state for each in recording.states for state in (each.before, each.after))
    for index, state in enumerate(states, len(recording.caches) * len(_KINDS)):
        numbers[state.data_ptr()] = index, None
    return numbers


def _cache_numbers(m: UnitPass, rooms: Iterable[_Room]) -> list[int]:
    """For each block in turn, its number of each kind at this token."""
    padding, n_tokens, size = m.padding(), m.batch.past + 1, m.program.dtype.itemsize
    padding_end = 0 if padding is None else padding.data_ptr() + n_tokens
    numbers: list[int] = []
    for buffer, start, end in rooms:
        to_values, row, head, slot, _ = buffer.stride()
        keys = buffer.data_ptr() + start * slot * size
        new = keys + (end - start - 1) * slot * size
        to_values *= (buffer.shape[0] - 1) * size  # with one plane, the keys are the values
        numbers += (keys, keys + to_values, new, new + to_values, padding_end - (end - start))
        numbers += (n_tokens, row * size, head * size, end - start)
    return numbers


def _patches(instruction: Instruction, numbers: _Numbers) -> list[tuple[int, int]]:
    """The words of an instruction that follow a state, each with its number's index."""
    patches = []
    for place, (tensor, *_) in enumerate(instruction.operands):
        if tensor is None or tensor.data_ptr() not in numbers:
            continue
        at, (block, kind) = words.OUT + 4 * place, numbers[tensor.data_ptr()]
        patches.append((at, block + (kind or 0)))
        if kind is None:
            continue
        if kind == _PADDING:
            patches.append((at + 3, block + _PADDING_STRIDE))
        else:
            patches += [(at + 1, block + _ROW), (at + 2, block + _HEAD)]
        if kind == _KEYS:
            patches.append((words.INT0, block + _N_KEYS))
    return patches
