"""How far a recurrent mixer moves at each token: `softplus(x + bias)`, within limits."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, by_row, nan_in_second_argument
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import U32, Precision, Truth


def time_step(x: Tensor, bias: Tensor, *, low: float = 0.0, high: float | None = None) -> Tensor:
    return functional.softplus(x.to(bias.dtype) + bias).clamp(low, high)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, bias = call.args[0][..., tokens, :].double(), call.args[1].double()
    value = time_step(x, bias, **call.options)
    moved = (x + bias).sigmoid() * 2 * p.u * (x.abs() + bias.abs())
    return Truth(value, p.chain * value + moved + 2 * U32)  # the last is for log(1 + tiny)


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    without = op.with_constants(bias=0 * op.constants["bias"])
    yield fixed("bias_dropped", "it matches the time step without its bias", without)
    if op.options.get("low") or op.options.get("high"):
        words = "it matches the time step without its limits"
        yield fixed("time_step_limit", words, op.with_options(low=0.0, high=None))


OP = Op(
    name="time_step",
    arguments={"x": "activation", "bias": "weight"},
    options={"low": 0.0, "high": None},
    wide=True,
    wide_arguments=("bias",),
    definition=time_step,
    elementwise=True,
    scratch=lambda extent: 3 * WIDE * extent.cells,
    rule=_rule,
    cases=(
        *by_row("time_step"),
        nan_in_second_argument("time_step", 7),
        Case("time_step", "limits", (2, 3, 40), {"low": 0.3, "high": 1.5}),
    ),
    example=lambda case, noise, options: [noise(case.shape[-1])],
    tolerances=(1e-5, 2e-3, 1.6e-2),
    misreadings=_misreadings,
)
