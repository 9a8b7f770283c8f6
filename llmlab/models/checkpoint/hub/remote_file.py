"""One file on the hub that is not downloaded: its size, its SHA-256, and any range of its bytes."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.hub.errors import explain
from llmlab.models.checkpoint.hub.repository import Repository

T = TypeVar("T")
R = TypeVar("R")

_SHA256 = re.compile(r"[0-9a-f]{64}")
_CONNECTIONS = 8


class RemoteFile:
    """At the repository's pinned commit. `path` is where a download will put it."""

    def __init__(self, repository: Repository, file: str) -> None:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        self._repository, self._file = repository, file
        self._url = hf_hub_url(repository.name, file, revision=repository.commit)
        self.path = repository.folder / file
        try:
            metadata = get_hf_file_metadata(self._url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            if metadata.size is None:
                raise ValueError("its answer gives no size")
        except Exception as error:  # the HTTP client's errors differ between hub versions
            raise self._failed(error) from error
        self.size, self._etag = metadata.size, metadata.etag or ""

    def sha256(self) -> str:
        """The ETag of a file in LFS or Xet is its SHA-256. Any other file's is Git's SHA-1."""
        if not _SHA256.fullmatch(self._etag):
            raise self._needs_download("gives no SHA-256 for")
        return self._etag

    def read(self, start: int, end: int) -> bytearray:
        """These bytes, which must lie within the file. Nothing is saved in the cache."""
        from huggingface_hub import constants
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_stream_backoff,
        )

        data, length = bytearray(), end - start
        if not length:
            return data
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            with http_stream_backoff(
                "GET",
                self._url,
                headers=build_hf_headers() | headers,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response:
                hf_raise_for_status(response)
                if start and response.status_code != 206:  # a mirror may send the whole file
                    raise self._needs_download("ignores range requests for")
                for chunk in response.iter_bytes():
                    data += chunk[: length - len(data)]
                    if len(data) == length and response.status_code != 206:
                        break  # which drops the connection; one that is read to its end is reused
            if len(data) < length:
                raise ValueError(f"its answer has {len(data):,} of {length:,} bytes")
        except CheckpointError:
            raise
        except Exception as error:
            raise self._failed(error) from error
        return data

    def download(self) -> None:
        self._repository.fetch(self._file)

    def _failed(self, error: Exception) -> CheckpointError:
        reason = explain(error, self._repository.name, self._repository.commit)
        return CheckpointError(f"Reading {self._file} on the hub failed. {reason}")

    def _needs_download(self, problem: str) -> CheckpointError:
        from huggingface_hub import constants

        name, commit = self._repository.name, self._repository.commit
        return CheckpointError(
            f"The hub at {constants.ENDPOINT} {problem} {self._file}. Download it with "
            f"`hf download {name} {self._file} --revision {commit}`, and load the model again."
        )


def concurrently(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For many small requests, whose time is all latency. The results are in order."""
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        return list(pool.map(request, items))
