"""gpt-oss's activation. Both branches are bounded first, and 1 is added to the linear one."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, by_row, nan_in_second_argument
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import U32, Precision, Truth


def clamped_swiglu(x: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
    x = x.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * (x * (x * alpha).sigmoid())


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, up = (arg[..., tokens, :].double() for arg in call.args[:2])
    alpha, limit = call.args[2:]
    value, x = clamped_swiglu(x, up, alpha, limit), x.clamp(max=limit)
    exponent = 2 * p.u * (-alpha * x).clamp(0, 1e3)  # rounding it matters only where it is negative
    inner = (p.tiny + 4 * U32) * (1 + x.abs()) * (1 + up.abs().clamp(max=limit))
    return Truth(value, (p.chain + exponent) * value.abs() + inner)


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    for words, changed in {
        "without its limit": op.with_constants(limit=inf),
        "with a plain SiLU": op.with_constants(alpha=1.0),
        "of an ordinary gated MLP": replace(
            op, op="activation", constants={}, options={"kind": "silu"}
        ),
    }.items():
        yield fixed("activation", f"it matches the activation {words}", changed)
    words = "it matches the activation of the up projection, and not of the gate"
    yield fixed("gate_up_swapped", words, replace(op, before=lambda xs: xs[::-1]))


OP = Op(
    name="clamped_swiglu",
    arguments={"x": "activation", "up": "activation", "alpha": "number", "limit": "number"},
    definition=clamped_swiglu,
    elementwise=True,
    scratch=lambda extent: 4 * extent.itemsize * extent.cells,
    rule=_rule,
    cases=(
        *by_row("clamped_swiglu"),
        nan_in_second_argument("clamped_swiglu", (1, 0, 7)),
        Case("clamped_swiglu", "by expert", (2, 3, 5, 16), layout="transposed", quick=True),
    ),
    example=lambda case, noise, options: [noise(*case.shape), 1.702, 1.5],
    tolerances=(1e-5, 3e-3, 2.4e-2),
    misreadings=_misreadings,
)
