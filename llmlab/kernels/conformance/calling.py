"""Calls a kernel as a model would, and watches the memory around the call."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.conformance.buffers import GuardedAllocations
from llmlab.kernels.conformance.inputs import Inputs, place_inputs
from llmlab.kernels.contract.call import mismatch, same_bits
from llmlab.kernels.contract.cases import Case
from llmlab.kernels.contract.plain import not_plain, resolved
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import Kernel
from llmlab.kernels.taps import PlainTap


class BrokenContract(Exception):
    """The kernel raised, or did something other than return a result of the right kind."""


def options_for(kernel: Kernel, options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The options that the kernel names, with tensors copied to `device`."""
    return {
        name: value.to(device, copy=True) if isinstance(value, Tensor) else value
        for name, value in {**options, "tap": PlainTap()}.items()
        if name in kernel.options
    }


class GuardedCall:
    """One call, which raises `BrokenContract` or gives CPU copies of its results, and `seconds`.

    It keeps the very tensors that went in and came out, to see if a later call writes to them.
    """

    def __init__(self, kernel: Kernel, case: Case, inputs: Inputs, device: torch.device) -> None:
        op, args = OPS[case.op], inputs.args
        self._op, self._inputs = op, inputs
        self._placed = placed = place_inputs(case, args, device)
        self._options = options_for(kernel, inputs.options, device)
        given = list(args)
        for index, guarded in placed.items():
            is_packed = isinstance(args[index], Packed)
            given[index] = (
                replace(args[index], data=guarded.tensor) if is_packed else guarded.tensor
            )
        start = time.perf_counter()
        try:
            with GuardedAllocations() as allocations:
                out = kernel.fn(*given, **self._options)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
        except NotImplementedError:
            raise
        except Exception as error:
            words = str(error).partition("\nSearch for")[0]  # CUDA's go on with general advice
            raise BrokenContract(f"it raised {type(error).__name__}: {words}") from error
        self.seconds = time.perf_counter() - start

        like = given[op.output_index or 0]
        self._returned: Tensor = out if op.output_index is None else like
        dtype = op.output_dtype(like.dtype)
        if problem := mismatch(self._returned, op.shape_for(args), dtype, like.device):
            raise BrokenContract(f"it returned {problem}")
        if damage := self._damage_to_inputs():
            raise BrokenContract(f"it {damage}")
        for guarded in allocations.made:
            if not guarded.intact():
                shape = list(guarded.tensor.shape)
                raise BrokenContract(f"it wrote outside a tensor of shape {shape} that it made")
        self.output = self._read_result()
        self.states = [given[index].to("cpu", copy=True) for index in op.places("next")]

    def require_untouched(self) -> None:
        """After later calls, this one's result and inputs must still be as it left them."""
        if (
            not_plain(self._returned)
            or self._returned.shape != self.output.shape
            or not same_bits(self._read_result(), self.output)
        ):
            raise BrokenContract(
                "a later call changed the result of an earlier one, which was still in use. "
                "Return a new tensor from each call, and not a buffer that is used again"
            )
        if damage := self._damage_to_inputs():
            raise BrokenContract(f"it kept an earlier call's arguments, and later {damage}")

    def _read_result(self) -> Tensor:
        return resolved(self._returned.detach()).to("cpu", copy=True)

    def _damage_to_inputs(self) -> str | None:
        args, options = self._inputs
        for index, guarded in self._placed.items():
            name = list(self._op.arguments)[index]
            if not guarded.intact():
                return f"wrote outside {name}"
            before = args[index].data if isinstance(args[index], Packed) else args[index]
            if index not in self._op.filled and not same_bits(guarded.tensor.cpu(), before):
                return f"changed its input {name}"
        for name, value in self._options.items():
            if isinstance(value, Tensor) and not torch.equal(value.cpu(), options[name]):
                return f"changed its option {name}"
        return None
