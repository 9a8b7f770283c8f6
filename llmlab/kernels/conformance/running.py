"""Runs one case through one kernel, and says how it did."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import torch

from llmlab import gpus
from llmlab.dtypes import dtype_name
from llmlab.kernels.conformance.accuracy import judge, true_result
from llmlab.kernels.conformance.buffers import NoRoomError
from llmlab.kernels.conformance.calling import BrokenContract, GuardedCall
from llmlab.kernels.conformance.inputs import Inputs, make_inputs
from llmlab.kernels.contract.call import same_bits
from llmlab.kernels.contract.cases import Case
from llmlab.kernels.contract.recurrence import as_site
from llmlab.kernels.contract.rounding import Truth
from llmlab.kernels.modes import plain_torch
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import Kernel
from llmlab.kernels.triton.runtime import interpreting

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


class Trial:
    """One case in one dtype. Its inputs and true output are made once, for all kernels."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device) -> None:
        self.case, self.dtype, self.device = case, dtype, device

    @cached_property
    def inputs(self) -> Inputs:
        return self._make_inputs(0)

    @cached_property
    def _other_inputs(self) -> Inputs:
        return self._make_inputs(1)

    @cached_property
    def _true(self) -> dict[str, Truth]:
        return self._truths(self.inputs)

    def _truths(self, inputs: Inputs) -> dict[str, Truth]:
        op = OPS[self.case.op]
        with torch.device("cpu"):
            results = ["z", "state"] if op.state_shape else ["z"]
            return {each: true_result(op, inputs, self.dtype, each) for each in results}

    def _judge(self, kernel: Kernel, call: GuardedCall) -> tuple[float, str | None]:
        """Its output, and then a recurrent op's next state."""
        if kernel.rounds:  # it is meant to, so it is judged on the input as it rounds it
            true = self._truths(self.inputs._replace(args=[*kernel.rounded(self.inputs.args)]))
        else:
            true = self._true
        against = partial(judge, OPS[self.case.op], self.inputs.options, dtype=self.dtype)
        error, problem = against(call.output, true["z"])
        if problem or not call.states:
            return error, problem
        in_state, problem = against(as_site(call.states[0]), true["state"])
        return max(error, in_state), problem and f"in next_state, {problem}"

    def _make_inputs(self, variant: int) -> Inputs:
        with torch.device("cpu"):  # whatever the default device is
            return make_inputs(self.case, self.dtype, variant)

    def run(self, kernel: Kernel) -> Result:
        case = self.case
        result = partial(Result, case.op, dtype_name(self.dtype), case.name, case.shape)
        if refusal := kernel.refusal(self.device, self.dtype, case.options):
            return result("not supported", f"{kernel.backend} {refusal}")
        if case.format and not kernel.takes(case.format):
            return result("not supported", f"{kernel.backend} does not take {case.format.name}")
        if case.long and kernel.backend == "liger" and interpreting():  # one program for each row
            return result("not run", "liger takes minutes on long cases in Triton's interpreter")
        try:
            with plain_torch():
                first = GuardedCall(kernel, case, self.inputs, self.device)
                error, problem = self._judge(kernel, first)
                if problem:
                    return result("failed", problem, error)
                seconds = self._call_again(kernel, first)
        except NoRoomError as reason:
            return result("not run", str(reason))
        except NotImplementedError as reason:
            return result("not supported", f"{kernel.backend} raised {reason!r}")
        except BrokenContract as fault:
            return result("failed", str(fault))
        return result("passed", "", error, seconds)

    def _call_again(self, kernel: Kernel, first: GuardedCall) -> float:
        """Calls it while the earlier results are still held, as a model holds q, k and v.

        Gives the seconds of the last call, which has nothing left to compile.
        """
        held = [first]
        if not self.case.long:
            held.append(GuardedCall(kernel, self.case, self.inputs, self.device))
            if not same_bits(first.output, held[-1].output):
                raise BrokenContract("a second call on the same inputs gave other bits")
        last = GuardedCall(kernel, self.case, self._other_inputs, self.device)
        for call in held:
            call.require_untouched()
        return last.seconds


def run_case(kernel: Kernel, case: Case, dtype: torch.dtype, device: torch.device) -> Result:
    return Trial(case, dtype, device).run(kernel)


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
