"""Each GPU kernel beside PyTorch's own and a copy: `python -m benchmarks.gpu.kernels`.

The copy moves as many bytes as the kernel must read and write, so its time over the kernel's is the
share of copy bandwidth. That time is the device's alone. What Python takes to queue a call stands
beside it, since it is what counts for a small op.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.common import Table, arguments
from llmlab.kernels import registry
from llmlab.kernels.conformance.inputs import make_inputs, place_inputs
from llmlab.kernels.contract.cases import Case
from llmlab.kernels.ops import KERNEL_OPS

ROUNDS = 30
PYTORCHS = "PyTorch's SDPA"  # with no wrapper, and free to choose its kernel


def microseconds(run: Callable[[], object], flush: Tensor) -> tuple[float, float]:
    """On the device, and in Python."""
    if not flush.is_cuda:
        start = time.perf_counter()
        run()
        return (1e6 * (time.perf_counter() - start),) * 2
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush.amax()  # empties the L2 cache, and keeps the GPU busy while Python prepares the launch
    before.record()
    start = time.perf_counter()
    run()
    queueing = time.perf_counter() - start
    after.record()
    after.synchronize()
    return 1e3 * before.elapsed_time(after), 1e6 * queueing


def contestants(
    case: Case, dtype: torch.dtype, device: torch.device
) -> dict[str, Callable[[], object]]:
    args, options = make_inputs(case, dtype)
    placed = place_inputs(case, args, device)
    args = [placed[index].tensor if index in placed else arg for index, arg in enumerate(args)]
    runs: dict[str, Callable[[], object]] = {}
    for backend in registry.backends(case.op):
        kernel = registry.find(case.op, backend)
        if not kernel.refusal(device, dtype, case.options):
            chosen = {name: value for name, value in options.items() if name in kernel.options}
            runs[backend] = partial(kernel.fn, *args, **chosen)
    if case.op == "attention":
        options = {"is_causal": case.shape[2] > 1, "enable_gqa": bool(case.kv_heads)}
        runs[PYTORCHS] = partial(functional.scaled_dot_product_attention, *args, **options)
    moved = sum(each.tensor.nbytes for each in placed.values())
    moved += 0 if case.op == "copy" else args[0].nbytes
    source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device=device)
    runs["a copy"] = partial(torch.empty_like(source).copy_, source)
    return runs


def medians(
    runs: dict[str, Callable[[], object]], flush: Tensor, rounds: int
) -> dict[str, tuple[float, float]]:
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for _ in range(rounds + 2):  # interleaved; the first two compile and warm up
        for name, run in runs.items():
            times[name].append(microseconds(run, flush))
    return {
        name: (statistics.median(t[0] for t in each[2:]), statistics.median(t[1] for t in each[2:]))
        for name, each in times.items()
    }


def main() -> None:
    device = torch.device(arguments(__doc__).device)
    if device.type == "cuda":
        cases, rounds = [case for op in KERNEL_OPS.values() for case in op.timed_cases], ROUNDS
        flush = torch.ones(2**29, dtype=torch.float16, device=device)
    else:
        every = (case for op in KERNEL_OPS.values() for case in op.cases)
        cases = list({case.op: case for case in every if case.quick and not case.options}.values())
        flush, rounds = torch.empty(1), 1
    table = Table("op", "case, in float16", "kernel", "µs", "speed", "Python µs")
    for case in cases:
        times = medians(contestants(case, torch.float16, device), flush, rounds)
        peer = PYTORCHS if case.op == "attention" and case.shape[2] > 1 else "a copy"
        for name, (on_device, in_python) in times.items():
            if name != peer:
                speed = f"{times[peer][0] / on_device:.0%} of {peer}"
                table.row(case.op, case.name, name, f"{on_device:,.0f}", speed, f"{in_python:.0f}")


if __name__ == "__main__":
    main()
