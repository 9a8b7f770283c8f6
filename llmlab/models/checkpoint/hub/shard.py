"""A safetensors file that is opened from its header, and downloaded when a tensor is first read."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import torch
from torch import Tensor

from llmlab.kernels import heap
from llmlab.models.checkpoint.formats.safetensors_file import SafetensorsFile
from llmlab.models.checkpoint.formats.tensor_file import Stamp, identity
from llmlab.models.checkpoint.hub.remote_file import RemoteFile, concurrently
from llmlab.models.files import refuse_placeholder

_SMALL = 2**18  # bytes; enough for the `g_idx` of 65,536 columns


class OnDemandShard(SafetensorsFile):
    """Until it is fetched, the hub answers for it. From then on it is an ordinary file.

    A copy that another process puts in the cache meanwhile is not looked at before that either.
    """

    def __init__(self, remote: RemoteFile) -> None:
        self.path, self._remote, self._windows = remote.path, remote, {}
        self._fetched = False
        self._ahead: dict[str, bytearray] = {}  # see `_read_ahead`
        start = bytes(remote.read(0, min(8, remote.size)))
        refuse_placeholder(self.path, start)
        self._header = bytes(remote.read(0, 8 + self._header_length(start, remote.size)))
        self.entries = self._index(io.BytesIO(self._header), remote.size)

    def fetch(self) -> None:
        if self._fetched:
            return
        self._remote.download()
        with super()._open() as file:
            status, header = os.fstat(file.fileno()), file.read(len(self._header))
        advice = f"Delete {os.path.realpath(self.path)}, and load the model again"
        if header != self._header:
            raise self._damaged("does not have the header that the hub gave for it", advice)
        if status.st_size != self._remote.size:
            problem = f"has {status.st_size:,} bytes, and {self._remote.size:,} on the hub"
            raise self._damaged(problem, advice)
        self._identity = identity(status)
        self._fetched = True

    def stamp(self) -> Stamp:
        return super().stamp() if self._fetched else Stamp(self._remote.size)

    def sha256(self) -> str:
        return super().sha256() if self._fetched else self._remote.sha256()

    def verify(self) -> None:
        if self._fetched:  # a commit on the hub cannot change
            super().verify()

    def peek(self, name: str) -> Tensor:
        dtype = self.entries[name].dtype
        assert dtype is not None
        return super().peek(name) if self._fetched else self.peek_as(name, dtype)

    def peek_as(self, name: str, dtype: torch.dtype) -> Tensor:
        if self._fetched:
            return super().peek_as(name, dtype)
        if name not in self._ahead:
            self._read_ahead(name)
        return _tensor(self._ahead.pop(name), self.entries[name].shape, dtype)

    def pieces(self, name: str, n_rows: int) -> Iterator[Tensor]:
        if self._fetched:
            yield from super().pieces(name, n_rows)
            return
        span = self.entries[name]
        assert span.dtype is not None
        row = (span.end - span.start) // span.shape[0]
        for start in range(span.start, span.end, n_rows * row):
            data = self._remote.read(start, min(start + n_rows * row, span.end))
            yield _tensor(data, (len(data) // row, *span.shape[1:]), span.dtype)

    def _read_ahead(self, wanted: str) -> None:
        """Request a tensor, and all small ones whose names end as its does, such as in `g_idx`.

        A quantiser saves one for every module, and each will be peeked at in turn. Neighbours in
        the file share a request.
        """
        kind = wanted.rpartition(".")[2]
        names = {wanted} | {
            name
            for name, span in self.entries.items()
            if name.rpartition(".")[2] == kind and span.end - span.start <= _SMALL
        }
        runs: list[list[str]] = []
        for name in sorted(names, key=lambda name: self.entries[name].start):
            if not runs or self.entries[runs[-1][-1]].end != self.entries[name].start:
                runs.append([])
            runs[-1].append(name)

        def request(run: list[str]) -> None:
            first = self.entries[run[0]].start
            data = self._remote.read(first, self.entries[run[-1]].end)
            for name in run:
                span = self.entries[name]
                self._ahead[name] = data[span.start - first : span.end - first]

        concurrently(request, runs)

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """Every read and every mapping starts here."""
        self.fetch()
        with super()._open() as file:
            yield file


def _tensor(data: bytearray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = heap.empty(shape, dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = memoryview(data)
    return tensor
