"""A matrix of its own for each head, as on the way into and out of latent attention."""

from dataclasses import replace
from math import nan
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import VIEWS, Case, Noise
from llmlab.kernels.contract.op import WIDE, Extent, Op
from llmlab.kernels.contract.rounding import Precision, Truth
from llmlab.kernels.ops import linear


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x` is `[batch, heads, tokens, n]`, and `weight` is `[heads, features, n]`."""
    dtype, (batch, heads, tokens, n) = linear.product_dtype(x), x.shape
    rows = x.transpose(0, 1).reshape(heads, batch * tokens, n).to(dtype)
    out = (rows @ weight.to(dtype).mT).to(x.dtype)
    return out.view(heads, batch, tokens, -1).transpose(0, 1).contiguous()


def _scratch(extent: Extent) -> int:
    heads, features, n = extent.shapes[1]
    return WIDE * (2 * extent.cells + heads * features * n + 2 * extent.cells // n * features)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, weight = call.args
    calls = (replace(call, args=(x[:, head], weight[head], None)) for head in range(len(weight)))
    parts = [linear.OP.rule(each, tokens, p) for each in calls]
    values, slacks = [part.value for part in parts], [part.slack for part in parts]
    return Truth(torch.stack(values, 1), torch.stack(slacks, 1))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    _, heads, _, width = case.shape
    return [noise(heads, case.size or 19, width) / width**0.5]


OP = Op(
    name="head_linear",
    arguments={"x": "activation", "weight": "weight"},
    definition=head_linear,
    output_shape=lambda shapes: (*shapes[0][:-1], shapes[1][1]),
    scratch=_scratch,
    rule=_rule,
    cases=(
        Case("head_linear", "one element", (1, 1, 1, 1)),
        Case("head_linear", "prompt", (2, 3, 7, 33), quick=True),
        Case("head_linear", "decoding", (2, 3, 1, 128), size=515),
        Case("head_linear", "many tokens", (1, 2, 300, 16)),
        *(Case("head_linear", f"{each} view", (2, 3, 5, 16), layout=each) for each in VIEWS),
        Case("head_linear", "NaN", (2, 3, 5, 16), plant=(0, (1, 2, 3, 1), nan)),
        Case("head_linear", "NaN in a weight", (2, 3, 5, 16), plant=(1, (1, 2, 3), nan)),
    ),
    example=_example,
    tolerances=linear.OP.tolerances,
)
