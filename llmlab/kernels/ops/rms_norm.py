"""RMS norm over the last axis."""

from collections.abc import Iterator

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, by_row, nan_in_second_argument, timed_rows
from llmlab.kernels.contract.misreading import of_norms
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import Intermediate, Precision, Truth, summing


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, cast_first: bool = True
) -> Tensor:
    """`x / rms(x) * (offset + weight)`. With `cast_first`, it rounds before the weight."""
    wide = x.to(at_least_float32(x.dtype))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if cast_first:
        return normed.to(x.dtype) * (weight + offset if offset else weight)
    return (normed * (weight.to(wide.dtype) + offset)).to(x.dtype)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, weight, eps = call.args
    x, weight = x[..., tokens, :].double(), weight.double()
    normed = rms_norm(x, torch.ones_like(weight), eps).abs()
    gain = weight.abs() + abs(call.options.get("offset", 0.0))
    slack = (p.chain + summing(len(weight))) * normed * gain + p.tiny * (gain + normed)
    return Truth(rms_norm(x, weight, eps, **call.options), slack)


def _intermediates(call: OpCall, tokens: slice) -> Iterator[Intermediate]:
    squares = call.args[0][..., tokens, :].double().square().sum(-1, keepdim=True)
    yield Intermediate("the sum of squares", squares, torch.float32)


OP = Op(
    name="rms_norm",
    arguments={"x": "activation", "weight": "weight", "eps": "number"},
    options={"offset": 0.0, "cast_first": True},
    definition=rms_norm,
    moot=lambda options, dtype, width: ["cast_first"] if dtype == torch.float32 else [],
    scratch=lambda extent: 3 * WIDE * extent.cells,
    rule=_rule,
    intermediates=_intermediates,
    cases=(
        *by_row("rms_norm"),
        nan_in_second_argument("rms_norm", 7),
        Case("rms_norm", "offset", (2, 3, 40), {"offset": 1.0}),
        Case("rms_norm", "weight before the cast", (2, 3, 40), {"cast_first": False}),
        Case("rms_norm", "both options", (2, 3, 33), {"offset": 1.0, "cast_first": False}),
        Case("rms_norm", "by head", (2, 3, 5, 16), layout="transposed", quick=True),
    ),
    timed_cases=(timed_rows("rms_norm"),),
    example=lambda case, noise, options: [1 + 0.3 * noise(case.shape[-1]), 1e-5],
    tolerances=(1e-5, 2e-3, 1.6e-2),
    non_finite="row",
    misreadings=lambda op, clues: of_norms(op, "layer_norm", "a layer norm"),
)
