"""Measures sites on an accelerator without waiting for it, and reads the results back at once."""

import warnings
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from llmlab.inspect import stats
from llmlab.kernels.triton import runtime, statistics
from llmlab.kernels.triton.statistics import ScoreMask
from llmlab.models.events import Batch, Call, Summary

_MOST_STAGED = 2**26  # bytes of pinned RAM in a pass. A larger copy dwarfs the wait that it costs


class Readback:
    """Results that are on their way. Nothing in them may be read before `wait`."""

    def __init__(self) -> None:
        self._measured: list[Tensor] = []  # each [sites, 6, batch, tokens], on its device
        self._staged: list[tuple[Tensor, Tensor]] = []  # a destination, and its pinned copy
        self._staged_bytes = 0
        self._tables: dict[int, tuple[object, statistics.Table]] = {}  # of graphs, by first block

    def clear(self) -> None:
        self._measured, self._staged, self._staged_bytes = [], [], 0

    def measure_calls(self, calls: Sequence[Call], batch: Batch) -> None:
        """Queue the measurement of one unit's sites. Their tensors may then be freed."""
        usual = all(call.output.dtype in statistics.DTYPES for call in calls)
        if usual and not kernel_problem(calls[0].output.device):
            table = statistics.Table([(call.output, _mask_of(call)) for call in calls])
            self._measured.append(table.measure())
        else:
            self._measure_plainly([stats.cells_of(c.output, c, batch, wait=False) for c in calls])

    def measure_stretch(self, summary: Summary) -> None:
        """The same for a graph's sites, whose buffers are the same at every step."""
        if kernel_problem(summary.values[0].device):
            by_head = (x if x.ndim == 4 else x[:, None] for x in summary.values)
            self._measure_plainly([stats.Cells(x, None) for x in by_head])
            return
        first = int(summary.sites[0].unit)
        if self._tables.get(first, (None,))[0] is not summary.sites:
            table = statistics.Table([(value, None) for value in summary.values])
            self._tables[first] = summary.sites, table
        self._measured.append(self._tables[first][1].measure())

    def copy(self, destination: Tensor, value: Tensor) -> Tensor:
        """Copy a value into RAM, and give `destination`. It is filled by the next `wait`."""
        if value.is_cuda and self._staged_bytes + value.nbytes <= _MOST_STAGED:
            # A copy straight into ordinary RAM would wait for the device.
            self._staged.append((destination, value.to("cpu", non_blocking=True)))
            self._staged_bytes += value.nbytes
            return destination
        return destination.copy_(value)

    def wait(self, batch: Batch) -> list[stats.Measurement]:
        """The measurements, in the order that they were queued. It waits once for each device.

        They show whether a site has values that are not finite, but not of which kind.
        """
        by_device: dict[torch.device, list[Tensor]] = {}
        for measured in self._measured:
            by_device.setdefault(measured.device, []).append(measured)
        parts = {}
        for device, tensors in by_device.items():
            whole = torch.cat(tensors).cpu().numpy()
            if batch.idle is not None:
                whole[:, :, batch.idle.numpy()] = 0
            parts[device] = iter(np.split(whole, np.cumsum([len(each) for each in tensors])))
        for destination, staged in self._staged:
            destination.copy_(staged)
        results = [next(parts[measured.device]) for measured in self._measured]
        self.clear()
        return results

    def _measure_plainly(self, sites: Sequence[stats.Cells]) -> None:
        self._measured.append(torch.stack([stats.queue_measure(s, wait=False) for s in sites]))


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
        warnings.warn(f"Traces will be slow, because {problem}", stacklevel=2)
    return problem


def _kernel_is_right(device: torch.device) -> bool:
    """A kernel that overlooked a NaN would give a false all-clear, so it is tried once."""
    x = torch.linspace(-7, 9, 2 * 3 * 701, dtype=torch.float32, device="cpu").view(1, 3, 2, 701)
    x[0, 2, 1, 700], x[0, 0, 1, 0] = torch.nan, -torch.inf
    values = [x.to(dtype) for dtype in statistics.DTYPES]
    there = [value.to(device) for value in values]
    got = statistics.Table([(value, None) for value in there]).measure().cpu().numpy()
    wanted = np.stack([stats.measure(stats.Cells(value, None)) for value in values])
    return np.allclose(got[:, : stats.NAN], wanted[:, : stats.NAN]) and np.array_equal(
        got[:, stats.NAN :].sum(1), wanted[:, stats.NAN :].sum(1)
    )


def _mask_of(call: Call) -> ScoreMask | None:
    if call.site.axes != "scores":
        return None
    return ScoreMask(call.options["padding"], call.options["window"], call.site.local != "attn.qk")
