"""Times calls against each other, on a CPU or a GPU."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

FLUSH_BYTES = 2**28  # more than any GPU's L2 cache
_WARM_UPS, _FEWEST_ROUNDS = 2, 3


class Seconds(NamedTuple):
    """On CUDA, `python` is the time to queue the call. Elsewhere the two are the same."""

    device: float
    python: float


def medians(
    runs: Mapping[str, Callable[[], object]],
    device: torch.device,
    *,
    rounds: int,
    budget: float = float("inf"),
    flush_bytes: int | None = None,
) -> dict[str, Seconds]:
    """Each call's median over `rounds`, or over fewer once `budget` seconds have passed.

    The calls take turns, so that a change in the machine's load or clock rate affects all alike.
    """
    flush = None
    if device.type == "cuda":
        flush = torch.ones((flush_bytes or FLUSH_BYTES) // 4, dtype=torch.float32, device=device)
    for _ in range(_WARM_UPS):
        for run in runs.values():
            run()
    times: dict[str, list[Seconds]] = {name: [] for name in runs}
    deadline = time.perf_counter() + budget
    for done in range(rounds):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, run in runs.items():
            times[name].append(_by_wall(run, device) if flush is None else _by_events(run, flush))
    return {
        name: Seconds(*map(statistics.median, zip(*each, strict=True)))
        for name, each in times.items()
    }


def _by_wall(run: Callable[[], object], device: torch.device) -> Seconds:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    run()
    taken = now() - start
    return Seconds(taken, taken)


def _by_events(run: Callable[[], object], flush: Tensor) -> Seconds:
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(flush.device):
        stream = torch.cuda.current_stream(flush.device)
        flush.amax()  # empties the L2 cache, and keeps the GPU busy while Python queues the call
        before.record(stream)
        start = time.perf_counter()
        run()
        queueing = time.perf_counter() - start
        after.record(stream)
    after.synchronize()
    return Seconds(before.elapsed_time(after) / 1e3, queueing)
