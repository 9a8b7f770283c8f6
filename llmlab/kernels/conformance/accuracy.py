"""Judges an output against the op in float64."""

from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.conformance.inputs import Inputs
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # the order of an op's tolerances
_SCORES = 2**19  # attention scores that are worked out at a time


def true_result(op: Op, inputs: Inputs, dtype: torch.dtype, result: str = "z") -> Truth:
    """The op in float64, in a unit of `dtype`. Its slack is not used: the op's tolerances are."""
    call = OpCall(op.name, tuple(inputs.args), inputs.options, dtype, result)
    if op.name == "attention":  # its rule also bounds the rounding, at many times the cost
        wide = call.mapped(lambda x: x.double() if x.is_floating_point() else x)
        return Truth(_true_attention(op, wide), torch.zeros(()))
    true = op.rule(call, slice(None), Precision.of(dtype))
    # A copy must give the correctly rounded value.
    return true if op.output_index is None else true._replace(value=true.value.to(dtype).double())


def _true_attention(op: Op, call: OpCall) -> Tensor:
    """A few queries at a time, each against only the keys up to their last."""
    (q, k, v), padding = call.args, call.options["padding"]
    past, parts = k.shape[2] - q.shape[2], []
    for queries in q.split(max(1, _SCORES // (q.shape[:2].numel() * k.shape[2])), 2):
        past += queries.shape[2]
        options = {**call.options, "padding": None if padding is None else padding[:, :past]}
        parts.append(op.definition(queries, k[:, :, :past], v[:, :, :past], **options))
    return torch.cat(parts, 2)


def judge(
    op: Op, options: dict[str, Any], out: Tensor, truth: Truth, dtype: torch.dtype
) -> tuple[float, str | None]:
    """The worst row's error, and where `out` is wrong if it is."""
    got, true = truth.settled(out.cpu().double()), truth.value
    if options.get("padding") is not None:  # a pad token's output is never used
        got = torch.where(options["padding"][:, None, -got.shape[2] :, None], true, got)

    finite = true.isfinite()
    lost = ~finite & got.isfinite()
    if op.non_finite == "same":
        lost |= ~finite & (got != true) & ~(got.isnan() & true.isnan())
    spreads = {"row": (-1,), "head": (-2, -1)}.get(op.non_finite)
    judged = finite & finite.all(spreads, keepdim=True) if spreads else finite
    for wrong in (lost, judged & ~got.isfinite()):
        if wrong.any():
            return torch.inf, _describe(wrong, got, true)

    # Subnormal numbers are evenly spaced, so a tiny row is judged as if it were at their limit.
    largest = true.masked_fill(~judged, 0).abs().amax(-1, keepdim=True)
    error = (got - true).masked_fill(~judged, 0).abs() / largest.clamp(min=torch.finfo(dtype).tiny)
    worst, allowed = float(error.max()), op.tolerances[_DTYPES.index(dtype)]
    if worst <= allowed:
        return worst, None
    where = _describe(error > allowed, got, true)
    return (
        worst,
        f"{where}; the worst is off by {worst:.2g} of its row, where {allowed:g} is allowed",
    )


def _describe(wrong: Tensor, got: Tensor, true: Tensor) -> str:
    index = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} values are wrong, first at {list(index)}: "
        f"{float(got[index]):.7g} instead of {float(true[index]):.7g}"
    )
