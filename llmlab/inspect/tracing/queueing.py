"""Measures sites on an accelerator without waiting for it, and reads the results back at once."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmlab.inspect.records import stats
from llmlab.inspect.tracing.stacked import Stacked
from llmlab.kernels.triton import runtime, statistics
from llmlab.kernels.triton.statistics import ScoreMask
from llmlab.models.program.events import Batch, Call

_MOST_STAGED = 2**26  # bytes of pinned RAM in a pass. A larger copy dwarfs the wait that it costs


class _Queued(NamedTuple):
    """Some sites' results on their device, and what makes measurements of them once read."""

    places: list[int]  # of those sites among their unit's
    tensors: list[Tensor]
    finish: Callable[[Iterator[stats.Measurement]], stats.Measurement]


class Readback:
    """Results that are on their way. Nothing in them may be read before `wait`."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._queued: list[list[_Queued]] = []  # by unit
        self._staged: list[tuple[Tensor, Tensor]] = []  # a destination, and its pinned copy
        self._staged_bytes = 0

    def measure_calls(self, calls: Sequence[Call]) -> None:
        """Queue the measurement of one unit's sites. Their tensors may then be freed."""
        alike: dict[tuple[torch.device, int], list[int]] = {}  # a state has only one token
        for place, call in enumerate(calls):
            alike.setdefault((call.output.device, call.output.shape[-2]), []).append(place)
        self._queued.append([_queue(calls, places) for places in alike.values()])

    def copy(self, destination: Tensor, value: Tensor) -> Tensor:
        """Copy a value into RAM, and give `destination`. It is filled by the next `wait`."""
        if value.is_cuda and self._staged_bytes + value.nbytes <= _MOST_STAGED:
            # A copy straight into ordinary RAM would wait for the device.
            self._staged.append((destination, value.to("cpu", non_blocking=True)))
            self._staged_bytes += value.nbytes
            return destination
        return destination.copy_(value)

    def wait(self, batch: Batch) -> list[stats.Measurement]:
        """`[sites, 6, batch, tokens]` for each unit, in order. It waits once for each device.

        Where a site is not finite, its measurement shows that and nothing more. A state's is at
        the last token.
        """
        by_device: dict[torch.device, list[Tensor]] = {}
        for _, tensors, _ in chain.from_iterable(self._queued):
            by_device.setdefault(tensors[0].device, []).extend(tensors)
        arrays = {device: _read(tensors) for device, tensors in by_device.items()}
        for destination, staged in self._staged:
            destination.copy_(staged)
        results = []
        for parts in self._queued:
            n_sites = sum(len(part.places) for part in parts)
            results.append(whole := np.zeros((n_sites, 6, *batch.ids.shape), np.float32))
            for places, tensors, finish in parts:
                found = finish(arrays[tensors[0].device])
                whole[places, :, :, -found.shape[-1] :] = found
        if batch.idle is not None:
            for measurements in results:
                measurements[:, :, batch.idle.numpy()] = 0
        self.clear()
        return results


def _queue(calls: Sequence[Call], places: list[int]) -> _Queued:
    """The calls at these places have one device, and the same number of tokens."""
    calls = [calls[place] for place in places]
    usual = all(call.output.dtype in statistics.DTYPES for call in calls)
    if usual and not kernel_problem(calls[0].output.device):
        measured = statistics.measure([(call.output, _mask_of(call)) for call in calls])
        return _Queued(places, [measured], next)
    stacked = Stacked(calls)
    return _Queued(places, stacked.tensors, stacked.measurements)


def _read(tensors: list[Tensor]) -> Iterator[stats.Measurement]:
    """In one copy."""
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy()
    parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=int))
    return (part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True))


@cache
def kernel_problem(device: torch.device) -> str | None:
    """Why a trace on `device` must take its statistics with PyTorch's ops, which is slower."""
    if device.type != "cuda":
        return "Triton needs a CUDA GPU"
    if problem := runtime.unavailable(device, torch.float32):
        return f"the statistics kernel {problem}"
    try:
        problem = None if _kernel_is_right(device) else "it gave wrong values"
    except Exception as error:  # such as a machine without the C compiler that Triton calls
        problem = f"it raised {type(error).__name__}: {error}"
    if problem:
        problem = f"the statistics kernel failed its check on {device}: {problem}"
        warnings.warn(f"Traces will be slower, because {problem}", stacklevel=2)
    return problem


def _kernel_is_right(device: torch.device) -> bool:
    """A kernel that overlooked a NaN would give a false all-clear, so it is tried once."""
    x = torch.linspace(-7, 9, 2 * 3 * 701, dtype=torch.float32, device="cpu").view(1, 3, 2, 701)
    x[0, 2, 1, 700], x[0, 0, 1, 0] = torch.nan, -torch.inf
    values = [x.to(dtype) for dtype in statistics.DTYPES]
    got = statistics.measure([(value.to(device), None) for value in values]).cpu().numpy()
    wanted = np.stack([stats.measure(stats.Cells(value, None)) for value in values])
    return np.allclose(got[:, : stats.NAN], wanted[:, : stats.NAN]) and np.array_equal(
        got[:, stats.NAN :].sum(1), wanted[:, stats.NAN :].sum(1)
    )


def _mask_of(call: Call) -> ScoreMask | None:
    if call.site.axes != "scores":
        return None
    return ScoreMask(call.options["padding"], call.options["window"], call.site.holds != "qk")
