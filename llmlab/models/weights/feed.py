"""Hands each unit its weights during one pass, wherever they rest."""

import mmap
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from functools import partial

import torch
from torch import Tensor

from llmlab.kernels.formats.packed import Weight, rows_of
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.architecture.param import Param
from llmlab.models.program.events import Observer
from llmlab.models.program.program import UnitProgram
from llmlab.models.weights.experts import gathered
from llmlab.models.weights.residency import Key
from llmlab.models.weights.store import WeightStore
from llmlab.models.weights.uploader import Upload, Uploader
from llmlab.placement.devices import CPU, DISK
from llmlab.placement.memory import HOST

Chosen = Callable[[], list[int]]  # asked only if need be, since it waits for the device
_TAKE_WEIGHTS = frozenset(name for name, op in KERNEL_OPS.items() if op.places("weight"))


class WeightFeed:
    """A unit that streams to an accelerator is uploaded whole, while the unit before it runs.

    Its experts are not: the chosen ones are fetched for each op, once the router has run.
    """

    def __init__(
        self,
        units: Iterable[UnitProgram],
        store: WeightStore,
        resident: Mapping[Key, Tensor],
        uploader: Uploader,
        observer: Observer | None,
    ) -> None:
        self._store = store
        self._resident, self._uploader, self._observer = resident, uploader, observer
        self._queue = [u for u in units if u.device.streamed and u.device.compute != HOST]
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

    def get(self, unit: UnitProgram, role: str) -> Weight | None:
        param = self._store.held(unit).get(role)
        return None if param is None else param.weight(self._whole(unit, role, param), unit.dtype)

    def experts(self, unit: UnitProgram, role: str, chosen: Chosen) -> Weight | None:
        """A routed weight. If it is streamed, only the experts that `chosen` gives are fetched."""
        param = self._store.held(unit).get(role)
        return None if param is None else param.weight(self._some(unit, param, chosen), unit.dtype)

    def _whole(self, unit: UnitProgram, role: str, param: Param) -> Tensor:
        if param.routed:
            if (mapped := self._mapped(unit, param)) is not None:
                return mapped
            return self._some(unit, param, lambda: list(range(param.shape[0])))
        if self._uploaded:
            return self._uploaded[role]
        if unit.device.home is not None:
            return self._resident[Key.of(param, unit.device.home, unit.dtype)]
        start = time.perf_counter()
        weight = self._store.borrow(param, unit.dtype)
        if any(not b.kernel.ours for op, b in unit.bindings.items() if op in _TAKE_WEIGHTS):
            weight = weight.clone()  # a user's kernel might write to it, and the file is read-only
        if self._observer is not None:  # fault the pages in now, so that it counts as reading
            _page_in(weight)
            self._report(unit, time.perf_counter() - start, 0.0)
        return weight

    def _some(self, unit: UnitProgram, param: Param, chosen: Chosen) -> Tensor:
        device = unit.experts_device
        if not device.streamed:
            return self._resident[Key.of(param, device.compute, unit.dtype)]
        numbers, start = chosen(), time.perf_counter()
        into = param.held_shape, device.compute, param.held_dtype(unit.dtype)
        if device.home is not None:
            held = self._resident[Key.of(param, device.home, unit.dtype)]
            weight = gathered(held.__getitem__, numbers, *into, pinned=device.to_cuda)
            self._report(unit, 0.0, time.perf_counter() - start)
            return weight
        if (in_place := self._mapped(unit, param)) is None:
            weight = gathered(partial(self._store.expert, param), numbers, *into)
        else:
            weight = in_place
            for number in numbers if self._observer is not None else ():
                _page_in(weight[number])
        self._report(unit, time.perf_counter() - start, 0.0)
        return weight

    def stays_put(self, unit: UnitProgram) -> bool:
        """Whether the unit's weights are in host memory, at the same addresses in every pass."""
        routed = (param for param in self._store.held(unit).values() if param.routed)
        if unit.experts_device != CPU and any(self._mapped(unit, p) is None for p in routed):
            return False
        if unit.device != DISK:
            return unit.device == CPU
        borrow = partial(self._store.borrow, dtype=unit.dtype)
        params = (param for param in self._store.held(unit).values() if not param.routed)
        pairs = ((borrow(param), borrow(param)) for param in params)
        return all(first.data_ptr() == second.data_ptr() for first, second in pairs)

    def touch(self, unit: UnitProgram) -> None:
        """Read a unit's weights from disk now, so that the observer learns how long that takes.

        Its experts are left out, since it is not yet known which will be chosen.
        """
        for role, param in self._store.held(unit).items():
            if unit.device.home is None and not param.routed:
                self.get(unit, role)

    def rows(self, unit: UnitProgram, role: str, ids: Tensor) -> Tensor:
        param, home = self._store.held(unit)[role], unit.device.home
        if home is None:
            start = time.perf_counter()
            rows = self._store.rows(param, ids).to(unit.dtype)
            self._report(unit, time.perf_counter() - start, 0.0)
        else:
            table = param.weight(self._resident[Key.of(param, home, unit.dtype)], unit.dtype)
            rows = rows_of(table, home.send(ids).flatten()).view(*ids.shape, -1)
        return unit.device.compute.claim(unit.device.compute.send(rows))

    def close(self) -> None:
        if self._next is not None:
            wait([self._next])
        self._next, self._uploaded, self._resident = None, {}, {}

    def _mapped(self, unit: UnitProgram, param: Param) -> Tensor | None:
        """Experts that the kernel can read where they lie. Ours never look at unchosen ones."""
        if unit.experts_device != DISK or not unit.kernel("expert_linear").ours:
            return None
        return self._store.mapped_experts(param, unit.dtype)

    def _report(self, unit: UnitProgram, read_seconds: float, copy_seconds: float) -> None:
        if self._observer is not None:
            self._observer.fetched(unit.unit, read_seconds, copy_seconds)

    def _prefetch(self) -> None:
        self._next = None
        if self._queue:
            self._next = self._uploader.start(self._queue[0], self._store, self._resident)


def _page_in(weight: Tensor) -> None:
    weight.view(-1)[:: mmap.PAGESIZE // weight.itemsize].clone()
