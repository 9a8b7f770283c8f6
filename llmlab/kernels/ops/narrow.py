"""A copy of some consecutive channels."""

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import VIEWS, Case
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth, exact_but_for_a_cast


def narrow(x: Tensor, start: int, width: int) -> Tensor:
    return x.narrow(-1, start, width).clone(memory_format=torch.contiguous_format)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    whole = exact_but_for_a_cast(call, tokens, p)
    return Truth(narrow(whole.value, *call.args[1:]), narrow(whole.slack, *call.args[1:]))


OP = Op(
    name="narrow",
    arguments={"x": "activation", "start": "number", "width": "size"},
    swappable=False,
    definition=narrow,
    output_shape=lambda shapes: (*shapes[0][:-1], *shapes[2]),
    rule=_rule,
    cases=tuple(Case("narrow", f"{each} view", (2, 3, 5, 40), layout=each) for each in VIEWS),
    example=lambda case, noise, options: [7, 21],
    non_finite="same",
)
