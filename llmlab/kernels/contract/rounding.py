"""What the ops' rounding rules are written with.

A rule gives an op's true result in float64, and how far rounding can take a correct kernel from it.
That allowance follows the sizes of the terms, not of the result, so it grows where an op is
ill-conditioned. It assumes that a kernel may round any intermediate to the unit's dtype, but adds
up long sums in float32. Errors that are independent are added in quadrature.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall

U32 = 2.0**-24  # float32's unit roundoff


class Truth(NamedTuple):
    value: Tensor  # float64
    slack: Tensor  # the error that rounding explains, in each cell
    counted: Tensor | None = None  # the cells that mean something; None is all
    # A choice has several right answers at a near tie. This tells the tokens at which a given
    # output is one of them, as `[batch, tokens, 1]`.
    accepts: Callable[[Tensor], Tensor] | None = None

    def settled(self, output: Tensor) -> Tensor:
        """An output to measure against `value`, which takes its place where it is as right."""
        if self.accepts is None:
            return output
        return torch.where(self.accepts(output), self.value.to(output.dtype), output)


class Intermediate(NamedTuple):
    """A value on the way to an op's result, which can overflow although the result would fit."""

    words: str
    values: Tensor  # float64, [batch, tokens, n] or [batch, heads, tokens, n]
    dtype: torch.dtype  # that must hold it
    masked: bool = False  # it does harm only in a kernel that adds its mask to the scores


class Precision(NamedTuple):
    u: float  # the relative error of one rounding
    chain: float  # of a short formula: six roundings, and float32's fast approximations
    tiny: float  # the absolute error of underflow

    @staticmethod
    def of(dtype: torch.dtype) -> "Precision":
        info = torch.finfo(dtype)
        # float32 and bfloat16 hardware may flush subnormals to zero. float16's does not.
        tiny = info.tiny * info.eps if dtype == torch.float16 else info.tiny
        return Precision(info.eps / 2, 3 * info.eps + 32 * U32, tiny)

    def of_sum(self, n_terms: int) -> float:
        """A dot product's relative error, as a share of its result plus the 2-norm of its terms."""
        return 2.5 * self.u + summing(n_terms)


def summing(n_terms: int) -> float:
    """The relative error of a float32 sum in any order."""
    return float(U32 * (8 + 2 * n_terms**0.5))


def exact_but_for_a_cast(call: OpCall, tokens: slice, p: Precision) -> Truth:
    """The rule of an op whose true result is its first argument."""
    source = call.args[0][..., tokens, :]
    value = source.double()
    lossless = torch.promote_types(source.dtype, call.dtype) == call.dtype
    return Truth(value, value.abs() * (0.0 if lossless else 2 * p.u))
