"""Temporary files for weights that were quantised live and rest on disk.

Without them, such a weight would be rounded anew at every token.
"""

import math
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from llmlab.errors import OutOfMemoryError
from llmlab.models.architecture.param import Param


class Spool:
    def __init__(self) -> None:
        self._kept: dict[Param, tuple[Tensor, set[int | None]]] = {}  # with the matrices written

    def get(self, param: Param, matrix: int | None, pack: Callable[[], Tensor]) -> Tensor:
        """The bytes of a matrix, or of one of a stack. `pack` makes them at their first use."""
        if param not in self._kept:
            self._kept[param] = self._mapped(param.held_shape), set()
        whole, written = self._kept[param]
        room = whole if matrix is None else whole[matrix]
        if matrix not in written:
            room.copy_(pack())
            written.add(matrix)
        return room

    def keep_only(self, params: Collection[Param]) -> None:
        self._kept = {param: kept for param, kept in self._kept.items() if param in params}

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="llmlab-packed-", ignore_cleanup_errors=True)

    def _mapped(self, shape: tuple[int, ...]) -> Tensor:
        """The file is filled first, since writing to a mapping on a full disk ends the process."""
        size = math.prod(shape)
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder.name, delete=False) as file:
                for start in range(0, size, 2**24):
                    file.write(bytes(min(2**24, size - start)))
        except OSError as error:
            raise OutOfMemoryError(
                f"Cannot keep a quantised weight in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a folder with more room, or move those blocks off the disk."
            ) from None
        mapped = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8, device="cpu")
        with suppress(PermissionError):  # Windows keeps a mapped file until the folder is removed
            Path(file.name).unlink()
        return mapped.view(shape)
