"""Multiplication by a constant: of the embedding, a sublayer's output or the logits."""

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import by_row
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth


def scale(x: Tensor, factor: float) -> Tensor:
    return x * factor


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, factor = call.args
    value = scale(x[..., tokens, :].double(), factor)
    return Truth(value, p.chain * value.abs() + p.tiny * factor)


OP = Op(
    name="scale",
    arguments={"x": "activation", "factor": "number"},
    swappable=False,
    definition=scale,
    elementwise=True,
    rule=_rule,
    cases=tuple(by_row("scale")),
    example=lambda case, noise, options: [0.22],
    tolerances=(1.2e-7, 5e-4, 4e-3),
    non_finite="same",
)
