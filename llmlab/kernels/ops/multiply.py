"""The product of two activations, cell by cell."""

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, by_row, nan_in_second_argument
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth


def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    value = call.args[0][..., tokens, :].double() * call.args[1][..., tokens, :].double()
    return Truth(value, 4 * p.u * value.abs())


OP = Op(
    name="multiply",
    arguments={"a": "activation", "b": "activation"},
    definition=multiply,
    elementwise=True,
    rule=_rule,
    cases=(
        *by_row("multiply"),
        nan_in_second_argument("multiply", (1, 0, 7)),
        Case("multiply", "by expert", (2, 3, 5, 16), layout="transposed"),
    ),
    example=lambda case, noise, options: [noise(*case.shape)],
    tolerances=(1.2e-7, 5e-4, 4e-3),
    non_finite="same",
)
