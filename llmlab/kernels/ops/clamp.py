"""A hard bound on the magnitude of queries, keys and values."""

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import by_row
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth


def clamp(x: Tensor, bound: float) -> Tensor:
    return x.clamp(-bound, bound)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    """The bound itself is rounded to the dtype, and so is an input that was recomputed."""
    x, bound = call.args
    value = clamp(x[..., tokens, :].double(), bound)
    rounds = (value.abs() == bound) | (torch.promote_types(x.dtype, call.dtype) != call.dtype)
    return Truth(value, 2 * p.u * value.abs() * rounds)


OP = Op(
    name="clamp",
    arguments={"x": "activation", "bound": "number"},
    swappable=False,
    definition=clamp,
    elementwise=True,
    rule=_rule,
    cases=tuple(by_row("clamp")),
    example=lambda case, noise, options: [0.7],
    tolerances=(6e-8, 5e-4, 4e-3),
)
