"""The sum of the chosen experts' outputs, each times its weight."""

from collections.abc import Iterator
from dataclasses import replace
from math import nan
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import LONG, VIEWS, Case, Noise
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import Precision, Truth


def expert_sum(x: Tensor, weights: Tensor) -> Tensor:
    """`x` is `[batch, k, tokens, width]`, and `weights` is `[batch, tokens, k]` in float32."""
    return (x * weights.mT[..., None]).sum(1).to(x.dtype)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    """transformers rounds the weights, each product and each partial sum."""
    x, weights = (arg[..., tokens, :].double() for arg in call.args)
    size = expert_sum(x.abs(), weights.abs() + p.tiny / p.u)
    return Truth(expert_sum(x, weights), (3 + x.shape[1] ** 0.5) * (p.u * size + p.tiny))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    batch, k, tokens, _ = case.shape
    return [noise(batch, tokens, k).softmax(-1)]


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    plain = replace(op, before=lambda xs: [xs[0], torch.ones_like(xs[1])])
    yield fixed("router_weights", "it matches a sum of the experts without their weights", plain)


OP = Op(
    name="expert_sum",
    arguments={"x": "activation", "weights": "activation"},
    wide_arguments=("weights",),
    definition=expert_sum,
    output_shape=lambda shapes: (shapes[0][0], *shapes[0][2:]),
    scratch=lambda extent: 3 * WIDE * extent.cells,
    rule=_rule,
    cases=(
        Case("expert_sum", "one element", (1, 1, 1, 1)),
        Case("expert_sum", "prompt", (2, 3, 7, 33), quick=True),
        Case("expert_sum", "one token", (2, 8, 1, 769)),
        Case("expert_sum", "thousands of tokens", (1, 2, LONG, 16), long=True),
        *(Case("expert_sum", f"{each} view", (2, 3, 5, 16), layout=each) for each in VIEWS),
        Case("expert_sum", "NaN", (2, 3, 5, 16), plant=(0, (1, 2, 3, 1), nan)),
        Case("expert_sum", "NaN weight", (2, 3, 5, 16), plant=(1, (1, 3, 2), nan)),
    ),
    example=_example,
    tolerances=(1e-5, 3e-3, 2.4e-2),
    misreadings=_misreadings,
)
