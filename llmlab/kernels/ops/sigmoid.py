"""The logistic function, times another activation if it serves as a gate."""

from typing import Any

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, Noise, by_row, nan_in_second_argument
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import U32, Precision, Truth


def sigmoid(x: Tensor, gated: Tensor | None) -> Tensor:
    """`x` has the width of `gated`, or one channel that gates them all."""
    return x.sigmoid() if gated is None else x.sigmoid() * gated


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, gated = (None if arg is None else arg[..., tokens, :].double() for arg in call.args)
    assert x is not None
    value, floor = sigmoid(x, gated), p.tiny + 2 * U32  # a kernel may go by way of tanh
    return Truth(value, p.chain * value.abs() + (floor if gated is None else floor * gated.abs()))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    return [noise(*case.shape[:-1], case.size or case.shape[-1]) if case.optional else None]


OP = Op(
    name="sigmoid",
    arguments={"x": "activation", "gated": "activation"},
    definition=sigmoid,
    output_shape=lambda shapes: shapes[1] or shapes[0],
    scratch=lambda extent: extent.itemsize * extent.cells,
    rule=_rule,
    cases=(
        *by_row("sigmoid"),
        nan_in_second_argument("sigmoid", (1, 0, 7)),
        Case("sigmoid", "alone", (2, 3, 40), optional=False),
        Case("sigmoid", "one gate for a row", (2, 3, 1), size=40, quick=True),
        Case("sigmoid", "by head", (2, 3, 5, 16), layout="transposed"),
    ),
    example=_example,
    tolerances=(1e-5, 2e-3, 1.6e-2),
)
