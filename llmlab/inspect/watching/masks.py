"""Recognises an attention mask when it is made.

A mask's values are not measurements, and its -inf is no onset. A computed value can be just as low,
so a mask is known by how it was made: a constant was filled in, or multiplied with zeros and ones.
"""

import math

import torch
from torch import Tensor

from llmlab.inspect.watching import ops
from llmlab.inspect.watching.calls import TorchCall
from llmlab.inspect.watching.tensors import REALS, broadcasts, local, real

LEVEL = -5000.0  # no mask constant is above this
_MINIMA = {torch.finfo(dtype).min for dtype in REALS}


def is_constant(value: float) -> bool:
    """-inf, a dtype's minimum, or a power of ten from -10,000 down, as bfloat16 would round it."""
    if value == -math.inf or value in _MINIMA:
        return True
    return value < LEVEL and abs(math.remainder(math.log10(-value), 1)) < 0.002


def made(call: TorchCall, out: Tensor) -> Tensor | None:
    """The cells of `out` that this call masked."""
    if call.name not in ops.FILLS and call.name != "mul":
        return None
    tensors = [local(x) for x in call.arguments if isinstance(x, Tensor)]
    if call.name == "mul":
        return _scaled_indicator(call, [x for x in tensors if x is not None], out)
    cells = None
    for constant in call.constants:
        if constant < LEVEL and (call.name in ops.SELECTING_FILLS or is_constant(constant)):
            here = out == torch.tensor(constant, dtype=torch.float64).to(out.dtype).item()
            for x in call.operands:
                if math.isfinite(constant) and x.ndim and broadcasts(x, out):
                    here &= real(x) > constant  # a fill that raises a value is a clamp
            cells = here if cells is None else cells | here
    return cells


def _scaled_indicator(call: TorchCall, tensors: list[Tensor], out: Tensor) -> Tensor | None:
    """`(1 - keep) * -1e9`, or `(keep - 1) * 1e9`."""
    factors = call.constants + [float(real(x)) for x in tensors if not x.ndim]
    if any(is_constant(-abs(factor)) for factor in factors):
        others = [real(x).abs() for x in tensors if x.ndim or not is_constant(-abs(float(real(x))))]
        if all(((x == 0) | (x == 1)).all() for x in others):
            return out < LEVEL
    return None


def by_looks(values: Tensor, low: float) -> Tensor | None:
    """The masked cells of a tensor whose making was not seen: a mask constant beside zeros."""
    if not is_constant(low):
        return None
    masked, zero = values == low, values == 0
    is_plain = (masked | zero).all() and (zero.any() or not values.ndim)
    return masked if is_plain or (low in _MINIMA and zero.any()) else None


def given(values: Tensor, low: float, *, is_first: bool) -> Tensor | None:
    """The masked cells of a module's argument. The first one is usually the data."""
    if is_first:
        is_plain = values.ndim > 1 and ((values == low) | (values == 0)).all()
        return by_looks(values, low) if is_plain else None
    if values.isneginf().any():
        return values.isneginf()
    all_padding = is_constant(low) and (values == low).all()
    return values == low if all_padding else by_looks(values, low)
