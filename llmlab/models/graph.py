"""A decoding step of a stretch of blocks on a GPU, captured once as a CUDA graph.

The capture runs the decoder's own code with the blocks' own kernels, so a replay gives the same
bits. A graph's addresses are fixed. Its input and rotary tables are therefore copied into buffers
of its own, and attention looks up the cache in a table on the device. One graph then serves every
step of every run, however the cache grows or moves.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llmlab.errors import KernelError
from llmlab.kernels.ops import same_bits
from llmlab.kernels.triton import decoding, runtime
from llmlab.kernels.triton.decoding import CacheSlot
from llmlab.models import positions
from llmlab.models.cache import BlockCache
from llmlab.models.dispatch import Steps, UnitPass
from llmlab.models.events import Summariser, Summary
from llmlab.models.sites import Site
from llmlab.models.spec import Rotary
from llmlab.placement.capture import capture
from llmlab.placement.memory import is_out_of_memory
from llmlab.placement.units import Unit

_CAPTURABLE = ("eager", "cupy")  # they only queue work, and never read a result
_NO_ROOM = "there is no room for it"  # it takes some tens of megabytes, which no plan counts


class NoGraph(Exception):
    """These blocks must go op by op, for the reason given."""


class _Recording(UnitPass):
    """One block of the step. It stands in for the block's cache too."""

    def __init__(self, p: UnitPass, buffers: "_Buffers", slot: Tensor, timed: bool) -> None:
        super().__init__(replace(p.whole, observer=None, tables=buffers.constants), p.unit)
        self._buffers, self._slot, self._timed = buffers, slot, timed
        self.sites: list[tuple[Site, str | None, Tensor]] = []  # with the backend and the value
        self.ends: list[torch.cuda.Event] = []  # of each site, if it is timed

    def rotary_tables(self, rotary: Rotary | None = None) -> tuple[Tensor, ...]:
        return tuple(self._buffers.rotary[self.spec.rotary_of(int(self.unit.unit))])

    def padding(self) -> Tensor | None:
        """Attention finds the real one through the slot."""
        return None if self.batch.padding is None else self._slot.view(torch.uint8)

    def extend(self, k: Tensor, v: Tensor, memory: object) -> tuple[Tensor, Tensor]:
        """Attention appends them."""
        return k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None) -> Tensor:
        options = self.unit.bindings["attention"].options
        scale, window, softcap = (options[name] for name in ("scale", "window", "softcap"))
        z = decoding.attend(q, k, v, self._slot, scale, padding, window, self.slopes(), softcap)
        return self._emit("attn.z", z, "triton")

    def _emit(self, local: str, value: Tensor, backend: str | None, *_: Any, **__: Any) -> Tensor:
        site = self.unit.sites[local]
        if site.part_of is None:  # a sum that overflows on the way shows in the site that it feeds
            self.sites.append((site, backend, value))
            if self._timed:
                self.ends.append(_mark())
        return value


