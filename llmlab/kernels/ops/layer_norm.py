"""Layer norm over the last axis, with an optional bias."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, Noise, by_row, nan_in_second_argument, timed_rows
from llmlab.kernels.contract.misreading import of_norms
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import Intermediate, Precision, Truth, summing


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, weight, bias, eps = call.args
    x, weight = x[..., tokens, :].double(), weight.double()
    bias = torch.zeros_like(weight) if bias is None else bias.double()
    mean = x.mean(-1, keepdim=True)
    deviation = ((x - mean).square().mean(-1, keepdim=True) + eps).sqrt()
    normed, offset = (x - mean) / deviation, mean.abs() / deviation
    # A large mean cancels, once in x - mean and twice in a one-pass variance.
    sums = summing(len(weight)) * (1 + offset)
    in_normed = (p.chain + sums * (1 + offset)) * normed.abs() + 2 * p.u * offset + sums + p.tiny
    slack = in_normed * weight.abs() + 3 * p.u * bias.abs() + p.tiny * normed.abs()
    return Truth(normed * weight + bias, slack)


def _intermediates(call: OpCall, tokens: slice) -> Iterator[Intermediate]:
    x = call.args[0][..., tokens, :].double()
    squares = (x - x.mean(-1, keepdim=True)).square().sum(-1, keepdim=True)
    yield Intermediate("the sum of squares", squares, torch.float32)


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    weight, bias = 1 + 0.3 * noise(case.shape[-1]), 0.3 * noise(case.shape[-1])
    return [weight, bias if case.optional else None, 1e-5]


OP = Op(
    name="layer_norm",
    arguments={"x": "activation", "weight": "weight", "bias": "weight", "eps": "number"},
    definition=layer_norm,
    scratch=lambda extent: 2 * WIDE * extent.cells,
    rule=_rule,
    intermediates=_intermediates,
    cases=(
        *by_row("layer_norm"),
        Case("layer_norm", "no bias", (2, 3, 40), optional=False),
        nan_in_second_argument("layer_norm", 7),
        Case("layer_norm", "by head", (2, 3, 5, 16), layout="transposed", quick=True),
        Case("layer_norm", "large mean", (2, 3, 264), mean=30),
    ),
    timed_cases=(timed_rows("layer_norm"),),
    example=_example,
    tolerances=(2e-5, 2e-3, 1.6e-2),
    non_finite="row",
    misreadings=lambda op, clues: of_norms(op, "rms_norm", "an RMS norm"),
)
