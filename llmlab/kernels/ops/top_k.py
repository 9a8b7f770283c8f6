"""The choice of experts: for each token, the numbers of the `k` with the highest scores.

The numbers are float32, like any other site's values. Kernels may give them in any order. At a
near tie rounding decides, so a choice is judged by whether rounding could have led to it.
"""

from collections.abc import Iterator
from functools import partial
from math import inf, nan
from typing import Any, Literal

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import LONG, VIEWS, Case, Noise
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, dropped_bias, fixed
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import U32, Precision, Truth

Score = Literal["softmax", "sigmoid"]


def scores_of(logits: Tensor, score: Score) -> Tensor:
    wide = logits.to(at_least_float32(logits.dtype))
    return wide.softmax(-1) if score == "softmax" else wide.sigmoid()


def top_k(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    *,
    score: Score = "softmax",
    groups: int = 1,
    kept_groups: int = 1,
    group_best: int = 1,
) -> Tensor:
    """Best first. NaN counts as the best, so that it is not hidden, and a tie goes to the lowest.

    Experts are ranked by their score plus `bias`. With `groups`, only those in the `kept_groups`
    best are eligible, and a group is ranked by the sum of its `group_best` best.
    """
    dtype = at_least_float32(logits.dtype)
    if bias is None and group_best == 1:  # both score functions keep the logits' order
        ranked = logits.to(dtype)
    else:
        ranked = scores_of(logits, score) + (0 if bias is None else bias)
    if groups > 1:
        by_group = torch.unflatten(ranked, -1, (groups, -1))
        places = _best_first(_group_scores(by_group, group_best)).argsort(-1)
        ranked = by_group.masked_fill(places[..., None] >= kept_groups, -inf).flatten(-2)
    return _best_first(ranked)[..., :k].to(dtype)


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)


def _group_scores(by_group: Tensor, best: int) -> Tensor:
    return by_group.topk(best, -1).values.sum(-1)


def well_formed(chosen: Tensor, n_experts: int) -> Tensor:
    """The cells that hold an expert's number."""
    return (chosen == chosen.floor()) & (chosen >= 0) & (chosen < n_experts)


def is_possible(
    call: OpCall, tokens: slice, p: Precision, chosen: Tensor, doubt: Tensor | float = 0.0
) -> Tensor:
    """Whether rounding could lead to each token's choice, as `[batch, tokens, 1]`.

    `doubt` is how far each logit may be from the one that the choice was made on.
    """
    logits, options = call.args[0][..., tokens, :].double(), {**OP.defaults, **call.options}
    low, high = _score_range(logits, call.args[1], options["score"], p, doubt)
    valid = well_formed(chosen, logits.shape[-1])
    taken = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, chosen.where(valid, 0).long(), 1)
    distinct = valid.all(-1, keepdim=True) & (taken.sum(-1, keepdim=True) == chosen.shape[-1])

    worst = high.masked_fill(~taken, inf).amin(-1, keepdim=True)
    passed_over = ~taken & (low > worst)  # experts that surely beat one that was chosen
    low, high, used, barred = (
        torch.unflatten(x, -1, (options["groups"], -1)) for x in (low, high, taken, passed_over)
    )
    used, barred = used.any(-1), barred.any(-1)
    low, high = (_group_scores(x, options["group_best"]) for x in (low, high))
    # The groups that were kept are those in use, and then the best that hold no such expert.
    places = _best_first(high.masked_fill(barred, -inf).masked_fill(used, inf)).argsort(-1)
    kept = places < options["kept_groups"]
    in_order = high.masked_fill(~kept, inf).amin(-1) >= low.masked_fill(kept, -inf).amax(-1)
    sound = in_order & ~(kept & barred).any(-1) & ~(used & ~kept).any(-1)
    undefined = ~(low.isfinite() & high.isfinite()).all(-1) | logits.isnan().any(-1)
    return torch.logical_and(distinct, (sound | undefined)[..., None])


