"""The `liger` backend: a thin adapter over the liger-kernel package, and the example of one.

Each function imports the library when it is called, names only the options that the library has,
and makes up the difference between the library's conventions and the op's.
"""

from functools import partial

import torch
from torch import Tensor

from llmlab.kernels.registry import built_in
from llmlab.kernels.requirements import import_problem
from llmlab.kernels.triton import runtime

INTERPRETED = {"rope"}  # the others use features that Triton's interpreter lacks


def _unavailable(op: str, device: torch.device, dtype: torch.dtype) -> str | None:
    problem = import_problem("liger_kernel", "liger", look_only=True)
    if problem := problem or runtime.unavailable(device, dtype):
        return problem
    if runtime.interpreting() and op not in INTERPRETED:
        return f"cannot run {op} in Triton's interpreter; use a CUDA GPU"
    if dtype == torch.bfloat16 and runtime.lacks_bfloat16(device):
        return "needs a GPU of sm_80 or later for bfloat16"
    return None


@built_in("rms_norm", "liger", partial(_unavailable, "rms_norm"))
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, cast_first: bool = True
) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    with runtime.launching_on(x.device):
        mode = "llama" if cast_first else "gemma"
        out: Tensor = LigerRMSNormFunction.apply(x, weight, eps, offset, mode)
    return out


@built_in("rope", "liger", partial(_unavailable, "rope"))
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Liger rotates q and k together and in place, with tables as wide as a head."""
    from liger_kernel.ops.rope import LigerRopeFunction

    rotated = 2 * cos.shape[-1]
    q = x[..., :rotated].clone()
    with runtime.launching_on(x.device):
        tables = (torch.cat([table, table], -1) for table in (cos, sin))
        q, _ = LigerRopeFunction.apply(q, torch.zeros_like(q[:, :1]), *tables)
    return q if rotated == x.shape[-1] else torch.cat([q, x[..., rotated:]], -1)


@built_in("activation", "liger", partial(_unavailable, "activation"))
def swiglu(x: Tensor, gate: Tensor | None) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    with runtime.launching_on(x.device):
        out: Tensor = LigerSiLUMulFunction.apply(x, torch.ones_like(x) if gate is None else gate)
    return out
