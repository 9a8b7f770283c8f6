"""Each GPU kernel beside eager PyTorch, torch.compile and a copy: `python benchmarks/kernels.py`.

The copy moves as many bytes as the kernel must read and write, so its time over the kernel's is the
share of copy bandwidth. `--rehearse` runs small cases on the CPU, to try the script itself.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from llmlab.dtypes import parse_dtype
from llmlab.kernels import registry
from llmlab.kernels.conformance.cases import CASES, LARGE_CASES, Case
from llmlab.kernels.conformance.inputs import make_inputs, place_inputs

ROUNDS = 30
BANDWIDTH_TARGET, SDPA_TARGET = 0.8, 0.7


def milliseconds(run: Callable[[], object], flush: torch.Tensor) -> float:
    if not flush.is_cuda:
        start = time.perf_counter()
        run()
        return 1e3 * (time.perf_counter() - start)
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush.zero_()  # empties the L2 cache, and keeps the GPU busy while Python prepares the launch
    before.record()
    run()
    after.record()
    after.synchronize()
    return before.elapsed_time(after)


def time_case(case: Case, dtype: torch.dtype, flush: torch.Tensor, rounds: int) -> dict[str, float]:
    args, options = make_inputs(case, dtype)
    placed = place_inputs(case, args, flush.device)
    args = [placed[index].tensor if index in placed else arg for index, arg in enumerate(args)]
    runs: dict[str, Callable[[], object]] = {}
    for backend in registry.backends(case.op):
        kernel = registry.find(case.op, backend)
        if refusal := kernel.refusal(flush.device, dtype, case.options):
            print(f"| {case.op} | {case.name} | {backend} | {refusal} | | | |")
        else:
            chosen = {name: value for name, value in options.items() if name in kernel.options}
            runs[backend] = partial(kernel.fn, *args, **chosen)
    compiled = torch.compile(registry.get(case.op), dynamic=False)
    runs["torch.compile"] = partial(compiled, *args, **options)
    moved = sum(each.tensor.nbytes for each in placed.values())
    moved += 0 if case.op == "copy" else args[0].nbytes
    source = torch.zeros(moved // 2, dtype=torch.uint8, device=flush.device)
    runs["copy"] = partial(torch.empty_like(source).copy_, source)

    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 2):  # interleaved; the first two compile and warm up
        for name, run in runs.items():
            times[name].append(milliseconds(run, flush))
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def report(case: Case, medians: dict[str, float]) -> None:
    peer, target = ("sdpa", SDPA_TARGET) if case.op == "attention" else ("copy", BANDWIDTH_TARGET)
    for name, ms in medians.items():
        share = medians[peer] / ms
        verdict = ("met" if share >= target else "missed") if name in ("cupy", "triton") else ""
        print(
            f"| {case.op} | {case.name} | {name} | {ms:.3f} | {medians['eager'] / ms:.2f} | "
            f"{share:.0%} of {peer} | {verdict} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse:
        print("A rehearsal on the CPU. These times say nothing of a GPU.\n")
        cases = list({case.op: case for case in CASES if case.quick and not case.options}.values())
        flush, rounds = torch.empty(1), 1
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, {arguments.dtype}\n")
        cases, rounds = list(LARGE_CASES), ROUNDS
        flush = torch.empty(2**30, dtype=torch.uint8, device="cuda:0")
    else:
        raise SystemExit(
            "This benchmark needs a CUDA GPU. --rehearse tries the script without one."
        )
    print("| op | case | kernel | ms | × eager's speed | speed | target |\n" + "|---" * 7 + "|")
    with torch.no_grad():
        for case in cases:
            report(case, time_case(case, parse_dtype(arguments.dtype), flush, rounds))


if __name__ == "__main__":
    main()
