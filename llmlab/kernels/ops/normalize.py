"""An RMS norm without a weight, times a constant. The right constants make it a unit vector."""

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, by_row
from llmlab.kernels.contract.misreading import other_eps
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import Precision, Truth, summing
from llmlab.kernels.ops import rms_norm


def normalize(x: Tensor, eps: float, factor: float) -> Tensor:
    wide = x.to(at_least_float32(x.dtype))
    return (wide * (factor * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps))).to(x.dtype)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, eps, factor = call.args
    value = normalize(x[..., tokens, :].double(), eps, factor)
    return Truth(value, (p.chain + summing(x.shape[-1])) * value.abs())


OP = Op(
    name="normalize",
    arguments={"x": "activation", "eps": "number", "factor": "number"},
    definition=normalize,
    scratch=lambda extent: 3 * WIDE * extent.cells,
    rule=_rule,
    intermediates=rms_norm.OP.intermediates,
    cases=(
        *by_row("normalize"),
        Case("normalize", "by head", (2, 3, 5, 16), layout="transposed", quick=True),
    ),
    example=lambda case, noise, options: [1e-5, 0.37],
    tolerances=(1e-5, 2e-3, 1.6e-2),
    non_finite="row",
    misreadings=lambda op, clues: [other_eps(op)],
)
