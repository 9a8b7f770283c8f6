"""A block's decoding step, recorded once as native instructions and then replayed in one call.

The recording is made by running the decoder's own code against a stand-in for `UnitPass`. It
holds the instructions that the `numba` kernels would run one by one, so it gives the same bits.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from llmlab.kernels.numba import instructions as words
from llmlab.kernels.numba import machine
from llmlab.kernels.numba.backend import MOST_ROWS
from llmlab.kernels.numba.instructions import ENCODERS, Instruction
from llmlab.models.cache import BlockCache
from llmlab.models.dispatch import UnitPass
from llmlab.models.events import Summariser, Summary
from llmlab.models.sites import Site

Steps = Callable[[Any, Tensor, Any], Tensor]  # the decoder's block, given a pass, x and a cache


def replay(steps: Steps, p: UnitPass, x: Tensor, cache: BlockCache | None) -> Tensor | None:
    """The block's output, or `None` if this step must go op by op."""
    whole, unit = p.whole, p.unit
    if whole.tapes is None or cache is None or not cache.length or len(x) > MOST_ROWS:
        return None
    if unit.unit in whole.hooked_units or not x.is_contiguous():
        return None
    key = len(x), p.batch.padding is None
    recorded_for, tape = whole.tapes.get(unit.unit, (None, None))
    if recorded_for != key:
        tape = Tape(steps, p, x) if _can_record(p) else None
        whole.tapes[unit.unit] = key, tape
    return None if tape is None else tape.run(p, x, cache)


def _can_record(p: UnitPass) -> bool:
    unit = p.unit
    native = all(b.kernel.backend == "numba" for op, b in unit.bindings.items() if op != "copy")
    return native and not p.spec.clip_qkv and p.whole.feed.stays_put(unit)


class _Recording:
    """Stands in for both the pass and the cache. Nothing is computed."""

    def __init__(self, p: UnitPass, x: Tensor) -> None:
        self.spec, self.memory, self.weight, self.batch = p.spec, p.memory, p.weight, p.batch
        self._p = p
        self.instructions: list[Instruction] = []
        self.sites: list[tuple[Site, Tensor, int | None]] = []  # with the instruction that makes it
        # Stand-ins for the tensors whose address changes from step to step.
        self.moving = {"x": torch.empty_like(x)}

    def own(self, x: Tensor) -> Tensor:
        return x

    def show(self, site: str, x: Tensor) -> Tensor:
        self.sites.append((self._p.unit.sites[site], x, None))
        return x

    def op(self, site: str, *args: Any, **options: Any) -> Tensor:
        info = self._p.unit.sites[site]
        op = str(info.op)
        self.instructions.append(
            ENCODERS[op](*args, **{**self._p.unit.bindings[op].options, **options})
        )
        out = self.instructions[-1].operands[0][0]
        assert out is not None
        out = info.shaped(out)
        self.sites.append((info, out, len(self.instructions) - 1))
        return out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None) -> Tensor:
        return self.op("attn.z", q, k, v, padding=padding, slopes=self._p.slopes())

    def rotary_tables(self) -> tuple[Tensor, ...]:
        cos, sin = map(torch.empty_like, self._p.rotary_tables())
        self.moving |= {"cos": cos, "sin": sin}
        return cos, sin

    def padding(self) -> Tensor | None:
        if (padding := self._p.padding()) is not None:
            self.moving["padding"] = padding.new_empty((len(padding), 1))
        return self.moving.get("padding")

    def extend(self, k: Tensor, v: Tensor, memory: object) -> tuple[Tensor, Tensor]:
        for name, new in (("k", k), ("v", v)):
            self.moving |= {each: new.new_empty(new.shape) for each in (name, f"new {name}")}
            self.instructions.append(words.convert(new, self.moving[f"new {name}"]))
        return self.moving["k"], self.moving["v"]


