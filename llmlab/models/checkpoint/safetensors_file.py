"""One safetensors file.

The header is parsed here because the `safetensors` package does not give a tensor's offset.
"""

import math
from typing import BinaryIO

import torch

from llmlab.models.checkpoint.mapped_file import MappedFile, Span
from llmlab.models.json_files import parse_json

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LARGEST_HEADER = 100_000_000  # the format's own limit


class SafetensorsFile(MappedFile):
    def _index(self, file: BinaryIO, size: int) -> dict[str, Span]:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(size - 8, _LARGEST_HEADER):
            raise self._damaged("is truncated or not a safetensors file")
        header = parse_json(file.read(length), f"The header of {self.path}")
        header.pop("__metadata__", None)
        return {name: self._span(name, info, 8 + length, size) for name, info in header.items()}

    def _span(self, name: str, info: object, data_start: int, size: int) -> Span:
        match info:
            case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
                type(n) is int and n >= 0 for n in (*shape, start, end)
            ):
                dtype = _FLOATS.get(code)
                span = Span(tuple(shape), dtype, code, data_start + start, data_start + end)
            case _:
                raise self._damaged(f"has a malformed entry for {name}")
        if span.end > size:
            raise self._damaged(f"is truncated: {name} ends at byte {span.end:,} of {size:,}")
        if dtype and span.end - span.start != math.prod(shape) * dtype.itemsize:
            raise self._damaged(f"gives {name} a size that does not match its shape")
        return span
