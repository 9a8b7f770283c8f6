"""The base of every weights format: tensors by name, and a check that the file is unchanged."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from llmlab.errors import CheckpointError
from llmlab.kernels.formats.packed import Format, Packed
from llmlab.models.files import refuse_placeholder


@dataclass(frozen=True)
class Entry:
    """The shape and dtype that `TensorFile.read` will give for a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if it cannot be read as floating-point values
    stored_as: str  # the file's own name for its type


@dataclass(frozen=True)
class Malformed(Entry):
    """A quantised weight whose tensors cannot be put together."""

    problem: str


@dataclass(frozen=True)
class Scale:
    """One value of a stored tensor, by which some codes of a quantised weight are scaled."""

    name: str
    index: tuple[int, ...]
    value: float
    sound: bool  # it is finite, and no divisor of zero

    def __str__(self) -> str:
        return f"{self.name}{list(self.index) or ''}"


@dataclass(frozen=True)
class Stamp:
    """Two processes that get equal stamps see the very same file, as on a shared file system."""

    size: int
    inode: int | None = None  # this and the times are None for a file that is not downloaded
    modified_ns: int | None = None
    changed_ns: int | None = None  # the file system sets this at every write, and no tool copies it


class TensorFile(ABC):
    """A format implements `_index` and `_read`, and overrides `view` if it can be mapped."""

    _hashed: tuple[Stamp, str] | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            status = os.fstat(file.fileno())
            self._identity = identity(status)
            refuse_placeholder(path, file.read(100))
            file.seek(0)
            self.entries = self._index(file, status.st_size)

    @property
    def shards(self) -> tuple["TensorFile", ...]:
        """The files that hold its bytes. `fetch`, `stamp` and `sha256` are for those."""
        return (self,)

    def fetch(self) -> None:  # noqa: B027  (most files are on disk before they are opened)
        """Download the file now, if it would be downloaded at its first read."""

    def stamp(self) -> Stamp:
        self.verify()
        with self._open() as file:  # opening makes NFS ask its server for the times
            status = os.fstat(file.fileno())
        return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

    def sha256(self) -> str:
        """Of all the file's bytes. They are read again only if its stamp has changed."""
        stamp = self.stamp()
        if self._hashed is None or self._hashed[0] != stamp:
            with self._open() as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
            self.verify()
            self._hashed = stamp, digest
        return self._hashed[1]

    def verify(self) -> None:
        """Raise unless this is still the file that was opened."""
        try:
            same = identity(self.path.stat()) == self._identity
        except OSError:
            same = False
        if not same:
            raise CheckpointError(
                f"{self.path} has been changed, replaced or removed since it was loaded. Load the "
                "model again."
            )

    def read(self, name: str) -> Tensor:
        """A contiguous tensor in memory of its own."""
        self.verify()
        with self._open() as file:
            tensor = self._read(file, name)
        self.verify()
        return tensor

    def view(self, name: str, rows: Tensor | None = None) -> Tensor:
        """A tensor, or some of its rows, for one use. Call `verify` first.

        It may have any strides, and may lie in a mapping of the file.
        """
        tensor = self.read(name)
        return tensor if rows is None else tensor[rows]

    def peek(self, name: str) -> Tensor:
        """`read` of a small tensor, which does not download a file that is still on the hub."""
        return self.read(name)

    def pieces(self, name: str, n_rows: int) -> Iterator[Tensor]:
        """`view` of a matrix, `n_rows` at a time. Like `peek`, it does not download the file."""
        yield from self.view(name).split(n_rows)

    def format_of(self, name: str) -> Format | None:
        """Of a quantised tensor that `packed` can give. `read` and `view` give it widened."""
        return None

    def packed(self, name: str, matrix: int | None = None) -> Packed:
        """A quantised tensor, or one matrix of a stack, for one use. Call `verify` first.

        Its bytes may lie in a mapping of the file.
        """
        raise NotImplementedError

    def turn(self, name: str) -> None:  # noqa: B027  (an ordinary tensor is read as it lies)
        """Says that a matrix is `[in, out]` when plain. If quantised, it is given `[out, in]`."""

    def scales_of(self, name: str, index: tuple[int, ...]) -> list[Scale]:
        """Those of one element, if they are stored in tensors of their own. Call `verify` first."""
        return []

    def unmap(self) -> None:  # noqa: B027  (a format that maps nothing has nothing to do)
        """Release the memory mappings that `view` made."""

    @abstractmethod
    def _index(self, file: BinaryIO, size: int) -> Mapping[str, Entry]:
        """Every tensor, checked to lie within the file's `size` bytes. Reads no tensor's values."""

    @abstractmethod
    def _read(self, file: BinaryIO, name: str) -> Tensor:
        """A contiguous tensor in memory of its own, with its entry's shape and dtype."""

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _damaged(self, problem: str, advice: str = "Download it again") -> CheckpointError:
        return CheckpointError(f"{self.path} {problem}. {advice}.")


def identity(status: os.stat_result) -> tuple[int, int, int]:
    """What `TensorFile.verify` compares."""
    return status.st_size, status.st_mtime_ns, status.st_ino
