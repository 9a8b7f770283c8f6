"""Host tensors that do not fragment the heap."""

import math

import numpy as np
import torch
from torch import Tensor


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Large tensors are aligned by hand. glibc often cannot reuse a freed block that it aligned
    itself, so a trace's many small records would make the heap grow by a tensor for each.
    """
    n_bytes = math.prod(shape) * dtype.itemsize
    if n_bytes < 2**15:
        return torch.empty(shape, dtype=dtype, device="cpu")
    raw = np.empty(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return torch.from_numpy(raw[start : start + n_bytes]).view(dtype).view(shape)