def _score_range(
    logits: Tensor, bias: Tensor | None, score: Score, p: Precision, doubt: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The least and the most that a kernel could take for each expert's score plus bias."""
    if score == "softmax":
        logits = logits - logits.logsumexp(-1, keepdim=True)
    doubt = doubt + 4 * U32 * logits.abs().clamp(max=1e3)
    of = torch.exp if score == "softmax" else torch.sigmoid
    low, high, shift = (
        of(logits - doubt),
        of(logits + doubt),
        torch.zeros(()) if bias is None else bias.double(),
    )
    rounding = (2 * p.u + 8 * U32) * (high + shift.abs()) + p.tiny
    return low + shift - rounding, high + shift + rounding


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    logits, bias, k = call.args
    value = top_k(logits[..., tokens, :].double(), bias, k, **call.options)
    return Truth(value, torch.zeros_like(value), accepts=partial(is_possible, call, tokens, p))


def _cases() -> Iterator[Case]:
    """`size` is `k`."""
    case, plain = partial(Case, "top_k"), partial(Case, "top_k", optional=False)
    sigmoid = {"score": "sigmoid"}
    grouped = {**sigmoid, "groups": 4, "kept_groups": 2, "group_best": 2}
    yield plain("one expert", (1, 1, 1), size=1)
    yield plain("all the experts", (2, 3, 5), size=5)
    yield plain("8 of 32", (2, 9, 32), size=8, quick=True)
    yield plain("one token, 10 of 513", (1, 1, 513), size=10)
    yield plain("all negative", (2, 3, 33), mean=-50)
    yield plain("a row of ties", (2, 3, 24), plant=(0, (0, 1), 0))
    yield plain("thousands of tokens", (1, LONG, 8), long=True)
    for layout in VIEWS:
        yield plain(f"{layout} view", (2, 3, 40), layout=layout)
    yield case("softmax with a bias", (2, 9, 16))
    yield case("sigmoid with a bias", (2, 9, 33), sigmoid, quick=True)
    yield case("float32 logits", (2, 9, 33), sigmoid, source=torch.float32)
    yield case("groups by their two best", (2, 19, 32), grouped, size=4, quick=True)
    yield case("groups, negative scores", (2, 19, 32), grouped, plant=(1, slice(None), -3))
    yield plain("groups by their best", (2, 19, 24), {"groups": 6, "kept_groups": 2}, size=4)
    yield plain("NaN", (2, 3, 40), plant=(0, (1, 1, 39), nan))
    yield plain("a row of NaN", (2, 3, 40), plant=(0, (1, 1), nan))
    yield plain("a row of -inf", (2, 3, 40), plant=(0, (1, 1), -inf))
    yield case("groups, NaN", (2, 3, 32), grouped, plant=(0, (1, 1), nan))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    return [0.1 * noise(case.shape[-1]) if case.optional else None, case.size or 3]


def other_score(op: BoundOp) -> Misreading:
    right = op.options.get("score", "softmax")
    other = "sigmoid" if right == "softmax" else "softmax"
    words = f"it matches router scores from a {other}, and the model's are from a {right}"
    return fixed("router_score", words, op.with_options(score=other))


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    yield other_score(op)
    yield from dropped_bias(op)
    if op.options.get("groups", 1) > 1:
        words = "it matches a choice among all experts, and not within the best groups"
        yield fixed("router_groups", words, op.with_options(groups=1, kept_groups=1))
        best = 3 - op.options.get("group_best", 1)
        words = f"it matches groups ranked by their {'best expert' if best == 1 else 'two best'}"
        yield fixed("router_groups", words, op.with_options(group_best=best))


OP: Op = Op(
    name="top_k",
    arguments={"logits": "activation", "bias": "weight", "k": "size"},
    options={"score": "softmax", "groups": 1, "kept_groups": 1, "group_best": 1},
    wide=True,
    wide_arguments=("bias",),
    definition=top_k,
    output_shape=lambda shapes: (*shapes[0][:-1], *shapes[2]),
    scratch=lambda extent: 8 * WIDE * extent.cells,
    rule=_rule,
    cases=tuple(_cases()),
    example=_example,
    misreadings=_misreadings,
)
