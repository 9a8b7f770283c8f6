"""Finds the number with which a misreading comes closest to the wrong values."""

import math
from collections.abc import Callable
from typing import Literal

from torch import Tensor

Residual = Callable[[float], Tensor]  # what is left of the error with this number
ALIKE = 1.05  # a residual within this factor of another fits as well
_ROUNDS = 12


def size(residual: Tensor) -> float:
    return float(residual.double().norm().nan_to_num(math.inf, math.inf))


def refine(
    residual: Residual, tried: dict[float, Tensor], scale: Literal["linear", "log"]
) -> tuple[float, float]:
    """The best number and its residual's size, by secant steps from the best that were `tried`."""
    into: Callable[[float], float] = math.log if scale == "log" else float
    back: Callable[[float], float] = math.exp if scale == "log" else float
    sizes = {number: size(each) for number, each in tried.items()}
    best, stalls = min(sizes, key=sizes.__getitem__), 0
    for _ in range(_ROUNDS):
        others = [n for n in sizes if n != best and sizes[n] < math.inf]
        if not others or stalls == 2:
            break
        near = min(others, key=lambda n: abs(into(n) - into(best)))
        slope = (tried[near] - tried[best]).double()
        share = float(-(tried[best] * slope).sum() / slope.square().sum())
        if not math.isfinite(share):
            break
        step = share * (into(near) - into(best))
        number = back(into(best) + (max(-2.0, min(2.0, step)) if scale == "log" else step))
        if number in sizes:
            break
        tried[number] = residual(number)
        sizes[number] = size(tried[number])
        stalls = 0 if sizes[number] < 0.99 * sizes[best] else stalls + 1
        best = min(best, number, key=sizes.__getitem__)
    return best, sizes[best]


def roundest(residual: Residual, number: float, least: float) -> tuple[float, float]:
    """The number with the fewest digits that fits as well: 10,000 and not 9,999.7."""
    for digits in range(7):
        short = float(f"{number:.{digits}e}")
        if (left := size(residual(short))) <= ALIKE * least:
            return short, min(left, least)
    return number, least
