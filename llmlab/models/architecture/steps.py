"""The steps between a table and the residual stream that no kernel computes."""

from collections.abc import Callable

from torch import Tensor


def scale(x: Tensor, factor: float) -> Tensor:
    return x * factor


def softcap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh_().mul_(cap)


STEPS: dict[str, Callable[[Tensor, float], Tensor]] = {"scale": scale, "softcap": softcap}
