"""Records the work that a function queues on a CUDA GPU, as a graph to replay."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

_one_at_a_time = threading.Lock()  # captures share a stream


def capture(device: torch.device, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Nothing runs yet. `work` must have run before, so that its kernels are compiled."""
    with _one_at_a_time, _no_collection(), torch.cuda.stream(_capture_stream(device)):
        try:
            return _capture(work)
        finally:
            # Graphs captured on one stream share a cuBLAS workspace, and PyTorch frees it with the
            # first that is destroyed, under the others (pytorch#193402). Destroying a spare graph
            # now makes the next one take a workspace of its own. This one's stays in its pool.
            _capture(lambda: torch.zeros(1, device=device)).reset()


def _capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")  # other threads may use CUDA meanwhile
    try:
        work()
    except BaseException:
        with suppress(RuntimeError):  # the first error says more
            graph.capture_end()
        raise
    graph.capture_end()
    return graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same 32 streams of each priority in turn. Few users ask for these."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting an old graph is a CUDA call that would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
