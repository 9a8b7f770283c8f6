"""Copies a streamed unit's weights to its accelerator, on a thread and a stream of their own."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.models.architecture.layout import TABLES
from llmlab.models.architecture.param import Param
from llmlab.models.program.program import UnitProgram
from llmlab.models.weights.residency import Key
from llmlab.models.weights.store import WeightStore
from llmlab.placement import pinned


class Upload(NamedTuple):
    weights: dict[str, Tensor]  # by role
    read_seconds: float
    copy_seconds: float


class Uploader:
    """It serves every pass under one placement. Its thread starts when first needed."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "llmlab-prefetch")
        self._staging: Tensor | None = None  # pinned bytes for the largest unit on disk so far

    def start(
        self, unit: UnitProgram, store: WeightStore, resident: Mapping[Key, Tensor]
    ) -> Future[Upload]:
        return self._worker.submit(self._upload, unit, store, resident)

    def _upload(
        self, unit: UnitProgram, store: WeightStore, resident: Mapping[Key, Tensor]
    ) -> Upload:
        memory, home = unit.device.compute, unit.device.home
        params = {  # a pass fetches the others' rows and experts as it needs them
            role: param
            for role, param in store.held(unit).items()
            if role not in TABLES and not param.routed
        }
        start, reading, weights = time.perf_counter(), 0.0, {}
        rooms = self._rooms(params, unit.dtype) if home is None and unit.device.to_cuda else {}
        with memory.side_stream():
            for role, param in params.items():
                dtype, shape = param.held_dtype(unit.dtype), param.held_shape
                if home is None:
                    before, view = time.perf_counter(), store.view(param)
                    room = rooms[role] if rooms else view.new_empty(view.numel(), dtype=dtype)
                    source = room.view(view.shape).copy_(view).view(shape)
                    reading += time.perf_counter() - before
                else:
                    source = resident[Key.of(param, home, unit.dtype)]
                weights[role] = memory.empty(shape, dtype)
                weights[role].copy_(source, non_blocking=unit.device.to_cuda)
        return Upload(weights, reading, time.perf_counter() - start - reading)

    def _rooms(self, params: Mapping[str, Param], dtype: torch.dtype) -> dict[str, Tensor]:
        """A piece of the staging buffer for each weight, since CUDA must copy from pinned RAM."""
        dtypes = {role: param.held_dtype(dtype) for role, param in params.items()}
        dtypes = dict(sorted(dtypes.items(), key=lambda item: -item[1].itemsize))  # to align each
        sizes = [params[role].nbytes(dtype) for role in dtypes]
        if not (n_bytes := sum(sizes)):
            return {}
        if self._staging is None or len(self._staging) < n_bytes:
            self._staging = None  # the old one goes first
            self._staging = pinned.empty((n_bytes,), torch.uint8)
        pieces = zip(dtypes.items(), self._staging[:n_bytes].split(sizes), strict=True)
        return {role: piece.view(each) for (role, each), piece in pieces}
