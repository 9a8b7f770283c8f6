"""One safetensors file.

The header is parsed here because the `safetensors` package does not give a tensor's offset. With
it, a tensor is either read into memory of its own or viewed in place, as its device demands.
"""

import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from llmlab.errors import CheckpointError
from llmlab.models.config import parse_json

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LARGEST_HEADER = 100_000_000  # the format's own limit
_WINDOW = 2**30  # Linux refuses a single private mapping that is larger than RAM


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    dtype_code: str
    start: int  # bytes from the start of the file
    end: int

    @property
    def dtype(self) -> torch.dtype | None:
        return _FLOATS.get(self.dtype_code)


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._windows: dict[int, tuple[int, Tensor]] = {}
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                self._identity = _identity(status)
                head = file.read(8)
                length = int.from_bytes(head, "little")
                if head == b"version ":
                    raise self._damaged("is a Git LFS pointer", "Run `git lfs pull`")
                if len(head) < 8 or not 0 < length <= min(status.st_size - 8, _LARGEST_HEADER):
                    raise self._damaged("is empty, truncated or not a safetensors file")
                header = parse_json(file.read(length), f"The header of {path}")
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
        header.pop("__metadata__", None)
        self.entries = {
            name: self._entry(name, info, 8 + length, status.st_size)
            for name, info in header.items()
        }

    def verify(self) -> None:
        """Raise unless this is still the file that was opened."""
        try:
            same = _identity(self.path.stat()) == self._identity
        except OSError:
            same = False
        if not same:
            raise CheckpointError(
                f"{self.path} has been changed, replaced or removed since it was loaded. Load the "
                "model again."
            )

    def read(self, name: str) -> Tensor:
        """A tensor in memory of its own."""
        entry = self.entries[name]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self.verify()
        with self.path.open("rb") as file:
            file.seek(entry.start)
            file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        self.verify()
        return tensor

    def view(self, name: str, rows: Tensor | None = None) -> Tensor:
        """A tensor, or some of its rows, through a mapping of the file. Call `verify` first."""
        entry = self.entries[name]
        assert entry.dtype is not None
        offset, window = self._window(entry)
        raw = window[entry.start - offset : entry.end - offset].view(entry.shape[0], -1)
        if rows is not None:
            raw = raw[rows]
        elif entry.start % entry.dtype.itemsize:  # an odd header length misaligns every element
            raw = raw.clone()
        return raw.view(entry.dtype).view(-1, *entry.shape[1:])

    def unmap(self) -> None:
        self._windows.clear()

    def _window(self, entry: Entry) -> tuple[int, Tensor]:
        """The bytes of all the tensors that start in the same gibibyte, and their offset."""
        index = entry.start // _WINDOW
        if index not in self._windows:
            offset = index * _WINDOW
            end = max(e.end for e in self.entries.values() if e.start // _WINDOW == index)
            with self.path.open("rb") as file:  # copy on write: no kernel can alter the file
                mapped = mmap.mmap(
                    file.fileno(), end - offset, access=mmap.ACCESS_COPY, offset=offset
                )
            self._windows[index] = offset, torch.frombuffer(mapped, dtype=torch.uint8)
        return self._windows[index]

    def _entry(self, name: str, info: object, data_start: int, size: int) -> Entry:
        match info:
            case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
                type(n) is int and n >= 0 for n in (*shape, start, end)
            ):
                entry = Entry(tuple(shape), code, data_start + start, data_start + end)
            case _:
                raise self._damaged(f"has a malformed entry for {name}")
        if entry.end > size:
            raise self._damaged(f"is truncated: {name} ends at byte {entry.end:,} of {size:,}")
        if entry.dtype and entry.end - entry.start != math.prod(shape) * entry.dtype.itemsize:
            raise self._damaged(f"gives {name} a size that does not match its shape")
        return entry

    def _damaged(self, problem: str, advice: str = "Download it again") -> CheckpointError:
        return CheckpointError(f"{self.path} {problem}. {advice}.")


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino
