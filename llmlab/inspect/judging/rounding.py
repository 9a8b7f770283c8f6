"""Each op's true result for given inputs, and how far rounding can take a correct kernel from it.

The allowance follows the sizes of the terms, not of the result, so it grows where an op is
ill-conditioned. It assumes that a kernel may round any intermediate to the unit's dtype, but adds
up long sums in float32. Errors that are independent are added in quadrature.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.judging.opcall import OpCall
from llmlab.kernels import eager
from llmlab.models.architecture.steps import STEPS

U32 = 2.0**-24  # float32's unit roundoff
_TILE = 2**17  # weights widened at a time


class Truth(NamedTuple):
    value: Tensor  # float64
    slack: Tensor  # the error that rounding explains, in each cell
    counted: Tensor | None = None  # the cells that mean something; None is all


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
        """A dot product's, relative to its result plus the 2-norm of its terms."""
        return 2.5 * self.u + summing(n_terms)


def summing(n_terms: int) -> float:
    """The relative error of a float32 sum in any order."""
    return float(U32 * (8 + 2 * n_terms**0.5))


def _linear(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, weight, bias = call.args
    x = x[..., tokens, :].double()
    squares = x.square()
    value = x.new_empty((*x.shape[:-1], len(weight)))
    terms = torch.empty_like(value)
    rows = max(1, _TILE // weight.shape[1])
    for start in range(0, len(weight), rows):
        tile = weight[start : start + rows].to(torch.float64, copy=True)
        value[..., start : start + rows] = x @ tile.T
        terms[..., start : start + rows] = squares @ tile.square_().T
    size = terms.sqrt_() + value.abs()
    if bias is not None:
        value, size = value + bias.double(), size + bias.double().abs()
    underflow = p.tiny * squares.sum(-1, keepdim=True).sqrt()  # of the weights
    return Truth(value, p.of_sum(weight.shape[1]) * size + underflow)


def _rms_norm(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, weight, eps = call.args
    x, weight = x[..., tokens, :].double(), weight.double()
    normed = eager.rms_norm(x, torch.ones_like(weight), eps).abs()
    gain = weight.abs() + abs(call.options.get("offset", 0.0))
    slack = (p.chain + summing(len(weight))) * normed * gain + p.tiny * (gain + normed)
    return Truth(eager.rms_norm(x, weight, eps, **call.options), slack)


def _layer_norm(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, weight, bias, eps = call.args
    x, weight = x[..., tokens, :].double(), weight.double()
    bias = torch.zeros_like(weight) if bias is None else bias.double()
    mean = x.mean(-1, keepdim=True)
    deviation = ((x - mean).square().mean(-1, keepdim=True) + eps).sqrt()
    normed, offset = (x - mean) / deviation, mean.abs() / deviation
    # A large mean cancels, once in x - mean and twice in a one-pass variance.
    sums = summing(len(weight)) * (1 + offset)
    in_normed = (p.chain + sums * (1 + offset)) * normed.abs() + 2 * p.u * offset + sums + p.tiny
    slack = in_normed * weight.abs() + 3 * p.u * bias.abs() + p.tiny * normed.abs()
    return Truth(normed * weight + bias, slack)


def _rope(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, cos, sin = (arg[..., tokens, :].double() for arg in call.args)
    sums = (eager.rope(x.abs(), cos.abs() + p.tiny / p.u, s, **call.options) for s in (sin, -sin))
    size = torch.maximum(*(each.abs() for each in sums))  # |x cos| + |y sin|
    return Truth(eager.rope(x, cos, sin, **call.options), (p.chain - 2 * p.u) * size)


def _softmax(call: OpCall, tokens: slice, p: Precision) -> Truth:
    scores = call.args[0][..., tokens, :].double()
    return Truth(pattern := scores.softmax(-1), softmax_slack(scores, pattern, p))


def softmax_slack(scores: Tensor, pattern: Tensor, p: Precision) -> Tensor:
    below = (scores.amax(-1, keepdim=True) - scores).clamp(max=1e3)  # what exp is given
    return pattern * (p.chain + summing(scores.shape[-1]) + p.u * below)


def _activation(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, gate = (None if arg is None else arg[..., tokens, :].double() for arg in call.args)
    assert x is not None
    value = eager.activation(x, gate, **call.options)
    # GELU's 1 + erf cancels for a negative x, so its error follows x and not the result.
    cancels = p.u if call.options["kind"].startswith("gelu") else 0.0
    inner = (cancels + 4 * U32) * x.abs() + p.tiny
    return Truth(value, p.chain * value.abs() + (inner if gate is None else inner * gate.abs()))


def _add(call: OpCall, tokens: slice, p: Precision) -> Truth:
    value = call.args[0][..., tokens, :].double() + call.args[1][..., tokens, :].double()
    return Truth(value, 4 * p.u * value.abs())


def _step(call: OpCall, tokens: slice, p: Precision) -> Truth:
    value = STEPS[call.op](call.args[0][..., tokens, :].double(), call.args[1])
    return Truth(value, p.chain * value.abs() + p.tiny * call.args[1])


def _cast(call: OpCall, tokens: slice, p: Precision) -> Truth:
    """A copy, a lookup or a value that is passed on. Its first argument is the true value."""
    source = call.args[0][..., tokens, :]
    value = source.double()
    lossless = torch.promote_types(source.dtype, call.dtype) == call.dtype
    return Truth(value, value.abs() * (0.0 if lossless else 2 * p.u))


RULES: dict[str, Callable[[OpCall, slice, Precision], Truth]] = {
    "linear": _linear,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "rope": _rope,
    "softmax": _softmax,
    "activation": _activation,
    "add": _add,
    **dict.fromkeys(STEPS, _step),
    "copy": _cast,
    "embedding": _cast,
    "": _cast,
}
