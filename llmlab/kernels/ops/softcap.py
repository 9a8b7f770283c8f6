"""A smooth bound on the logits: `cap * tanh(x / cap)`. Attention has its own, for the scores."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import by_row
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed, other_cap
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth


def softcap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh_().mul_(cap)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, cap = call.args
    value = softcap(x[..., tokens, :].double(), cap)
    return Truth(value, p.chain * value.abs() + p.tiny * cap)


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    cap = op.constants["cap"]
    words = f"it matches logits without their cap of {cap:g}"
    yield fixed("softcap", words, replace(op, op="scale", constants={"factor": 1.0}))
    yield other_cap("logits", cap, lambda value: op.with_constants(cap=value))


OP = Op(
    name="softcap",
    arguments={"x": "activation", "cap": "number"},
    swappable=False,
    definition=softcap,
    elementwise=True,
    rule=_rule,
    cases=tuple(by_row("softcap")),
    example=lambda case, noise, options: [2.5],
    tolerances=(1e-6, 2e-3, 1.6e-2),
    misreadings=_misreadings,
)
