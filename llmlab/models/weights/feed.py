"""Hands each unit its weights during one pass, wherever they rest."""

import copy
import mmap
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from functools import partial

import torch
from torch import Tensor

from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.program.events import Observer
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.weights.residency import Key
from llmlab.models.weights.store import WeightStore
from llmlab.models.weights.uploader import Upload, Uploader
from llmlab.placement.devices import CPU, DISK
from llmlab.placement.memory import HOST

_TAKE_WEIGHTS = frozenset(name for name, op in KERNEL_OPS.items() if op.places("weight"))


class WeightFeed:
    """A unit that streams to an accelerator is uploaded whole, while the unit before it runs."""

    def __init__(
        self,
        program: Program,
        store: WeightStore,
        resident: Mapping[Key, Tensor],
        uploader: Uploader,
        observer: Observer | None,
    ) -> None:
        self._store = copy.copy(store)  # a weight that a hook sets is for the next pass
        self._resident, self._uploader, self._observer = resident, uploader, observer
        self._queue = [
            unit
            for unit in program.units.values()
            if unit.device.streamed and unit.device.compute != HOST
        ]
        self._next: Future[Upload] | None = None
        self._uploaded: dict[str, Tensor] = {}
        self._prefetch()

    def enter(self, unit: UnitProgram) -> None:
        self._uploaded = {}
        if self._next is not None and self._queue[0] is unit:
            self._uploaded, read_seconds, copy_seconds = self._next.result()
            for tensor in self._uploaded.values():
                if tensor.is_cuda:  # it was allocated on the upload's stream
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
            self._report(unit, read_seconds, copy_seconds)
            self._queue.pop(0)
            self._prefetch()

    def get(self, unit: UnitProgram, role: str) -> Tensor | None:
        param = self._store.params[unit.unit].get(role)
        if param is None or self._uploaded:
            return self._uploaded.get(role)
        if unit.device.home is not None:
            return self._resident[Key.of(param, unit.device.home, unit.dtype)]
        start = time.perf_counter()
        weight = self._store.borrow(param, unit.dtype)
        if any(not b.kernel.ours for op, b in unit.bindings.items() if op in _TAKE_WEIGHTS):
            weight = weight.clone()  # a user's kernel might write to it, and the file is read-only
        if self._observer is not None:  # fault the pages in now, so that it counts as reading
            weight.view(-1)[:: mmap.PAGESIZE // weight.itemsize].clone()
            self._report(unit, time.perf_counter() - start, 0.0)
        return weight

    def stays_put(self, unit: UnitProgram) -> bool:
        """Whether the unit's weights are in host memory, at the same addresses in every pass."""
        if unit.device != DISK:
            return unit.device == CPU
        borrow = partial(self._store.borrow, dtype=unit.dtype)
        pairs = ((borrow(param), borrow(param)) for param in self._store.params[unit.unit].values())
        return all(first.data_ptr() == second.data_ptr() for first, second in pairs)

    def touch(self, unit: UnitProgram) -> None:
        """Read a unit's weights from disk now, so that the observer learns how long that takes."""
        for role in self._store.params[unit.unit] if unit.device.home is None else ():
            self.get(unit, role)

    def rows(self, unit: UnitProgram, role: str, ids: Tensor) -> Tensor:
        param, home = self._store.params[unit.unit][role], unit.device.home
        if home is None:
            start = time.perf_counter()
            rows = self._store.rows(param, ids).to(unit.dtype)
            self._report(unit, time.perf_counter() - start, 0.0)
        else:
            table = self._resident[Key(param, home, unit.dtype)]
            rows = table[home.send(ids)]
        return unit.device.compute.claim(unit.device.compute.send(rows))

    def close(self) -> None:
        if self._next is not None:
            wait([self._next])
        self._next, self._uploaded, self._resident = None, {}, {}

    def _report(self, unit: UnitProgram, read_seconds: float, copy_seconds: float) -> None:
        if self._observer is not None:
            self._observer.fetched(unit.unit, read_seconds, copy_seconds)

    def _prefetch(self) -> None:
        self._next = None
        if self._queue:
            self._next = self._uploader.start(self._queue[0], self._store, self._resident)
