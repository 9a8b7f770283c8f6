"""Where weights come from: the checkpoint's files, under whatever the user has set."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llmlab.kernels import heap
from llmlab.models.architecture.param import Param, Params, stored_shapes
from llmlab.models.checkpoint.formats.mapped_file import Span
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.placement.memory import HOST, Memory


class WeightStore:
    def __init__(self, files: Mapping[str, TensorFile], params: Params) -> None:
        self.params = params
        self.shapes = stored_shapes(params)
        self.overlay: dict[str, Tensor] = {}
        self._files = {name: files[name] for name in self.shapes}
        self._distinct_files = set(self._files.values())

    def verify(self) -> None:
        for file in self._distinct_files:
            file.verify()

    def unmap(self) -> None:
        for file in self._distinct_files:
            file.unmap()

    def read(self, name: str) -> Tensor:
        """A copy of a tensor as it is stored."""
        return self.overlay[name].clone() if name in self.overlay else self._files[name].read(name)

    def load(self, param: Param, memory: Memory, dtype: torch.dtype) -> Tensor:
        """A parameter that `memory` owns, for a unit of `dtype`."""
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
        if param.scattered:
            return torch.stack([self.view(param.of_expert(e)) for e in range(param.shape[0])])
        name = param.name
        return param.view(
            self.overlay[name] if name in self.overlay else self._files[name].view(name)
        )

    def borrow(self, param: Param, dtype: torch.dtype) -> Tensor:
        """A parameter for one use on the CPU, copied only where it must be."""
        view, dtype = self.view(param), param.dtype_in(dtype)
        # The BLAS's bits depend on alignment. Half-precision weights are widened before they
        # reach it, so those can stay where they are.
        in_place = view.is_contiguous() and (dtype.itemsize == 2 or view.data_ptr() % 64 == 0)
        if view.dtype != dtype or not in_place or param.name in self.overlay:
            view = heap.empty(view.shape, dtype).copy_(view)
        return view.view(param.shape)

    def expert(self, param: Param, number: int) -> Tensor:
        """One expert's values, in order. It reads no other expert. Call `verify` first."""
        if param.scattered:
            return self.view(param.of_expert(number))
        if param.name in self.overlay or self._is_mapped(param.name):
            return self.view(param)[number]
        return param.view(self._files[param.name].view(param.name, torch.tensor([number])))[0]

    def mapped_experts(self, param: Param, dtype: torch.dtype) -> Tensor | None:
        """All the experts where they lie in the file, if each could be used there as it is.

        They may have any alignment, and gaps between them. Call `verify` first.
        """
        if param.scattered or param.name in self.overlay or not self._is_mapped(param.name):
            return None
        view, dtype = self.view(param), param.dtype_in(dtype)
        if view.dtype != dtype or not view[0].is_contiguous():
            return None
        return view.view(param.shape)

    def rows(self, param: Param, ids: Tensor) -> Tensor:
        """Rows of a table, `[*ids.shape, width]`. Call `verify` first."""
        if param.name in self.overlay:
            return self.overlay[param.name][ids]
        return self._files[param.name].view(param.name, ids.flatten()).view(*ids.shape, -1)

    def _is_mapped(self, name: str) -> bool:
        """Whether a view of the whole tensor reads none of it. A quantised one is unpacked."""
        entry = self._files[name].entries[name]
        return (
            type(entry) is Span
            and entry.dtype is not None
            and not entry.start % entry.dtype.itemsize
        )


def _room(memory: Memory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In RAM it comes from NumPy, which asks for huge pages. Weights are read faster on those."""
    return heap.empty(shape, dtype) if memory == HOST else memory.empty(shape, dtype)
