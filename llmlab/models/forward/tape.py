"""A decoding step of a stretch of blocks, recorded once as instructions and replayed in one call.

The recording is made by running the decoder's own code against a stand-in for `UnitPass`. It
holds the instructions that the `numba` kernels would run one by one, so it gives the same bits.
"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from llmlab.kernels.numba import instructions as words
from llmlab.kernels.numba import machine
from llmlab.kernels.numba.instructions import ENCODERS, Instruction
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Rotary
from llmlab.models.forward.cache import BlockCache
from llmlab.models.forward.dispatch import Pass, UnitPass
from llmlab.models.program.events import Summariser, Summary
from llmlab.placement.units import Unit

Steps = Callable[[Any, Tensor, Any], Tensor]  # the decoder's block, given a pass, x and a cache
_MOST_ROWS = machine.NATIVE_ROWS  # past that, `linear` may leave the native code

# A word that changes from step to step is an address plus one of these.
_ZERO, _TO_V, _TO_NEW_K, _TO_NEW_V, _ROW_STRIDE, _HEAD_STRIDE, _N_KEYS = range(7)
_NO_ADDRESS, _PADDING, _FIRST_CACHE = range(3)


def replay(
    steps: Steps, p: UnitPass, x: Tensor, caches: Mapping[Unit, BlockCache]
) -> tuple[int, Tensor]:
    """How many blocks from `p`'s on were replayed, and their output. With none, `x` itself."""
    whole, first, rows = p.whole, int(p.unit.unit), x.shape[0]
    if whole.tapes is None or not p.batch.past or rows > _MOST_ROWS:
        return 0, x
    key = rows, p.batch.padding is None, whole.hooked_units
    recorded_for, tape = whole.tapes.get(first, (None, None))
    if recorded_for != key:
        blocks = _stretch(whole, first)
        tape = Tape(steps, blocks, x) if blocks else None
        whole.tapes[first] = key, tape
    if tape is None:
        return 0, x
    out = tape.run(p, x, caches)
    if out is None:  # the observer wants to see each op, and will for the rest of this pass
        whole.tapes = None
        return 0, x
    return len(tape.blocks), out


def _stretch(whole: Pass, first: int) -> list[UnitPass]:
    """The blocks from `first` on that need no Python, up to the next transfer."""
    blocks: list[UnitPass] = []
    for index in range(first, whole.spec.n_blocks):
        unit = whole.program.units[index]
        native = all(b.kernel.backend == "numba" for op, b in unit.bindings.items() if op != "copy")
        apart = index in whole.hooked_units or (blocks and "transfer" in unit.sites)
        if apart or not native or whole.spec.clip_qkv or not whole.feed.stays_put(unit):
            break
        blocks.append(UnitPass(whole, unit))
    return blocks


class _Recording:
    """Stands in for both the pass and the cache. Nothing is computed."""

    def __init__(self, p: UnitPass) -> None:
        self.spec, self.memory, self.batch = p.spec, p.memory, p.batch
        self.p, self.n_caches = p, 0
        self.instructions: list[Instruction] = []
        self.sites: list[tuple[Site, Tensor, int | None]] = []  # with the instruction that makes it
        self.tables: dict[Rotary | None, tuple[Tensor, ...]] = {}
        self.moving: dict[int, tuple[int, int]] = {}  # by a stand-in's address: what to put there
        self._padding: Tensor | None = None
        if (padding := p.padding()) is not None:
            self._padding = padding.new_empty((len(padding), 1))
            self.moving[self._padding.data_ptr()] = _PADDING, _ZERO

    def weight(self, role: str) -> Tensor | None:
        return self.p.weight(role)

    def own(self, x: Tensor) -> Tensor:
        return x

    def rotary_tables(self) -> tuple[Tensor, ...]:
        rotary = self.spec.rotary_of(int(self.p.unit.unit))
        if rotary not in self.tables:
            self.tables[rotary] = tuple(map(torch.empty_like, self.p.rotary_tables()))
        return self.tables[rotary]

    def padding(self) -> Tensor | None:
        return self._padding

    def show(self, site: str, x: Tensor) -> Tensor:
        self.sites.append((self.p.unit.sites[site], x, None))
        return x

    def op(self, site: str, *args: Any, **options: Any) -> Tensor:
        info = self.p.unit.sites[site]
        op = str(info.op)
        instruction = ENCODERS[op](*args, **{**self.p.unit.bindings[op].options, **options})
        out = info.shaped(instruction.output)
        if info.part_of is None:  # a sum that overflows on the way shows in the site that it feeds
            self.sites.append((info, out, len(self.instructions)))
        self.instructions.append(instruction)
        return out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None) -> Tensor:
        return self.op("attn.z", q, k, v, padding=padding, slopes=self.p.slopes())

    def extend(self, k: Tensor, v: Tensor, memory: object) -> tuple[Tensor, Tensor]:
        stand_ins = [k.new_empty(k.shape) for _ in range(4)]
        for tensor, offset in zip(stand_ins, (_ZERO, _TO_V, _TO_NEW_K, _TO_NEW_V), strict=True):
            self.moving[tensor.data_ptr()] = _FIRST_CACHE + self.n_caches, offset
        self.n_caches += 1
        self.instructions += [words.convert(k, stand_ins[2]), words.convert(v, stand_ins[3])]
        return stand_ins[0], stand_ins[1]

    def slots(self) -> np.ndarray:
        """Three rows: the words to fill in at each step, and the address and offset of each."""
        slots = []
        for index, instruction in enumerate(self.instructions):
            base = machine.HEADER + index * words.WORDS
            if instruction.code == words.ATTENTION:
                slots.append((base + words.INT0, _NO_ADDRESS, _N_KEYS))
            for number, (tensor, *_) in enumerate(instruction.operands):
                at = base + words.OUT + 4 * number
                if tensor is not None and (source := self.moving.get(tensor.data_ptr())):
                    slots.append((at, *source))
                    if source[0] == _PADDING:
                        slots.append((at + 3, _NO_ADDRESS, _N_KEYS))
                    else:
                        slots += [
                            (at + 1, _NO_ADDRESS, _ROW_STRIDE),
                            (at + 2, _NO_ADDRESS, _HEAD_STRIDE),
                        ]
        return np.array(slots).T


