"""One safetensors file.

The header is parsed here because the `safetensors` package does not give a tensor's offset.
"""

import math
from typing import BinaryIO

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.formats.mapped_file import FLOATS, MappedFile, Span
from llmlab.models.files import parse_json

_LARGEST_HEADER = 100_000_000  # the format's own limit


class SafetensorsFile(MappedFile):
    def _index(self, file: BinaryIO, size: int) -> dict[str, Span]:
        length = self._header_length(file.read(8), size)
        header = parse_json(file.read(length), f"The header of {self.path}")
        header.pop("__metadata__", None)
        spans = {name: self._span(name, info, 8 + length, size) for name, info in header.items()}
        position = 8 + length  # the format allows no gap, no overlap and nothing at the end
        for name, span in sorted(spans.items(), key=lambda item: (item[1].start, item[1].end)):
            if span.start != position or span.end < span.start:
                raise self._damaged(f"is damaged: {name} does not start where the last tensor ends")
            position = span.end
        if position != size:
            raise self._damaged(f"is damaged: it has {size:,} bytes, and should have {position:,}")
        return spans

    def _header_length(self, start: bytes, size: int) -> int:
        """From the file's first eight bytes, which it does not count."""
        length = int.from_bytes(start, "little")
        if not 0 < length <= min(size - 8, _LARGEST_HEADER):
            raise self._damaged("is truncated or not a safetensors file")
        return length

    def _span(self, name: str, info: object, data_start: int, size: int) -> Span:
        match info:
            case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
                type(n) is int and n >= 0 for n in (*shape, start, end)
            ):
                dtype = FLOATS.get(code)
                span = Span(tuple(shape), dtype, code, data_start + start, data_start + end)
            case _:
                raise self._damaged(f"has a malformed entry for {name}")
        if span.end > size:
            raise self._damaged(f"is truncated: {name} ends at byte {span.end:,} of {size:,}")
        if dtype and span.end - span.start != math.prod(shape) * dtype.itemsize:
            raise self._damaged(f"gives {name} a size that does not match its shape")
        return span


def stored_types(start: bytes) -> dict[str, str]:
    """Each tensor's type, from the start of a file. Empty unless that has a whole header."""
    try:
        header = parse_json(start[8 : 8 + int.from_bytes(start[:8], "little")], "The header")
    except CheckpointError:
        return {}
    return {name: str(info.get("dtype")) for name, info in header.items() if isinstance(info, dict)}
