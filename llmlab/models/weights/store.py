"""Where weights come from: the checkpoint's files, under whatever the user has set."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels import heap
from llmlab.kernels.formats.packed import Packed
from llmlab.models.architecture.param import Param, Params
from llmlab.models.checkpoint.formats.mapped_file import Span
from llmlab.models.checkpoint.formats.tensor_file import Scale, TensorFile
from llmlab.models.checkpoint.gguf.file import GgufFile
from llmlab.models.program.program import UnitProgram
from llmlab.models.weights import packing
from llmlab.models.weights.sharing import Checkpoint, Overlay
from llmlab.nodes import here
from llmlab.placement.memory import HOST, Memory

_MOST_REMEMBERED = 4096  # units, each under some formats


class WeightStore:
    """For a parameter with a `format`, the tensors that it gives are the packed bytes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.overlay = checkpoint, Overlay()
        self.params, self.shapes, self.spool = (
            checkpoint.params,
            checkpoint.shapes,
            checkpoint.spool,
        )
        self._files, self._distinct_files = checkpoint.used, checkpoint.distinct
        self._held: dict[object, tuple[Mapping[str, Param], dict[str, Param]]] = {}

    def with_overlay(self, overlay: Overlay) -> "WeightStore":
        """A copy, which later edits of this store do not reach."""
        store = copy.copy(self)
        store.overlay = overlay
        return store

    def _portable_(self) -> tuple[Any, ...]:
        usual = self.checkpoint.params
        other = {unit: own for unit, own in self.params.items() if own is not usual[unit]}
        return _on_node, (self.checkpoint, self.overlay, other)

    def held(self, unit: UnitProgram) -> Mapping[str, Param]:
        """A unit's parameters, in the formats that it holds them in."""
        own, key = self.params[unit.unit], (unit.unit, unit.formats, *self.overlay)
        if key not in self._held or self._held[key][0] is not own:
            if len(self._held) > _MOST_REMEMBERED:
                self._held.clear()
            self._held[key] = own, packing.held(own, unit.outline, unit.formats, self.overlay)
        return self._held[key][1]

    def verify(self) -> None:
        for file in self._distinct_files:
            file.verify()

    def unmap(self) -> None:
        for file in self._distinct_files:
            file.unmap()

    def read(self, name: str) -> Tensor:
        """A copy of a tensor as it is stored."""
        here.beat()
        return self.overlay[name].clone() if name in self.overlay else self._files[name].read(name)

    def scales_of(self, name: str, index: tuple[int, ...]) -> list[Scale]:
        """The stored scales of one element of a quantised tensor. Call `verify` first."""
        return [] if name in self.overlay else self._files[name].scales_of(name, index)

    def unedited_files(self) -> dict[str, TensorFile]:
        """The file of each tensor that the user has not set."""
        return {name: file for name, file in self._files.items() if name not in self.overlay}

    def load(self, param: Param, memory: Memory, dtype: torch.dtype) -> Tensor:
        """A parameter that `memory` owns, for a unit of `dtype`."""
        if param.format:
            return self._load_packed(param, memory)
        dtype = param.dtype_in(dtype)
        if param.scattered:
            whole = _room(memory, param.shape, dtype)
            for expert in range(len(whole)):
                whole[expert].copy_(self.load(param.of_expert(expert), HOST, dtype))
            return whole
        stored = self.read(param.name)
        view = param.view(stored)
        if memory == HOST and stored.dtype == dtype and view is stored:
            return stored if stored.shape == param.shape else stored.view(param.shape)
        return _room(memory, tuple(view.shape), dtype).copy_(view).view(param.shape)

    def view(self, param: Param) -> Tensor:
        """`param.view` of the stored tensor, without reading it. Call `verify` first.

        Experts that are stored one by one have to be copied side by side, and `expert` does not.
        """
        if param.format and not param.routed:
            return self._lasting(param, None)
        if param.format:
            return torch.stack([self._lasting(param, e) for e in range(param.shape[0])])
        if param.scattered:
            return torch.stack([self.view(param.of_expert(e)) for e in range(param.shape[0])])
        name = param.name
        return param.view(
            self.overlay[name] if name in self.overlay else self._files[name].view(name)
        )

    def borrow(self, param: Param, dtype: torch.dtype) -> Tensor:
        """A parameter for one use on the CPU, copied only where it must be."""
        if param.format:
            return self.view(param)
        view, dtype = self.view(param), param.dtype_in(dtype)
        # The BLAS's bits depend on alignment. Half-precision weights are widened before they
        # reach it, so those can stay where they are.
        in_place = view.is_contiguous() and (dtype.itemsize == 2 or view.data_ptr() % 64 == 0)
        if view.dtype != dtype or not in_place or param.name in self.overlay:
            view = heap.empty(view.shape, dtype).copy_(view)
        return view.view(param.shape)

    def expert(self, param: Param, number: int) -> Tensor:
        """One expert's values, in order. It reads no other expert. Call `verify` first."""
        if param.format:
            return self._lasting(param, number)
        if param.scattered:
            return self.view(param.of_expert(number))
        if param.name in self.overlay or self._is_mapped(param.name):
            return self.view(param)[number]
        return param.view(self._files[param.name].view(param.name, torch.tensor([number])))[0]

    def mapped_experts(self, param: Param, dtype: torch.dtype) -> Tensor | None:
        """All the experts where they lie in the file, if each could be used there as it is.

        They may have any alignment, and gaps between them. Call `verify` first.
        """
        if param.format:
            return self._mapped_packed(param)
        if param.scattered or param.name in self.overlay or not self._is_mapped(param.name):
            return None
        view, dtype = self.view(param), param.dtype_in(dtype)
        if view.dtype != dtype or not view[0].is_contiguous():
            return None
        return view.view(param.shape)

    def rows(self, param: Param, ids: Tensor) -> Tensor:
        """Rows of a table, `[*ids.shape, width]`. Call `verify` first."""
        if param.format and param.format != param.kept_format:
            table = Packed(param.format, param.shape, self.view(param))
            return table.rows(ids.flatten()).view(*ids.shape, -1)
        if param.name in self.overlay:
            return self.overlay[param.name][ids]
        return self._files[param.name].view(param.name, ids.flatten()).view(*ids.shape, -1)

    def _load_packed(self, param: Param, memory: Memory) -> Tensor:
        """A matrix at a time, so that a stack of experts is never widened whole."""
        files = {self._files[name] for name in param.names}
        for file in files:
            file.verify()
        whole = memory.empty(param.held_shape, torch.uint8)
        for matrix in range(len(whole)) if param.routed else [None]:
            (whole if matrix is None else whole[matrix]).copy_(self._packed(param, matrix))
        for file in files:  # its pages would count as the process's own
            file.unmap()
        return whole

    def _packed(self, param: Param, matrix: int | None) -> Tensor:
        """The bytes of a matrix, or of one of a stack: as they are stored, or else rounded."""
        here.beat()
        if matrix is not None and param.scattered:
            param, matrix = param.of_expert(matrix), None
        assert param.format is not None
        if param.format == param.kept_format:
            return param.cut(self._files[param.name].packed(param.name, matrix)).data
        plain = replace(param, format=None)
        values = self.view(plain) if matrix is None else self.expert(plain, matrix)
        return Packed.nearest(param.format, values.reshape(param.shape[-2:])).data

    def _lasting(self, param: Param, matrix: int | None) -> Tensor:
        """`_packed`, which has to round a weight only once."""
        edited = self.overlay and any(name in self.overlay for name in param.names)
        if param.format == param.kept_format or edited:
            return self._packed(param, matrix)
        return self.spool.get(param, matrix, partial(self._packed, param, matrix))

    def _mapped_packed(self, param: Param) -> Tensor | None:
        """Only GGUF's stacks lie in the file as they are held."""
        if param.scattered or param.format != param.kept_format or (param.part or (1,))[0] > 1:
            return None
        file = self._files[param.name]
        return param.cut(file.packed(param.name)).data if isinstance(file, GgufFile) else None

    def _is_mapped(self, name: str) -> bool:
        """Whether a view of the whole tensor reads none of it. A quantised one is unpacked."""
        entry = self._files[name].entries[name]
        return (
            type(entry) is Span
            and entry.dtype is not None
            and not entry.start % entry.dtype.itemsize
        )


def _on_node(checkpoint: Checkpoint, overlay: Overlay, other: Params) -> WeightStore:
    store = WeightStore(checkpoint)
    store.overlay, store.params = overlay, checkpoint.params | other
    return store


def _room(memory: Memory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In RAM it comes from NumPy, which asks for huge pages. Weights are read faster on those."""
    return heap.empty(shape, dtype) if memory == HOST else memory.empty(shape, dtype)
