"""Multiplication by a learned number, or by one for each channel."""

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, by_row
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth


def gain(x: Tensor, weight: Tensor) -> Tensor:
    return x * weight


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x = call.args[0][..., tokens, :].double()
    value = gain(x, call.args[1].double())
    return Truth(value, 4 * p.u * value.abs() + p.tiny * x.abs())


OP = Op(
    name="gain",
    arguments={"x": "activation", "weight": "weight"},
    definition=gain,
    elementwise=True,
    rule=_rule,
    cases=(*by_row("gain"), Case("gain", "one number", (2, 3, 40), size=1, quick=True)),
    example=lambda case, noise, options: [1 + 0.3 * noise(case.size or case.shape[-1])],
    tolerances=(1.2e-7, 5e-4, 4e-3),
    non_finite="same",
)
