"""One GGUF file. Floating-point tensors are mapped as they are, and quantised ones widened."""

import math
import sys
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.formats.mapped_file import FLOATS, MappedFile, Span
from llmlab.models.checkpoint.gguf.header import Listed, read_header

_CHUNK = 2**20  # values that are widened at once, which bounds the temporaries


@dataclass(frozen=True)
class Quantised(Span):
    """Each row is a whole number of blocks, which share a scale or several."""


class GgufFile(MappedFile):
    metadata: dict[str, Any]
    # What the converter added to each norm's weight, and what reading takes off again.
    norm_offset = 0.0

    def view(self, name: str, rows: Tensor | None = None) -> Tensor:
        span = self.entries[name]
        if not isinstance(span, Quantised):
            return self._as_trained(name, super().view(name, rows))
        offset, window = self._window(span)
        raw = window[span.start - offset : span.end - offset].view(*span.shape[:-1], -1)
        return self._as_trained(name, _widen(raw if rows is None else raw[rows], span))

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
        shifted = self.norm_offset and name.endswith("norm.weight")
        return tensor - self.norm_offset if shifted else tensor

    def _index(self, file: BinaryIO, size: int) -> dict[str, Span]:
        self.metadata, listed = read_header(file, size, self.path)
        spans = {name: self._span(name, each) for name, each in listed.items()}
        in_order = sorted(spans, key=lambda name: spans[name].start)
        for name, following in pairwise(in_order):
            if spans[name].end > spans[following].start:
                raise self._damaged(f"has a damaged header: {name} overlaps {following}")
        if spans and (end := spans[in_order[-1]].end) > size:
            raise self._damaged(f"is truncated: it has {size:,} of {end:,} bytes")
        return spans

    def _span(self, name: str, listed: Listed) -> Span:
        gguf, (shape, type_id, start) = _library(), listed
        kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == type_id), None)
        if kind is None or not (kind.name in FLOATS or _can_widen(kind.name)):
            raise self._damaged(
                f"stores {name} as {f'type {type_id}' if kind is None else kind.name}, which the "
                "installed gguf package cannot widen",
                "Upgrade it with `pip install -U gguf`, or take another quantisation",
            )
        values, n_bytes = gguf.GGML_QUANT_SIZES[kind]  # of a block
        if shape[-1] % values:
            raise self._damaged(f"has a damaged header: {name} is no whole number of blocks wide")
        end = start + math.prod(shape) // values * n_bytes
        if kind.name in FLOATS:
            return Span(shape, FLOATS[kind.name], kind.name, start, end)
        return Quantised(shape, torch.float32, kind.name, start, end)


class Outline(GgufFile):
    """The header of a file that has not been downloaded: enough to plan for it, or to refuse it."""

    def __init__(self, path: Path, start: BinaryIO) -> None:
        self.path = path
        self.entries = self._index(start, sys.maxsize)

    def read(self, name: str) -> Tensor:
        """Describing a model reads its rotary divisors, whose values a plan does not depend on."""
        return torch.ones(self.entries[name].shape, device="cpu")


def _widen(raw: Tensor, span: Span) -> Tensor:
    """Bytes `[..., bytes in a row]` as float32 `[..., width]`."""
    gguf, width = _library(), span.shape[-1]
    kind, rows = gguf.GGMLQuantizationType[span.stored_as], raw.reshape(-1, raw.shape[-1]).numpy()
    wide = torch.empty(len(rows), width, dtype=torch.float32, device="cpu")
    out, step = wide.numpy(), max(1, _CHUNK // width)
    with np.errstate(all="ignore"):  # a scale that is not finite is for a trace to report
        for first in range(0, len(rows), step):
            out[first : first + step] = gguf.dequantize(rows[first : first + step], kind)
    return wide.view(*raw.shape[:-1], width)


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
    try:
        import gguf
    except ImportError:
        raise CheckpointError(
            "Reading GGUF files takes the gguf package. Run `pip install gguf`, or install llmlab "
            "with its gguf extra."
        ) from None
    return gguf
