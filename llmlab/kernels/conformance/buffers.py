"""Tensors in awkward layouts, with guard zones that show a stray read or write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from llmlab import gpus
from llmlab.kernels.contract.cases import Layout

_GUARD = 256  # elements, which keeps the alignment of the allocation
_NAN, _MARK = 0xFF, 0x5A  # a byte that makes NaN in every dtype, and one that does not


class NoRoomError(Exception):
    pass


@dataclass(frozen=True)
class Guarded:
    tensor: Tensor
    buffer: Tensor | None  # what lies around and between its elements
    fill: int

    def intact(self) -> bool:
        """Whether everything but the tensor's own elements is untouched."""
        if self.buffer is None:
            return True
        rest, t = self.buffer.clone(), self.tensor
        filler = torch.full((t.itemsize,), self.fill, dtype=torch.uint8, device=t.device)
        rest.as_strided(t.shape, t.stride(), t.storage_offset()).copy_(filler.view(t.dtype)[0])
        return bool((rest.view(torch.uint8) == self.fill).all())


def lay_out(
    values: Tensor, layout: Layout, device: torch.device, *, output: bool = False
) -> Guarded:
    """A copy of `values`. Around an input lies NaN, so that a stray read spoils the result."""
    strides = _strides(values.shape, layout)
    if layout == "far":
        guarded = Guarded(_far_apart(values, strides, device), None, 0)
    else:
        offset, fill = int(layout == "offset"), _MARK if output else _NAN
        guarded = _surround(values.shape, strides, offset, values.dtype, device, fill)
    guarded.tensor.copy_(values)
    return guarded


class GuardedAllocations(TorchFunctionMode):
    """While it is on, new tensors get guard zones too, and empty ones start as NaN."""

    _EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)
    _FILLED = (torch.zeros, torch.zeros_like, Tensor.new_zeros)

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Guarded] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        t = func(*args, **(kwargs or {}))
        if func not in self._EMPTY + self._FILLED or not t.is_floating_point() or not t.numel():
            return t
        if t.is_meta or t.requires_grad or (kwargs or {}).keys() & {"out", "pin_memory"}:
            return t
        self.made.append(_surround(t.shape, t.stride(), 0, t.dtype, t.device, _MARK))
        return self.made[-1].tensor.fill_(torch.nan if func in self._EMPTY else 0)


def _surround(
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
    fill: int,
) -> Guarded:
    size = 2 * _GUARD + offset + _span(shape, strides)
    buffer = torch.full((size * dtype.itemsize,), fill, dtype=torch.uint8, device=device).view(
        dtype
    )
    return Guarded(buffer.as_strided(shape, strides, _GUARD + offset), buffer, fill)


def _far_apart(values: Tensor, strides: Sequence[int], device: torch.device) -> Tensor:
    """With 2**31 elements in front, so that an offset that wraps reads nonsense and does not crash.

    On a CPU only the pages in use take up memory.
    """
    size = 2**31 + _span(values.shape, strides) + _GUARD
    needed = size * values.itemsize
    if device.type != "cpu" and (device.type != "cuda" or gpus.free_bytes(device) < 2 * needed):
        raise NoRoomError(f"needs {needed / 2**30:.0f} GiB to spare on {device}")
    try:
        buffer = torch.empty(size, dtype=values.dtype, device=device)
    except RuntimeError:
        raise NoRoomError(f"needs {needed / 2**30:.0f} GiB of address space") from None
    return buffer.as_strided(values.shape, strides, 2**31)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _strides(shape: Sequence[int], layout: Layout) -> list[int]:
    padded, order = list(shape), list(range(len(shape)))
    if layout == "rows":
        padded[-1] *= 3
    elif layout == "cache":
        padded[-2] += 5
    elif layout == "transposed":
        order[-3], order[-2] = order[-2], order[-3]
    strides, step = [0] * len(shape), 2 if layout == "columns" else 1
    for axis in reversed(order):
        strides[axis] = step
        step *= padded[axis]
    if layout == "far":
        strides[0] = 2**31 // (shape[0] - 1)
    return strides
