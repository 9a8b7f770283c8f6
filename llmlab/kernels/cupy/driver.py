"""The only module that touches CuPy or a GPU."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from llmlab.kernels.cupy import sources
from llmlab.kernels.requirements import import_problem


class _Stream(NamedTuple):
    """A torch stream, under the CUDA stream protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    extra = "cuda13" if (torch.version.cuda or "").startswith("13") else "cuda"
    if device.type != "cuda" or torch.version.hip:
        missing = import_problem("cupy", extra, look_only=True)
        return "runs only on an NVIDIA GPU" + (f", and {missing}" if missing else "")
    return import_problem("cupy", extra)


def launch(
    file: str, name: str, device: torch.device, blocks: int, threads: int, args: list[np.generic]
) -> None:
    """On the tensors' device and torch's current stream, to keep in order with torch."""
    import cupy

    handle = torch.cuda.current_stream(device).cuda_stream
    with cupy.cuda.Device(device.index), _stream(device.index, handle):
        _function(file, name, device.index)((blocks,), (threads,), tuple(args))


@cache
def _stream(device_index: int, handle: int) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(_Stream(handle))


@cache
def _function(file: str, name: str, device_index: int) -> Any:
    return _module(file, device_index).get_function(name)


@cache
def _module(file: str, device_index: int) -> Any:
    import cupy

    return cupy.RawModule(
        code=sources.source(file), options=sources.OPTIONS, name_expressions=sources.variants(file)
    )
