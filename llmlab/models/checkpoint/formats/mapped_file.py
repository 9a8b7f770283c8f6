"""A file whose tensors are stored uncompressed, so that they can be memory-mapped.

A tensor that is placed on a device is read into its own memory. One on `"disk"` is a view of the
mapped file. The mapping is read-only and PyTorch does not know that, so writing to a view would
crash the process.
"""

import mmap
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from llmlab.kernels import heap
from llmlab.models.checkpoint.formats.tensor_file import Entry, TensorFile

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WINDOW = 2**30  # bytes mapped at a time


@dataclass(frozen=True)
class Span(Entry):
    """A tensor whose elements are all within these bytes of the file."""

    start: int
    end: int
    strides: tuple[int, ...] | None = None  # in elements; None if it is contiguous


class MappedFile(TensorFile):
    entries: Mapping[str, Span]

    def __init__(self, path: Path) -> None:
        self._windows: dict[int, tuple[int, Tensor]] = {}
        super().__init__(path)

    def view(self, name: str, rows: Tensor | None = None) -> Tensor:
        return self._view(self.entries[name], rows)

    def view_as(self, name: str, dtype: torch.dtype) -> Tensor:
        """`view` of a tensor whose entry has no dtype, such as the codes of a quantised weight."""
        return self._view(replace(self.entries[name], dtype=dtype), None)

    def peek_as(self, name: str, dtype: torch.dtype) -> Tensor:
        """`view_as` of a small tensor. Like `peek`, it does not download the file."""
        return self.view_as(name, dtype)

    def _view(self, span: Span, rows: Tensor | None) -> Tensor:
        assert span.dtype is not None
        offset, window = self._window(span)
        raw = window[span.start - offset : span.end - offset]
        if rows is not None and span.strides is None:
            return raw.view(span.shape[0], -1)[rows].view(span.dtype).view(-1, *span.shape[1:])
        if span.start % span.dtype.itemsize:  # a header of odd length misaligns every element
            raw = raw.clone()
        tensor = _shaped(raw.view(span.dtype), span)
        return tensor if rows is None else tensor[rows].contiguous()

    def unmap(self) -> None:
        self._windows.clear()

    @abstractmethod
    def _index(self, file: BinaryIO, size: int) -> Mapping[str, Span]: ...

    def _read(self, file: BinaryIO, name: str) -> Tensor:
        span = self.entries[name]
        assert span.dtype is not None
        length = (span.end - span.start) // span.dtype.itemsize
        tensor = heap.empty(span.shape if span.strides is None else (length,), span.dtype)
        file.seek(span.start)
        file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return tensor if span.strides is None else _shaped(tensor, span).contiguous()

    def _window(self, span: Span) -> tuple[int, Tensor]:
        """The mapping that covers `span`, and its offset in the file.

        Tensors that start in the same gibibyte of the file share a mapping.
        """
        index = span.start // _WINDOW
        if index not in self._windows:
            offset = index * _WINDOW
            end = max(s.end for s in self.entries.values() if s.start // _WINDOW == index)
            # Read-only, because Windows counts a copy-on-write map against RAM and the page file.
            with self._open() as file:
                mapped = mmap.mmap(
                    file.fileno(), end - offset, access=mmap.ACCESS_READ, offset=offset
                )
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given buffer is not writable")
                self._windows[index] = offset, torch.frombuffer(mapped, dtype=torch.uint8)
        return self._windows[index]


def _shaped(elements: Tensor, span: Span) -> Tensor:
    if span.strides is None:
        return elements.view(span.shape)
    return elements.as_strided(span.shape, span.strides)
