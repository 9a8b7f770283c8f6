"""Calls a unit's kernel once more, on copies, to test a suspicion."""

from typing import Any

from torch import Tensor

from llmlab.inspect.judging.opcall import states_left, with_room_for_state
from llmlab.kernels.contract.call import OpCall, same_bits
from llmlab.kernels.formats.packed import Packed, Weight
from llmlab.kernels.modes import plain_torch
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import Kernel
from llmlab.kernels.taps import KeepingTap
from llmlab.models.architecture.sites import Site
from llmlab.models.forward.calling import call_kernel
from llmlab.models.program.program import UnitProgram


def run_again(unit: UnitProgram, site: Site, call: OpCall) -> Tensor:
    """The result of a call that is made at `site`, on the CPU."""
    return _run(unit, site, call.mapped(unit.device_of(site).compute.take))


def writes_to_weights(unit: UnitProgram, site: Site, call: OpCall) -> bool:
    """Whether the kernel changes a weight that it is given, in a way that PyTorch does not see."""
    copy = call.mapped(unit.device_of(site).compute.take)
    _run(unit, site, copy)
    places = OPS[call.op].places("weight")
    weights = [(as_held(call.args[i]), as_held(copy.args[i])) for i in places]
    return any(a is not None and not same_bits(a.cpu(), b.cpu()) for a, b in weights)


def as_held(weight: Weight) -> Tensor:
    """The tensor in memory, which has bytes if the weight is packed."""
    return weight.data if isinstance(weight, Packed) else weight


def kernel_of(unit: UnitProgram, site: Site, call: OpCall) -> Kernel:
    """The call behind a site may be of another op, as attention's is behind its pattern."""
    return unit.kernel_at(site) if call.op == site.op else unit.kernel(call.op)


def _run(unit: UnitProgram, site: Site, call: OpCall) -> Tensor:
    tap, memory = KeepingTap(), unit.device_of(site).compute
    call = with_room_for_state(call, memory.take)
    options: dict[str, Any] = {**call.options, "tap": tap}
    with plain_torch():
        out = call_kernel(kernel_of(unit, site, call), "a probe", memory, call.args, options)
    found = tap.found | states_left(call.op, call.args)
    return found.get(call.result, out).cpu()
