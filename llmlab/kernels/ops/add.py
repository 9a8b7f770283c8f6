"""The sum of two activations, as when a sublayer's output joins the residual stream."""

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import by_row, minus_infinity, nan_in_second_argument, timed_rows
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    value = call.args[0][..., tokens, :].double() + call.args[1][..., tokens, :].double()
    return Truth(value, 4 * p.u * value.abs())


OP = Op(
    name="add",
    arguments={"a": "activation", "b": "activation"},
    definition=add,
    elementwise=True,
    rule=_rule,
    cases=(*by_row("add"), nan_in_second_argument("add", (1, 0, 7)), minus_infinity("add")),
    timed_cases=(timed_rows("add"),),
    example=lambda case, noise, options: [case.spread * noise(*case.shape)],
    tolerances=(1.2e-7, 5e-4, 4e-3),
    non_finite="same",
)
