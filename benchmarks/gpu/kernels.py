"""Each GPU kernel beside PyTorch's own and a copy: `python -m benchmarks.gpu.kernels`.

The copy moves as many bytes as the kernel must read and write, so its time over the kernel's is the
share of copy bandwidth. That time is the device's alone. What Python takes to queue a call stands
beside it, since it is what counts for a small op.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.common import Table, arguments
from llmlab.kernels import registry
from llmlab.kernels.conformance.running import Trial
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.timing.benching import ready_calls
from llmlab.kernels.timing.clock import medians

ROUNDS = 30
FLUSH_BYTES = 2**30  # reading them keeps the GPU busy for longer than any call takes to queue
PYTORCHS = "PyTorch's SDPA"  # with no wrapper, and free to choose its kernel


def contestants(trial: Trial) -> dict[str, Callable[[], object]]:
    case, device, args = trial.case, trial.device, trial.inputs.args
    kernels = (registry.find(case.op, backend) for backend in registry.backends(case.op))
    runs = ready_calls(
        trial, [k for k in kernels if not k.refusal(device, trial.dtype, case.options)]
    )
    if case.op == "attention":
        options = {"is_causal": case.shape[2] > 1, "enable_gqa": bool(case.kv_heads)}
        qkv = (x.to(device) for x in args)
        runs[PYTORCHS] = partial(functional.scaled_dot_product_attention, *qkv, **options)
    moved = sum(arg.nbytes for arg in args if isinstance(arg, Tensor))
    moved += 0 if case.op == "copy" else args[0].nbytes
    source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device=device)
    runs["a copy"] = partial(torch.empty_like(source).copy_, source)
    return runs


def main() -> None:
    device = torch.device(arguments(__doc__).device)
    if device.type == "cuda":
        cases, rounds = [case for op in KERNEL_OPS.values() for case in op.timed_cases], ROUNDS
    else:
        every = (case for op in KERNEL_OPS.values() for case in op.cases)
        cases = list({case.op: case for case in every if case.quick and not case.options}.values())
        rounds = 1
    table = Table("op", "case, in float16", "kernel", "µs", "speed", "Python µs")
    for case in cases:
        runs = contestants(Trial(case, torch.float16, device))
        times = medians(runs, device, rounds=rounds, flush_bytes=FLUSH_BYTES)
        peer = PYTORCHS if case.op == "attention" and case.shape[2] > 1 else "a copy"
        for name, seconds in times.items():
            on_device, in_python = (1e6 * each for each in seconds)
            if name != peer:
                speed = f"{times[peer].device / seconds.device:.0%} of {peer}"
                table.row(case.op, case.name, name, f"{on_device:,.0f}", speed, f"{in_python:.0f}")


if __name__ == "__main__":
    main()