class _Buffers:
    """What the graph reads besides weights."""

    def __init__(self, blocks: list[UnitPass], x: Tensor) -> None:
        rotaries = {p.spec.rotary_of(int(p.unit.unit)) for p in blocks}
        self.input = x.new_empty(x.shape)
        self.rotary: dict[Rotary | None, Tensor] = {  # cosines and sines
            each: x.new_empty((2, len(x), 1, each.dims // 2)) for each in rotaries if each
        }
        self.slots = x.new_empty((len(blocks), len(CacheSlot._fields)), dtype=torch.int64)
        self.constants: dict[Any, Any] = {}  # ALiBi's slopes

    def fill(self, p: UnitPass, x: Tensor, caches: list[BlockCache]) -> None:
        shape, padding = (len(x), p.spec.n_kv_heads, 1, p.spec.d_head), p.padding()
        step = p.batch.past + 1, 0 if padding is None else padding.data_ptr()
        buffers = [cache.reserve(shape, x.dtype, p.memory) for cache in caches]
        slots = [CacheSlot(buffer.data_ptr(), buffer.shape[3], *step) for buffer in buffers]
        self.slots.copy_(torch.from_numpy(np.array(slots, np.int64)), non_blocking=True)
        self.input.copy_(x)
        for rotary, tables in self.rotary.items():
            now = torch.stack(positions.rotary_tables(cast(Rotary, rotary), p.batch.positions))
            tables.copy_(now.to(x.dtype), non_blocking=True)


class _Captured:
    """The graph, the buffers that it writes, and the events that time each block or each site."""

    def __init__(
        self, steps: Steps, blocks: list[UnitPass], buffers: _Buffers, *, by_site: bool
    ) -> None:
        def work() -> None:
            self.output, self.marks, sites = buffers.input, [_mark()], []
            for p, slot in zip(blocks, buffers.slots, strict=True):
                recording = _Recording(p, buffers, slot, by_site)
                self.output = steps(recording, self.output, recording)
                self.marks += recording.ends if by_site else [_mark()]
                sites += recording.sites
            self.sites, self.backends, self.values = zip(*sites, strict=True)

        work()  # compiles the kernels and starts cuBLAS, which a capture may not do
        try:
            self.graph = capture(buffers.input.device, work)
        except (KernelError, RuntimeError) as error:  # the kernels themselves have just worked
            if is_out_of_memory(error):
                raise NoGraph(_NO_ROOM) from None
            words = str(error.__cause__ or error).partition("\n")[0]
            raise NoGraph(f"its capture failed ({words})") from None

    def seconds(self) -> npt.NDArray[np.float64]:
        """From each event to the next, in the last replay. That must have finished."""
        return np.array([a.elapsed_time(b) / 1e3 for a, b in pairwise(self.marks)])


class Graph:
    @staticmethod
    def can_hold(p: UnitPass) -> bool:
        backends = {op: binding.kernel.backend for op, binding in p.unit.bindings.items()}
        backends.pop("copy", None)  # a transfer comes before the stretch
        widened = p.unit.dtype == torch.bfloat16 and runtime.lacks_bfloat16(p.memory.torch_device)
        return (
            backends.pop("attention") == "triton"
            and all(backend in _CAPTURABLE for backend in backends.values())
            and not (p.unit.device.streamed or widened)
        )

    def __init__(self, steps: Steps, blocks: list[UnitPass], x: Tensor) -> None:
        self.blocks = [p.unit for p in blocks]
        self._steps, self._buffers = steps, _Buffers(blocks, x)
        self._captured: _Captured | None = None
        self._shares: npt.NDArray[np.float64] | None = None  # [blocks, sites in a block]
        self._stream = torch.cuda.current_stream(x.device)  # of the last replay

    def run(self, p: UnitPass, x: Tensor, caches: Mapping[Unit, BlockCache]) -> Tensor | None:
        own, observer = [caches[block.unit] for block in self.blocks], p.whole.observer
        with torch.cuda.device(x.device):
            if (stream := torch.cuda.current_stream(x.device)) != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
            self._buffers.fill(p, x, own)
            # Until the lengths go up, running the step again only writes the same keys again.
            try:
                if self._captured is None:
                    self._captured = self._first_capture(p, own)
                if observer and self._shares is None:
                    self._shares = self._measure_shares(p)
            except torch.OutOfMemoryError:
                raise NoGraph(_NO_ROOM) from None
            self._captured.graph.replay()
        if observer and not cast(Summariser, observer).summarised(self._summary()):
            return None
        for cache in own:
            cache.length += 1
        return self._captured.output.clone()

    def _first_capture(self, p: UnitPass, caches: list[BlockCache]) -> _Captured:
        """`compare` runs op by op and would clear a wrong graph, so the graph must prove itself."""
        captured = self._capture(p, by_site=False)
        captured.graph.replay()
        x, unobserved = self._buffers.input, replace(p.whole, observer=None)
        try:
            for block, cache in zip(self.blocks, caches, strict=True):
                x = self._steps(UnitPass(unobserved, block), x, cache)
        finally:
            for cache in caches:
                cache.length = p.batch.past
        if not same_bits(x, captured.output):
            raise NoGraph("it gave other values than the ops do one by one. Please report that")
        return captured

    def _capture(self, p: UnitPass, *, by_site: bool) -> _Captured:
        blocks = [UnitPass(p.whole, block) for block in self.blocks]
        return _Captured(self._steps, blocks, self._buffers, by_site=by_site)

    def _measure_shares(self, p: UnitPass) -> npt.NDArray[np.float64]:
        """Each site's share of its block's time. An event at every site would slow every step."""
        timed = self._capture(p, by_site=True)
        for _ in range(2):  # the first replay also uploads the graph
            timed.graph.replay()
        p.memory.synchronize()
        seconds = timed.seconds() * [site.op is not None for site in timed.sites]
        by_block = seconds.reshape(len(self.blocks), -1)
        return cast(npt.NDArray[np.float64], by_block / by_block.sum(1, keepdims=True))

    def _summary(self) -> Summary:
        captured, shares = self._captured, self._shares
        assert captured is not None
        assert shares is not None
        return Summary(
            captured.sites,
            captured.backends,
            captured.values,
            None,
            lambda: (captured.seconds()[:, None] * shares).ravel(),
        )


def _mark() -> torch.cuda.Event:
    """An event on the current stream. Inside a capture, each replay records it anew."""
    event = torch.cuda.Event(enable_timing=True, external=torch.cuda.is_current_stream_capturing())
    event.record()
    return event
