"""Zeroes the keys and values of padding, where a NaN would get past attention's mask."""

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth


def zero_padding(x: Tensor, padding: Tensor) -> Tensor:
    """`padding` is `[batch, 1, tokens, 1]`, and true at a pad token."""
    return x.masked_fill(padding, 0)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, padding = (arg[..., tokens, :] for arg in call.args)
    value = zero_padding(x.double(), padding)
    return Truth(value, torch.zeros_like(value))


OP = Op(
    name="zero_padding",
    arguments={"x": "activation", "padding": "table"},
    swappable=False,
    definition=zero_padding,
    elementwise=True,
    rule=_rule,
)
