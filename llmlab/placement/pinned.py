"""Page-locked RAM, from which CUDA can copy while it computes.

PyTorch's `pin_memory` rounds each block up to a power of two and keeps it once it is freed, so a
model's weights could lock twice their size for good. These blocks are exact, and are given back.
"""

import math
import mmap

import torch
from torch import Tensor

from llmlab import gpus
from llmlab.errors import OutOfMemoryError
from llmlab.sizes import format_size

_PORTABLE = 1  # cudaHostRegisterPortable: locked for every GPU


class _Pages(mmap.mmap):
    """Whole pages, shared with no other tensor. They are unlocked just before they are unmapped."""

    locked_at: int | None = None

    def lock(self, address: int) -> None:
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(address, len(self), _PORTABLE)):
            gpus.failure(torch.device("cuda"))  # or PyTorch would blame its next kernel for it
            raise OutOfMemoryError(
                f"CUDA could not lock {format_size(len(self))} more of RAM (error {code}). Stream "
                'fewer blocks from "cpu": those on "disk->cuda:N" lock one block at a time.'
            )
        self.locked_at, self._unlock = address, runtime.cudaHostUnregister

    def __del__(self) -> None:
        if self.locked_at is not None:
            self._unlock(self.locked_at)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Keep it until the copies from it have finished: nothing else waits for them."""
    pages = _Pages(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    tensor = torch.frombuffer(pages, dtype=dtype)
    pages.lock(tensor.data_ptr())
    return tensor.view(shape)
