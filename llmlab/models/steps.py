"""The steps between a table and the residual stream that no kernel computes."""

from collections.abc import Callable

import torch
from torch import Tensor


def scale(x: Tensor, factor: float) -> Tensor:
    """The factor is rounded to `x`'s dtype first, as it is in transformers."""
    return x * torch.tensor(factor, dtype=x.dtype, device="cpu").item()


def softcap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh_().mul_(cap)


STEPS: dict[str, Callable[[Tensor, float], Tensor]] = {"scale": scale, "softcap": softcap}
