"""Two activations side by side."""

from dataclasses import replace

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import VIEWS, Case
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth, exact_but_for_a_cast


def concat(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a, b], -1)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    a, b = (exact_but_for_a_cast(replace(call, args=(arg,)), tokens, p) for arg in call.args)
    return Truth(concat(a.value, b.value), concat(a.slack, b.slack))


OP = Op(
    name="concat",
    arguments={"a": "activation", "b": "activation"},
    swappable=False,
    definition=concat,
    output_shape=lambda shapes: (*shapes[0][:-1], shapes[0][-1] + shapes[1][-1]),
    rule=_rule,
    cases=tuple(Case("concat", f"{each} view", (2, 3, 5, 40), layout=each) for each in VIEWS),
    example=lambda case, noise, options: [noise(*case.shape[:-1], 7)],
    non_finite="same",
)
