"""One GGUF file. Its tensors are mapped. Quantised ones are given packed, or widened to float32."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Format, Packed
from llmlab.models.checkpoint.formats.mapped_file import FLOATS, MappedFile, Span
from llmlab.models.checkpoint.gguf.header import Listed, read_header

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Quantised(Span):
    """A quantised tensor. Each row is a whole number of blocks, each with its own scales."""


class GgufFile(MappedFile):
    metadata: dict[str, Any]
    entries: dict[str, Span]

    def __init__(self, path: Path) -> None:
        # By tensor, what undoes the converter's changes to it. See `restoring.py`.
        self.steps: dict[str, list[Step]] = {}
        super().__init__(path)

    def reshape(self, name: str, shape: tuple[int, ...]) -> None:
        """Read a tensor in this shape from now on. A quantised one must keep its rows."""
        span = self.entries[name]
        if not isinstance(span, Quantised) or span.shape[-1] == shape[-1]:
            self.entries[name] = replace(span, shape=shape)

    def view(self, name: str, rows: Tensor | None = None) -> Tensor:
        """`rows` index the first axis, which is the experts in a stack. Only those are widened."""
        span = self.entries[name]
        if rows is not None and name in self.steps:  # a step may move rows
            return self.view(name)[rows]
        if not isinstance(span, Quantised):
            return self._as_trained(name, super().view(name, rows))
        offset, window = self._window(span)
        raw = window[span.start - offset : span.end - offset].view(*span.shape[:-1], -1)
        return self._as_trained(name, _widen(raw if rows is None else raw[rows], span))

    def format_of(self, name: str) -> Format | None:
        """A tensor that the converter changed in some way has to be widened to undo that."""
        span = self.entries[name]
        as_it_is = (
            isinstance(span, Quantised) and len(span.shape) in (2, 3) and name not in self.steps
        )
        return Blocks(span.stored_as.lower()) if as_it_is else None

    def packed(self, name: str, matrix: int | None = None) -> Packed:
        span = self.entries[name]
        offset, window = self._window(span)
        raw = window[span.start - offset : span.end - offset].view(*span.shape[:-2], -1)
        whole = Packed(Blocks(span.stored_as.lower()), span.shape, raw)
        return whole if matrix is None else whole[matrix]

    def _read(self, file: BinaryIO, name: str) -> Tensor:
        span = self.entries[name]
        if not isinstance(span, Quantised):
            return self._as_trained(name, super()._read(file, name))
        raw = np.empty(span.end - span.start, np.uint8)
        file.seek(span.start)
        file.readinto(raw.data)  # type: ignore[attr-defined]
        wide = _widen(torch.from_numpy(raw).view(*span.shape[:-1], -1), span)
        return self._as_trained(name, wide)

    def _as_trained(self, name: str, tensor: Tensor) -> Tensor:
        for step in self.steps.get(name, ()):
            tensor = step(tensor)
        return tensor

    def _index(self, file: BinaryIO, size: int) -> dict[str, Span]:
        self.metadata, listed, alignment = read_header(file, size, self.path)
        spans = {name: self._span(name, each) for name, each in listed.items()}
        in_order = sorted(spans, key=lambda name: spans[name].start)
        for name, following in pairwise(in_order):
            if spans[name].end > spans[following].start:
                raise self._damaged(f"has a damaged header: {name} overlaps {following}")
        if spans:
            self._check_length(size, spans[in_order[-1]].end, alignment)
        return spans

    def _check_length(self, size: int, end: int, alignment: int) -> None:
        """The file must stop at `end`, where its last tensor does, or after that one's padding.

        GGUF has no checksum, so the length is the only sign that bytes were inserted or lost.
        """
        padded = end + -end % alignment
        if size < end:
            raise self._damaged(f"is truncated: it has {size:,} of {end:,} bytes")
        if size not in (end, padded):
            raise self._damaged(f"is damaged: it has {size:,} bytes, and should have {padded:,}")

    def _span(self, name: str, listed: Listed) -> Span:
        gguf, (shape, type_id, start) = _library(), listed
        kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == type_id), None)
        if kind is None or not (kind.name in FLOATS or _can_widen(kind.name)):
            raise self._damaged(
                f"stores {name} as {f'type {type_id}' if kind is None else kind.name}, which the "
                "installed gguf package cannot widen",
                "Upgrade it with `pip install -U gguf`, or take another quantisation",
            )
        values, n_bytes = gguf.GGML_QUANT_SIZES[kind]  # in one block
        if shape[-1] % values:
            raise self._damaged(f"has a damaged header: {name} is no whole number of blocks wide")
        end = start + math.prod(shape) // values * n_bytes
        if kind.name in FLOATS:
            return Span(shape, FLOATS[kind.name], kind.name, start, end)
        return Quantised(shape, torch.float32, kind.name, start, end)


class Outline(GgufFile):
    """The header of a file that has not been downloaded: enough to plan for it, or to refuse it."""

    def __init__(self, path: Path, start: BinaryIO) -> None:
        self.path, self.steps = path, {}
        self.entries = self._index(start, sys.maxsize)

    def _check_length(self, size: int, end: int, alignment: int) -> None:
        """The length is not known until the file is downloaded."""

    def read(self, name: str) -> Tensor:
        """Placeholder values. Only the rotary divisors are read, and a plan does not use them."""
        return torch.ones(self.entries[name].shape, device="cpu")


def _widen(raw: Tensor, span: Span) -> Tensor:
    """Bytes `[..., bytes in a row]` as float32 `[..., width]`."""
    shape = math.prod(raw.shape[:-1]), span.shape[-1]
    rows = Packed(Blocks(span.stored_as.lower()), shape, raw.reshape(-1))
    return rows.widened().view(*raw.shape[:-1], shape[1])


@cache
def _can_widen(name: str) -> bool:
    gguf = _library()
    kind = gguf.GGMLQuantizationType[name]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _library() -> Any:
    import gguf  # only now, since importing it takes a while

    return gguf
