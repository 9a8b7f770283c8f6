"""Softmax over the last axis. It runs as an op of its own only where attention is not fused."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import VERY_LONG, Case, by_row, minus_infinity
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth, summing


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1, dtype=at_least_float32(x.dtype)).to(x.dtype)


def with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """Scores `[batch, heads, queries, keys]`, and each head's sink as one more key."""
    return torch.cat(
        [scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1
    )


def pattern_of(
    scores: Tensor, sinks: Tensor | None, kernel: Callable[[Tensor], Tensor] = softmax
) -> Tensor:
    """A sink takes its share of the softmax and is then dropped, so a row sums to less than 1."""
    return kernel(scores) if sinks is None else kernel(with_sinks(scores, sinks))[..., :-1]


def softmax_slack(scores: Tensor, pattern: Tensor, p: Precision) -> Tensor:
    below = (scores.amax(-1, keepdim=True) - scores).clamp(max=1e3)  # what exp is given
    return pattern * (p.chain + summing(scores.shape[-1]) + p.u * below)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    scores = call.args[0][..., tokens, :].double()
    return Truth(pattern := scores.softmax(-1), softmax_slack(scores, pattern, p))


OP = Op(
    name="softmax",
    arguments={"x": "activation"},
    definition=softmax,
    rule=_rule,
    cases=(
        *by_row("softmax"),
        minus_infinity("softmax"),
        Case("softmax", "scores", (2, 3, 5, 9)),
        Case("softmax", "all very negative", (2, 3, 40), mean=-500),
        Case("softmax", "a row of -inf", (2, 3, 9), plant=(0, (0, 1), -inf)),
        Case(
            "softmax", "wide, mostly masked", (1, 2, 9001), plant=(0, (0, 1, slice(0, 8500)), -inf)
        ),
        *(
            Case("softmax", name, (1, 2, VERY_LONG), plant=(0, (0, 1, at), 100), long=True)
            for name, at in (("an early peak", 5), ("a late peak", -5))
        ),
    ),
    timed_cases=(Case("softmax", "8 × 4096 × 4096", (1, 8, 4096, 4096)),),
    tolerances=(1e-5, 1.5e-3, 1.2e-2),
)
