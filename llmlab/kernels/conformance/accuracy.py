"""Judges an output against the op in float64."""

from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # the order of an op's tolerances


def judge(
    op: Op, args: list[Any], options: dict[str, Any], out: Tensor
) -> tuple[float, str | None]:
    """The worst row's error, and where `out` is wrong if it is."""
    dtype, got = out.dtype, out.cpu().double()
    true = op.rule(
        OpCall(op.name, tuple(args), options, dtype), slice(None), Precision.of(dtype)
    ).value
    if op.output_index is not None:  # a copy must give the correctly rounded value
        true = true.to(dtype).double()
    if options.get("padding") is not None:  # a pad token's output is never used
        got = torch.where(options["padding"][:, None, -got.shape[2] :, None], true, got)

    finite = true.isfinite()
    lost = ~finite & got.isfinite()
    if op.non_finite == "same":
        lost |= ~finite & (got != true) & ~(got.isnan() & true.isnan())
    judged = finite & finite.all(-1, keepdim=True) if op.non_finite == "row" else finite
    for wrong in (lost, judged & ~got.isfinite()):
        if wrong.any():
            return torch.inf, _describe(wrong, got, true)

    # Below the dtype's normal range its steps stop shrinking.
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
