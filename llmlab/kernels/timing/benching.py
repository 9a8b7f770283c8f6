"""`llmlab.kernels.bench`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from llmlab import gpus
from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.errors import LlmlabError, UnsupportedError, whole_number
from llmlab.kernels import registry
from llmlab.kernels.conformance.calling import options_for
from llmlab.kernels.conformance.checking import pick_device
from llmlab.kernels.conformance.inputs import place_inputs
from llmlab.kernels.conformance.running import Trial
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.modes import plain_torch
from llmlab.kernels.registry import Kernel
from llmlab.kernels.timing.clock import medians
from llmlab.kernels.timing.result import Benchmark, Timing
from llmlab.kernels.timing.well_known import well_known
from llmlab.kernels.timing.workloads import HasWorkloads, Workload, timed_cases

_ROUNDS, _BUDGET = 30, 0.5  # for each call: at most so many rounds, in about so many seconds
_MOST_TOKENS = 8192  # unfused attention, which every result is compared with, needs their square
_CPU_BACKENDS = ("eager", "sdpa", "numba")  # the others reach a CPU only in an interpreter


def bench(
    backend: str,
    op: str,
    *,
    model: HasWorkloads | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    tokens: int = 512,
) -> Benchmark:
    """Time a kernel beside the built-in ones, on a model's shapes, in prefill and decoding.

        llmlab.kernels.bench("mine", "rms_norm", model=model).table

    It takes the shapes, options, dtype and device of a loaded `model`. Without one, the shapes are
    SmolLM2-135M's, or those of another published model for an op that it lacks. Prefill is one
    prompt of `tokens`, and decoding is one token with as many keys. Each result is checked first,
    and a wrong one gets no time. A weight is packed as the model holds it; a kernel that does not
    take its format is timed with the widening that the model would do for it.
    """
    if isinstance(backend, str) and backend == registry.AUTO:
        raise LlmlabError(f"Name the backend to time: {', '.join(registry.backends(op))}.")
    kernel, workload = registry.find(op, backend), _workload(model, op)
    tokens = whole_number("tokens", tokens, 1, _MOST_TOKENS)
    asked = workload.dtype if dtype is None else parse_dtype(dtype)
    usual = [torch.float16, torch.float32, torch.bfloat16] if asked is None else [asked]
    where = pick_device(workload.device if device is None else device, [kernel], usual)
    if where.type == "cpu":
        usual.sort(key=lambda each: each != torch.float32)
    chosen = next((each for each in usual if not kernel.refusal(where, each, ())), usual[0])

    cases = list(timed_cases(op, workload, tokens, chosen))
    refusals = [kernel.refusal(where, chosen, case.options) for _, case in cases]
    if all(refusals):
        raise UnsupportedError(
            f"Cannot time {op} for {workload.model} in {dtype_name(chosen)} on {where}: {backend} "
            f"{refusals[0]}. Give another model, dtype or device.",
            op,
            f"{backend} {refusals[0]}",
        )
    peers = _built_in(op, where, chosen, packed=any(case.format for _, case in cases))
    kernels = [kernel, *(peer for peer in peers if peer is not kernel)]
    timings = (
        timing
        for phase, case in cases
        for timing in _race(phase, Trial(case, chosen, where), kernels)
    )
    about = workload.model, dtype_name(chosen), str(where), tokens
    return Benchmark(backend, op, *about, tuple(timings))


def ready_calls(trial: Trial, kernels: Sequence[Kernel]) -> dict[str, Callable[[], object]]:
    """Each kernel's call, by backend, on one copy of the trial's inputs on its device."""
    args, options = trial.inputs
    placed = place_inputs(trial.case, args, trial.device)
    given = list(args)
    for index, guarded in placed.items():
        packed = isinstance(args[index], Packed)
        given[index] = replace(args[index], data=guarded.tensor) if packed else guarded.tensor
    return {
        k.backend: partial(k.fn, *given, **options_for(k, options, trial.device)) for k in kernels
    }


def _workload(model: object, op: str) -> Workload:
    if model is None:
        return well_known(op)
    if not isinstance(model, HasWorkloads) or isinstance(model, type):
        raise LlmlabError(f"model must come from llmlab.load or llmlab.tiny, not be {model!r:.80}.")
    workload = model._workload_(op)
    if not workload.usages:
        raise LlmlabError(
            f"{workload.model} does not run {op}. Leave out `model`, or give one that does."
        )
    return workload


def _built_in(op: str, device: torch.device, dtype: torch.dtype, *, packed: bool) -> list[Kernel]:
    ours = [*(registry.OURS if device.type == "cuda" else _CPU_BACKENDS)]
    if packed and registry.is_ours(registry.INT8):  # on other weights it is `numba`
        ours.append(registry.INT8)
    found = (registry.find(op, backend) for backend in registry.backends(op) if backend in ours)
    return [kernel for kernel in found if not kernel.refusal(device, dtype, ())]


def _race(phase: str, trial: Trial, kernels: Sequence[Kernel]) -> Iterator[Timing]:
    """Checks every kernel on one call, and then times those that were right."""
    results, format = {}, trial.case.format
    widened = {kernel.backend for kernel in kernels if format and not kernel.takes(format)}
    kernels = [_widening(kernel) if kernel.backend in widened else kernel for kernel in kernels]
    for kernel in kernels:
        result = results[kernel.backend] = trial.run(kernel)
        if result.outcome == "failed" and trial.device.type != "cpu" and gpus.failure(trial.device):
            raise LlmlabError(
                f"{trial.device} fails every call since {kernel.backend} ran {result}. Restart "
                "Python, or the notebook's kernel."
            )
    right = [kernel for kernel in kernels if results[kernel.backend].outcome == "passed"]
    with plain_torch():
        times = medians(ready_calls(trial, right), trial.device, rounds=_ROUNDS, budget=_BUDGET)
    seconds = {backend: each.device for backend, each in times.items()}
    for backend, result in results.items():
        own = seconds.get(backend)
        speedup = seconds["eager"] / own if own and "eager" in seconds else None
        about = phase, result.case, result.shape, backend
        note = "its time includes widening the weight" if own and backend in widened else ""
        yield Timing(*about, own, speedup, result.outcome, result.detail or note)


def _widening(kernel: Kernel) -> Kernel:
    def fn(*args: object, **options: object) -> object:
        return kernel.fn(*kernel.readable(args), **options)

    return replace(kernel, fn=fn, formats=frozenset([registry.ANY_FORMAT]))