class Tape:
    def __init__(self, steps: Steps, blocks: list[UnitPass], x: Tensor) -> None:
        self.blocks = [p.unit for p in blocks]
        recording = _Recording(blocks[0])
        self._input = self._output = x.new_empty(x.shape)
        for recording.p in blocks:
            self._output = steps(recording, self._output, recording)
        self._tables, self._slots = recording.tables, recording.slots()
        self._count = len(recording.instructions)
        self._sites, self._values, makers = zip(*recording.sites, strict=True)
        self._makers = np.array([self._count if maker is None else maker for maker in makers])
        self._measured = x.new_empty((len(self._sites), 6, len(x), 1), dtype=torch.float32)
        self._instructions = recording.instructions + [  # they keep their tensors alive
            words.measure(value if value.ndim == 4 else value[:, None], out)
            for value, out in zip(self._values, self._measured, strict=True)
        ]
        program = machine.header(0) + b"".join(each.packed() for each in self._instructions)
        self._words = np.frombuffer(program, np.int64).copy()
        self._times = np.zeros((len(self._instructions), 2), np.int64)

    def run(self, p: UnitPass, x: Tensor, caches: Mapping[Unit, BlockCache]) -> Tensor | None:
        spec, observer, past = p.spec, p.whole.observer, p.batch.past
        own, shape = (
            [caches[b.unit] for b in self.blocks],
            (x.shape[0], spec.n_kv_heads, 1, spec.d_head),
        )
        buffers = [cache.reserve(shape, x.dtype, p.memory) for cache in own]  # all of one size
        to_v, row, head, token, _ = (stride * x.itemsize for stride in buffers[0].stride())
        padding = p.padding()
        addresses = [
            0,
            0 if padding is None else padding.data_ptr(),
            *map(Tensor.data_ptr, buffers),
        ]
        offsets = [0, to_v, past * token, to_v + past * token, row, head, past + 1]
        at, address, offset = self._slots
        self._words[at] = np.array(addresses)[address] + np.array(offsets)[offset]
        self._words[machine.COUNT] = len(self._instructions) if observer else self._count
        self._words[machine.TIMES] = self._times.ctypes.data if observer else 0
        self._input.copy_(x)
        for rotary, tables in self._tables.items():
            for table, now in zip(tables, p.rotary_tables(rotary), strict=True):
                table.copy_(now)
        for block in self.blocks if observer else ():
            p.whole.feed.touch(block)

        machine.start(self._words.ctypes.data, x.dtype, torch.get_num_threads())
        if observer and not cast(Summariser, observer).summarised(self._summary()):
            return None
        for cache in own:
            cache.length += 1
        return self._output.clone()

    def _summary(self) -> Summary:
        stamps = self._times[: self._count + 1]
        seconds = np.append(np.diff(stamps[:, 0] * 10**9 + stamps[:, 1]), 0)[self._makers] / 1e9
        return Summary(self._sites, self._values, self._measured.numpy().copy(), seconds)
