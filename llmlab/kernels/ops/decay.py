"""The logarithm of the share of a recurrent state that a token keeps: `-exp(log_rate) * dt`."""

from collections.abc import Iterator

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import by_row, nan_in_second_argument
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth


def decay(dt: Tensor, log_rate: Tensor) -> Tensor:
    """`log_rate` is what checkpoints call `A_log`."""
    return -log_rate.exp() * dt


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    dt, log_rate = call.args[0][..., tokens, :].double(), call.args[1].double()
    value = decay(dt, log_rate)
    return Truth(value, (p.chain + p.u * log_rate.abs()) * value.abs())


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    log_rate = op.constants["log_rate"]
    words = "it matches a rate that has gone through -exp twice, as when a converter did it first"
    yield fixed("decay", words, op.with_constants(log_rate=-log_rate.exp()))


OP = Op(
    name="decay",
    arguments={"dt": "activation", "log_rate": "weight"},
    wide=True,
    wide_arguments=("dt", "log_rate"),
    definition=decay,
    elementwise=True,
    rule=_rule,
    cases=(*by_row("decay"), nan_in_second_argument("decay", 7)),
    example=lambda case, noise, options: [noise(case.shape[-1]) / 2],
    tolerances=(1e-5, 2e-3, 1.6e-2),
    misreadings=_misreadings,
)
