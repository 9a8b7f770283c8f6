"""A call of an op as plain data, apart from the model that made it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from llmlab.models.program.events import Call


@dataclass(frozen=True)
class OpCall:
    op: str
    args: tuple[Any, ...]
    options: Mapping[str, Any]
    dtype: torch.dtype  # the unit's, which sets how coarsely a correct kernel may round
    stage: str = "z"  # for attention, the result in question
    stages: Mapping[str, Tensor] = field(default_factory=dict)  # those reported before it

    def mapped(self, fn: Callable[[Tensor], Tensor]) -> "OpCall":
        def each(value: Any) -> Any:
            return fn(value) if isinstance(value, Tensor) else value

        return replace(
            self,
            args=tuple(map(each, self.args)),
            options={name: each(value) for name, value in self.options.items()},
            stages={name: fn(value) for name, value in self.stages.items()},
        )

    def whole(self) -> "OpCall":
        """The kernel's call, without attention's inner results."""
        return replace(self, stage="z", stages={})


def op_call(call: Call) -> OpCall:
    """The call behind a site, on the CPU. A site that no kernel computes has an empty op."""
    site, dtype = call.site, call.unit.dtype
    stage = site.local.removeprefix("attn.")
    chosen = site.op == "softmax" and call.backend == call.unit.bindings["softmax"].kernel.backend
    if chosen and "scores" in call.stages:  # otherwise the attention kernel did its own softmax
        return OpCall("softmax", (call.stages["scores"].cpu(),), {}, dtype)
    if site.op in ("attention", "softmax"):
        found = OpCall("attention", call.args, call.options, dtype, stage, call.stages)
    else:
        found = OpCall(site.op or "", call.args, call.options, dtype)
    return found.mapped(Tensor.cpu)


def op_output(call: OpCall, value: Tensor) -> Tensor:
    """A site's value as its kernel returned it: a projection has not been split into heads."""
    value = value.detach().cpu()
    return value.transpose(1, 2).flatten(2) if (call.args[0].ndim, value.ndim) == (3, 4) else value


def with_strides(tensor: Tensor, strides: tuple[int, ...], device: torch.device) -> Tensor:
    """A copy with these strides, since some kernels fail only on some. The gaps are zero."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    storage = torch.zeros(span, dtype=tensor.dtype, device=device)
    return storage.as_strided(tensor.shape, strides).copy_(tensor)
