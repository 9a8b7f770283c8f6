"""Timing and memory, as the benchmarks measure them."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Runs = Mapping[str, Callable[[], object]]


def medians(runs: Runs, rounds: int = 5) -> dict[str, float]:
    """Seconds. The runs are interleaved, after one round that warms everything up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def peak_growth(run: Callable[[], object]) -> int:
    """The most that resident memory rises during `run`, in bytes. It needs Linux and glibc."""

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    run()
    return status("VmHWM") - before
