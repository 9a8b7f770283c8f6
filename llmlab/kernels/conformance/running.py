"""Runs one case through one kernel."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from llmlab import gpus
from llmlab.dtypes import dtype_name
from llmlab.kernels.conformance.accuracy import judge
from llmlab.kernels.conformance.buffers import GuardedAllocations, NoRoomError
from llmlab.kernels.conformance.inputs import make_inputs, place_inputs
from llmlab.kernels.contract.call import mismatch, same_bits
from llmlab.kernels.contract.cases import Case
from llmlab.kernels.modes import plain_torch
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import Kernel
from llmlab.kernels.taps import PlainTap

Outcome = Literal["passed", "failed", "not supported", "not run"]


@dataclass(frozen=True, repr=False)
class Result:
    """One case in one dtype. `error` is the worst row's, and `detail` says what is wrong."""

    op: str
    dtype: str
    case: str
    shape: tuple[int, ...]
    outcome: Outcome
    detail: str = ""
    error: float | None = None
    seconds: float | None = None

    def __repr__(self) -> str:
        words = f'{self.op} in {self.dtype}, case "{self.case}" {list(self.shape)}: {self.outcome}'
        return f"{words}: {self.detail}" if self.detail else words


class _Fault(Exception):
    pass


def run_case(kernel: Kernel, case: Case, dtype: torch.dtype, device: torch.device) -> Result:
    about = case.op, dtype_name(dtype), case.name, case.shape
    if refusal := kernel.refusal(device, dtype, case.options):
        return Result(*about, "not supported", f"{kernel.backend} {refusal}")
    try:
        with plain_torch():
            with torch.device("cpu"):  # whatever the default device is
                args, options = make_inputs(case, dtype)
            out, _ = _call(kernel, case, args, options, device)
            error, problem = judge(OPS[case.op], args, options, out)
            if problem:
                return Result(*about, "failed", problem, error)
            again, seconds = _call(kernel, case, args, options, device)
        if not same_bits(out, again):
            raise _Fault("a second call on the same inputs gave other bits")
    except NoRoomError as reason:
        return Result(*about, "not run", str(reason))
    except NotImplementedError as reason:
        return Result(*about, "not supported", f"{kernel.backend} raised {reason!r}")
    except _Fault as fault:
        return Result(*about, "failed", str(fault))
    return Result(*about, "passed", "", error, seconds)


def run_cases(
    cases: Iterable[tuple[Kernel, Case, torch.dtype]], device: torch.device
) -> Iterator[Result]:
    """A result for each case. If one leaves a GPU unusable, the rest say so and are not run."""
    lost = None
    for kernel, case, dtype in cases:
        if lost:
            yield Result(case.op, dtype_name(dtype), case.name, case.shape, "not run", lost)
            continue
        result = run_case(kernel, case, dtype, device)
        if result.outcome == "failed" and device.type != "cpu" and gpus.failure(device):
            lost = (
                f'{device} fails every call since the case "{case.name}" of {case.op} in '
                f"{result.dtype}. Restart Python, or the notebook's kernel"
            )
            result = replace(result, detail=f"{result.detail}. {lost}")
        yield result


def _call(
    kernel: Kernel, case: Case, args: list[Any], options: dict[str, Any], device: torch.device
) -> tuple[Tensor, float]:
    """The output on the CPU, and the seconds taken. It is called as a model would call it."""
    placed = place_inputs(case, args, device)
    given = [placed[index].tensor if index in placed else arg for index, arg in enumerate(args)]
    chosen = {
        name: value.to(device, copy=True) if isinstance(value, Tensor) else value
        for name, value in {**options, "tap": PlainTap()}.items()
        if name in kernel.options
    }
    start = time.perf_counter()
    try:
        with GuardedAllocations() as allocations:
            out = kernel.fn(*given, **chosen)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    except NotImplementedError:
        raise
    except Exception as error:
        words = str(error).partition("\nSearch for")[0]  # CUDA's errors go on with general advice
        raise _Fault(f"it raised {type(error).__name__}: {words}") from error
    seconds = time.perf_counter() - start

    op = OPS[case.op]
    like = given[op.output_index or 0]
    out = out if op.output_index is None else like
    if problem := mismatch(out, op.shape_for(args), like.dtype, like.device):
        raise _Fault(f"it returned {problem}")
    for index, guarded in placed.items():
        name = list(op.arguments)[index]
        if not guarded.intact():
            raise _Fault(f"it wrote outside {name}")
        if index != op.output_index and not same_bits(guarded.tensor.cpu(), args[index]):
            raise _Fault(f"it changed its input {name}")
    for name, value in chosen.items():
        if isinstance(value, Tensor) and not torch.equal(value.cpu(), options[name]):
            raise _Fault(f"it changed its option {name}")
    for guarded in allocations.made:
        if not guarded.intact():
            raise _Fault(
                f"it wrote outside a tensor of shape {list(guarded.tensor.shape)} that it made"
            )
    return out.detach().to("cpu", copy=True), seconds
