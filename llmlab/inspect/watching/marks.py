"""Remembers which tensors hold a mask, and which hold an onset's values."""

import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.watching import ops

MASK_LEVEL = -5000.0  # no mask constant is above this
_MINIMA = {torch.finfo(dtype).min for dtype in ops.FLOATS}


class Mark(NamedTuple):
    onsets: frozenset[int] = frozenset()  # by index; its non-finite values come from these
    floor: float | None = None  # its values up to this are a mask's
    origin: str = ""  # who wrote the mask


class Marks:
    """By storage, so views share a mark and it goes when the memory does."""

    def __init__(self) -> None:
        self.by_storage: weakref.WeakKeyDictionary[Any, Mark] = weakref.WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Mark:
        return self.by_storage.get(tensor.untyped_storage(), _PLAIN)

    def merged(self, tensors: Iterable[Tensor]) -> Mark:
        return _merge(map(self.get, tensors))

    def add(self, tensor: Tensor, mark: Mark) -> None:
        if mark != _PLAIN:
            self.by_storage[tensor.untyped_storage()] = _merge([self.get(tensor), mark])

    def floor(self, tensor: Tensor) -> float | None:
        """The level up to which a tensor's values are a mask's, by its history or its looks."""
        mark = self.get(tensor)
        if mark != _PLAIN:
            return mark.floor
        lowest = float(tensor.min())
        if not is_mask_constant(lowest):
            return None
        if lowest in _MINIMA:
            return lowest
        zero = tensor == 0
        plain = (zero | (tensor == lowest)).all() and (zero.any() or tensor.ndim == 0)
        return lowest if plain else None

    def masked(self, name: str, arguments: object, out: Tensor) -> Tensor:
        """The cells of an op's output that only carry a mask, whether or not it rounded to -inf."""
        cells = torch.zeros_like(out, dtype=torch.bool)
        operands = ops.floats(arguments)
        constants: list[Any] = [c for c in ops.leaves(arguments) if type(c) in (int, float)]
        for constant in map(float, constants):
            if not is_mask_constant(constant):
                continue
            if name in ops.FILLS and (operands or constant < -6e4 or name == "where"):
                cells |= out == torch.tensor(constant, dtype=torch.float64).to(out.dtype)
            elif name == "mul" and all(((x == 0) | (x == 1)).all() for x in operands):
                cells |= out < 0  # (1 - keep) * -1e9
        if name in ops.BIASED_PRODUCTS:
            operands = operands[:1]
        elif name not in ops.POINTWISE:
            operands = []
        for operand in operands:
            if _broadcasts(operand, out) and (floor := self.floor(operand)) is not None:
                cells |= (operand <= floor).to(out.device)
        return cells & (out.abs() >= -MASK_LEVEL)


_PLAIN = Mark()


def _merge(marks: Iterable[Mark]) -> Mark:
    onsets, floor, origin = _PLAIN
    for mark in marks:
        onsets, origin = onsets | mark.onsets, origin or mark.origin
        if mark.floor is not None:
            floor = mark.floor if floor is None else max(floor, mark.floor)
    return Mark(onsets, floor, origin)


def is_mask_constant(value: float) -> bool:
    """-inf, a dtype's minimum, or a power of ten from -10,000 down, as bfloat16 would round it."""
    if value == -math.inf or value in _MINIMA:
        return True
    return value < MASK_LEVEL and abs(math.remainder(math.log10(-value), 1)) < 0.002


def _broadcasts(operand: Tensor, out: Tensor) -> bool:
    pairs = zip(reversed(operand.shape), reversed(out.shape), strict=False)
    return operand.ndim <= out.ndim and all(have in (1, want) for have, want in pairs)
