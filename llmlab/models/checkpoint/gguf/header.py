"""The metadata and the list of tensors at the start of a GGUF file.

It is parsed here rather than by the `gguf` package's `GGUFReader`, which is many times slower: that
reader makes several NumPy arrays for each token of the vocabulary, which takes seconds at every
load. It also trusts the lengths in a damaged header, and needs the whole file, whereas a plan for a
model on the hub downloads only the header.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from llmlab.errors import CheckpointError

MAGIC = b"GGUF"

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LARGEST_HEADER = 100_000_000
_MOST_ITEMS = 2**22  # in an array
_MOST_ENTRIES = 2**17  # keys, or tensors


class Listed(NamedTuple):
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    type_id: int
    start: int  # bytes from the start of the file


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Listed]
    alignment: int  # bytes; each tensor is padded to a multiple of it


def read_header(file: BinaryIO, size: int, path: Path) -> Header:
    if file.read(4) != MAGIC:
        raise CheckpointError(f"{path} does not start as a GGUF file does. Download it again.")
    reader = _Reader(file, size, path)
    version = reader.number("I")
    if version not in (2, 3):
        kind = "big-endian" if version and not version % 2**16 else f"of version {version}"
        raise CheckpointError(
            f"{path} is {kind}, and llmlab reads little-endian GGUF 2 and 3. Convert it again."
        )
    n_tensors, n_keys = reader.count(_MOST_ENTRIES, "tensors"), reader.count(_MOST_ENTRIES, "keys")
    metadata: dict[str, Any] = {}
    for _ in range(n_keys):
        key = reader.new_name(metadata)
        metadata[key] = reader.value(reader.number("I"), key)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise reader.damaged("general.alignment is no power of two")

    listed: dict[str, Listed] = {}
    for _ in range(n_tensors):
        name = reader.new_name(listed)
        if not 1 <= (n_axes := reader.number("I")) <= 4:
            raise reader.damaged(f"{name} has {n_axes:,} axes")
        *shape, type_id, offset = reader.unpack(f"{n_axes}QIQ")
        if offset % alignment or not all(shape):
            raise reader.damaged(f"{name} is misaligned or empty")
        listed[name] = Listed(tuple(shape[::-1]), type_id, offset)
    data = reader.position + -reader.position % alignment
    tensors = {name: each._replace(start=data + each.start) for name, each in listed.items()}
    return Header(metadata, tensors, alignment)


class _Reader:
    """Checks each length against the file before it allocates anything."""

    def __init__(self, file: BinaryIO, size: int, path: Path) -> None:
        self._file, self._size, self._path = file, size, path
        self.position = file.tell()

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._path} has a damaged header: {problem}. Download it again.")

    def take(self, length: int) -> bytes:
        self.position += length
        if self.position > _LARGEST_HEADER:
            raise self.damaged(f"it would take more than {_LARGEST_HEADER:,} bytes")
        data = self._file.read(length) if self.position <= self._size else b""
        if len(data) != length:
            raise CheckpointError(
                f"{self._path} is truncated: it ends within its header, at byte {self._size:,}. "
                "Download it again."
            )
        return data

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def number(self, code: str) -> Any:
        return self.unpack(code)[0]

    def count(self, most: int, what: str) -> int:
        if (count := int(self.number("Q"))) > most:
            raise self.damaged(f"it lists {count:,} {what}, and the limit is {most:,}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def new_name(self, seen: dict[str, Any]) -> str:
        name = self.string()
        if name in seen or not 0 < len(name) < 256:
            raise self.damaged(f"the name {name!r:.80} is repeated, empty or too long")
        return name

    def value(self, type_id: int, key: str) -> Any:
        if type_id == _STRING:
            return self.string()
        if type_id == _ARRAY:
            type_id, length = self.number("I"), self.count(_MOST_ITEMS, f"items in {key}")
            if type_id == _STRING:
                return [self.string() for _ in range(length)]
            return list(self.unpack(f"{length}{self._code(type_id, key)}"))
        number = self.number(code := self._code(type_id, key))
        # Undo the rounding to float32: the config's epsilon was 1e-5, not 9.9999997e-6.
        return float(np.format_float_scientific(np.float32(number))) if code == "f" else number

    def _code(self, type_id: int, key: str) -> str:
        if type_id not in _NUMBERS:
            raise self.damaged(f"{key} has the type {type_id}, which is no number or string")
        return _NUMBERS[type_id]
