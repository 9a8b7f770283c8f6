"""Calls a unit's kernel once more, on copies, to test a suspicion."""

from typing import Any

from torch import Tensor

from llmlab.kernels.contract.call import OpCall, same_bits
from llmlab.kernels.modes import plain_torch
from llmlab.kernels.ops import OPS
from llmlab.kernels.taps import KeepingTap
from llmlab.models.forward.calling import call_kernel
from llmlab.models.program.program import UnitProgram


def run_again(unit: UnitProgram, call: OpCall) -> Tensor:
    """The call's result, on the CPU."""
    return _run(unit, call.mapped(unit.device.compute.take))


def writes_to_weights(unit: UnitProgram, call: OpCall) -> bool:
    """Whether the kernel changes a weight that it is given, in a way that PyTorch does not see."""
    copy = call.mapped(unit.device.compute.take)
    _run(unit, copy)
    weights = [(call.args[i], copy.args[i]) for i in OPS[call.op].places("weight")]
    return any(a is not None and not same_bits(a.cpu(), b.cpu()) for a, b in weights)


def _run(unit: UnitProgram, call: OpCall) -> Tensor:
    tap = KeepingTap()
    options: dict[str, Any] = {**call.options, "tap": tap}
    with plain_torch():
        out = call_kernel(unit.kernel(call.op), "a probe", unit.device.compute, call.args, options)
    return tap.found.get(call.result, out).cpu()
