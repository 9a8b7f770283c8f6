"""Mamba-2's norm: the gate comes first, and each group of channels is then normalised apart."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import at_least_float32
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, Noise, by_row, nan_in_second_argument
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed, other_eps
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import Intermediate, Precision, Truth, summing
from llmlab.kernels.ops.normalize import normalize


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, groups: int = 1) -> Tensor:
    return normalize(_gated(x, gate, groups), eps, 1.0).flatten(-2).to(x.dtype) * weight


def _gated(x: Tensor, gate: Tensor, groups: int) -> Tensor:
    dtype = at_least_float32(x.dtype)
    return torch.unflatten(x.to(dtype) * functional.silu(gate.to(dtype)), -1, (groups, -1))


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, gate = (arg[..., tokens, :].double() for arg in call.args[:2])
    weight, eps = call.args[2].double(), call.args[3]
    normed = gated_norm(x, gate, torch.ones_like(weight), eps, **call.options)
    value, underflow = normed * weight, p.tiny * (weight.abs() + normed.abs())
    return Truth(value, (2 * p.chain + summing(len(weight))) * value.abs() + underflow)


def _intermediates(call: OpCall, tokens: slice) -> Iterator[Intermediate]:
    x, gate = (arg[..., tokens, :].double() for arg in call.args[:2])
    squares = _gated(x, gate, call.options.get("groups", 1)).square().sum(-1)
    yield Intermediate("the sum of squares", squares, torch.float32)


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    return [noise(*case.shape), 1 + 0.3 * noise(case.shape[-1]), 1e-5]


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    yield other_eps(op)
    if (groups := op.options.get("groups", 1)) > 1:
        words = f"it matches one norm over all channels, and the model has {groups} groups"
        yield fixed("norm_groups", words, op.with_options(groups=1))


OP = Op(
    name="gated_norm",
    arguments={"x": "activation", "gate": "activation", "weight": "weight", "eps": "number"},
    options={"groups": 1},
    definition=gated_norm,
    scratch=lambda extent: 5 * WIDE * extent.cells,
    rule=_rule,
    intermediates=_intermediates,
    cases=(
        *by_row("gated_norm"),
        nan_in_second_argument("gated_norm", (1, 0, 7)),
        Case("gated_norm", "groups", (2, 3, 72), {"groups": 4}, quick=True),
        Case("gated_norm", "groups of an odd width", (2, 3, 33), {"groups": 3}),
    ),
    example=_example,
    tolerances=(1e-5, 3e-3, 2.4e-2),
    non_finite="row",
    misreadings=_misreadings,
)
