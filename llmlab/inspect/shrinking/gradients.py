"""One unit of the float32 reference, run so that PyTorch can differentiate it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from llmlab.models.architecture import decoder
from llmlab.models.architecture.machine import At
from llmlab.models.architecture.spec import Spec
from llmlab.models.forward.dispatch import Pass, UnitPass
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.weights.feed import Chosen, WeightFeed
from llmlab.placement.units import Unit


def run_unit(
    spec: Spec,
    program: Program,
    unit: Unit,
    weights: Mapping[str, Tensor],
    batch: Batch,
    x: Tensor | None,
) -> Tensor:
    """`weights` are by role. `embed` has no `x`."""
    whole = Pass(spec, program, batch, _Given(weights), {}, {}, frozenset(), None)
    m = _Differentiable(whole, program.units[unit])
    if x is None:
        return decoder.embed(m, spec)
    if isinstance(unit, int):
        return decoder.block(m, spec, spec.blocks[unit], x)
    return decoder.head(m, spec, x)


class _Differentiable(UnitPass):
    def run(self, at: At, op: str, *args: Any, **options: Any) -> Tensor:
        if op == "expert_linear":
            return _expert_linear(*args)
        if op == "linear":
            return super().run(at, op, *args, **options)
        # Some ops write over a temporary that the backward pass needs, so it is given copies.
        with saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            return super().run(at, op, *args, **options)


def _expert_linear(x: Tensor, chosen: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The op indexes the stack, whose gradient would then be made whole once for each expert."""
    numbers = chosen.mT.long()  # [batch, k, tokens]
    x = x if x.ndim == 4 else x[:, None].expand(*numbers.shape, -1)
    order, counts = numbers.flatten().argsort(), numbers.flatten().bincount(minlength=len(weight))
    inputs = x.flatten(0, 2)[order].split(counts.tolist())
    outputs = torch.cat(list(map(functional.linear, inputs, weight.unbind())))
    out = outputs[order.argsort()].view(*numbers.shape, -1)
    return out if bias is None else out + bias[numbers]


class _Given(WeightFeed):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def enter(self, unit: UnitProgram) -> None:
        pass

    def get(self, unit: UnitProgram, role: str) -> Tensor | None:
        return self._weights.get(role)

    def experts(self, unit: UnitProgram, role: str, chosen: Chosen) -> Tensor | None:
        return self._weights.get(role)

    def rows(self, unit: UnitProgram, role: str, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self._weights[role])
