"""Judges an output against the op in float64."""

from typing import Any

import torch
from torch import Tensor

from llmlab.kernels import registry

# The largest error allowed in a row, as a share of the row's largest true magnitude. One rounding
# is 6e-8 in float32, 4.9e-4 in float16 and 3.9e-3 in bfloat16.
TOLERANCES = {
    op: dict(zip((torch.float32, torch.float16, torch.bfloat16), row, strict=True))
    for op, row in {
        "linear": (1e-5, 1.5e-3, 1.2e-2),
        "rms_norm": (1e-5, 2e-3, 1.6e-2),
        "layer_norm": (2e-5, 2e-3, 1.6e-2),
        "rope": (1e-6, 2e-3, 1.6e-2),
        "attention": (2e-5, 6e-3, 4.8e-2),
        "softmax": (1e-5, 1.5e-3, 1.2e-2),
        "activation": (1e-5, 2e-3, 1.6e-2),
        "add": (1.2e-7, 5e-4, 4e-3),
        "copy": (0.0, 0.0, 0.0),  # against the correctly rounded value
    }.items()
}
# Here one infinity may spoil its whole row or only part, as the kernel happens to be written.
_NORMS = ("rms_norm", "layer_norm")


def judge(
    op: str, args: list[Any], options: dict[str, Any], out: Tensor
) -> tuple[float, str | None]:
    """The worst row's error, and where `out` is wrong if it is."""
    dtype, got = out.dtype, out.cpu().double()
    if op == "copy":
        true = args[0].to(dtype).double()
    else:
        exact = [arg.double() if isinstance(arg, Tensor) else arg for arg in args]
        true = registry.get(op)(*exact, **options)
    if options.get("padding") is not None:  # a pad token's output is never used
        got = torch.where(options["padding"][:, None, -got.shape[2] :, None], true, got)

    finite = true.isfinite()
    lost = ~finite & got.isfinite()
    if op in ("add", "copy"):
        lost |= ~finite & (got != true) & ~(got.isnan() & true.isnan())
    judged = finite & finite.all(-1, keepdim=True) if op in _NORMS else finite
    for wrong in (lost, judged & ~got.isfinite()):
        if wrong.any():
            return torch.inf, _describe(wrong, got, true)

    # Below the dtype's normal range its steps stop shrinking.
    largest = true.masked_fill(~judged, 0).abs().amax(-1, keepdim=True)
    error = (got - true).masked_fill(~judged, 0).abs() / largest.clamp(min=torch.finfo(dtype).tiny)
    worst, allowed = float(error.max()), TOLERANCES[op][dtype]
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