# What `Tape.run` works out at each step, in its order.
_VALUES = ("x", "out", "cos", "sin", "padding", "k", "v", "new k", "new v", "row", "head", "keys")


class Tape:
    def __init__(self, steps: Steps, p: UnitPass, x: Tensor) -> None:
        recording = _Recording(p, x)
        recording.moving["out"] = steps(recording, recording.moving["x"], recording)
        self._count = len(recording.instructions)
        self._sites = [site for site, _, _ in recording.sites]
        self._values = [value for _, value, _ in recording.sites]
        self._makers = np.array([self._count if i is None else i for _, _, i in recording.sites])
        self._measured = x.new_empty((len(self._sites), 6, len(x), 1), dtype=torch.float32)
        self._instructions = recording.instructions + [  # they keep their tensors alive
            words.measure(value if value.ndim == 4 else value[:, None], out)
            for value, out in zip(self._values, self._measured, strict=True)
        ]
        program = machine.header(0) + b"".join(each.packed() for each in self._instructions)
        self._words = np.frombuffer(program, np.int64).copy()
        self._times = np.zeros((len(self._instructions), 2), np.int64)
        self._addresses = self._words.ctypes.data, self._times.ctypes.data
        self._slots, self._sources = self._find_slots(recording.moving)

    def _find_slots(self, moving: dict[str, Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """The words to fill in at each step, and which of `_VALUES` each takes."""
        names = {tensor.data_ptr(): name for name, tensor in moving.items()}
        slots: dict[int, str] = {}
        for index, instruction in enumerate(self._instructions):
            base = machine.HEADER + index * words.WORDS
            if instruction.code == words.ATTENTION:
                slots[base + words.INT0] = "keys"
            for number, (tensor, *_) in enumerate(instruction.operands):
                at = base + words.OUT + 4 * number
                if tensor is not None and (name := names.get(tensor.data_ptr())):
                    slots[at] = name
                    if name[-1] in "kv":  # the cache's strides change as it grows
                        slots |= {at + 1: "row", at + 2: "head"}
                    elif name == "padding":
                        slots[at + 3] = "keys"
        return np.array(list(slots)), np.array([_VALUES.index(name) for name in slots.values()])

    def run(self, p: UnitPass, x: Tensor, cache: BlockCache) -> Tensor | None:
        spec, size, observer = p.spec, x.itemsize, p.whole.observer
        buffer = cache.reserve((len(x), spec.n_kv_heads, 1, spec.d_head), x.dtype, p.memory)
        to_v, row, head, token, _ = (stride * size for stride in buffer.stride())
        k, new, out = buffer.data_ptr(), cache.length * token, torch.empty_like(x)
        cos, sin = (t.data_ptr() for t in p.rotary_tables()) if spec.rotary else (0, 0)
        padding = p.padding()
        values = (
            *(x.data_ptr(), out.data_ptr(), cos, sin, 0 if padding is None else padding.data_ptr()),
            *(k, k + to_v, k + new, k + to_v + new, row, head, cache.length + 1),
        )
        self._words[self._slots] = np.array(values)[self._sources]
        self._words[machine.COUNT] = len(self._instructions) if observer else self._count
        self._words[machine.TIMES] = self._addresses[1] if observer else 0
        if observer:
            p.whole.feed.touch(p.unit)
        machine.start(self._addresses[0], x.dtype, torch.get_num_threads())
        if observer and not cast(Summariser, observer).summarised(self._summary(p, x, out)):
            return None
        cache.length += 1
        return out

    def _summary(self, p: UnitPass, x: Tensor, out: Tensor) -> Summary:
        stamps = self._times[: self._count + 1]
        seconds = np.append(np.diff(stamps[:, 0] * 10**9 + stamps[:, 1]), 0)[self._makers] / 1e9
        values = [x, *self._values[1:-1], out]
        return Summary(p.unit, self._sites, values, self._measured.numpy().copy(), seconds.tolist())
