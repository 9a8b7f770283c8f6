"""Describes where an error lies, by token, head and channel, when nothing explains it."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from llmlab.inspect.judging.errors import by_head
from llmlab.inspect.wording import listed
from llmlab.kernels.contract.rounding import Truth
from llmlab.models.architecture.sites import Site

_MOST_RUNS = 4
_NEARLY_ALL = 0.98  # of the squared error


def describe(
    site: Site,
    got: Tensor,
    truth: Truth,
    wrong: Tensor,
    past: int = 0,
    chosen: Tensor | None = None,
) -> str:
    """`wrong` marks tokens, `[batch, tokens]`, and `past` counts those before the first.

    A site of the experts needs `chosen`, their numbers.
    """
    error = by_head(got.double() - truth.value).nan_to_num(1e30, 1e30, -1e30)
    counted = wrong[:, None, :, None] & (True if truth.counted is None else truth.counted)
    squares = torch.where(counted, error.square(), 0)
    allowed = torch.where(counted, by_head(truth.slack).square(), 0).nan_to_num()
    parts = [_tokens(wrong.any(0), past)]
    if len(wrong) > 1 and not (rows := wrong.any(1)).all():
        parts.append(f"only in {_listed('row', rows)}")
    if site.routed and chosen is not None:
        experts = chosen.mT[squares.sum(-1) > allowed.sum(-1)].long().unique()
        if len(experts) == len(chosen.mT[counted.any(-1).expand_as(chosen.mT)].unique()):
            parts.append("in every expert of those tokens")
        elif len(experts):
            parts.append(f"only in {_listed('expert', experts.bincount() > 0)}")
    elif site.heads > 1:
        heads = (squares.sum(-1) > allowed.sum(-1)).any(2).any(0)
        if heads.any():
            parts.append("in every head" if heads.all() else f"only in {_listed('head', heads)}")
    if site.axes in ("channels", "heads") and site.holds != "router weights":
        parts.append(_channels(squares.sum((0, 1, 2)), allowed.sum((0, 1, 2))))
    return f"the error is {', '.join(parts)}"


def _tokens(wrong: Tensor, past: int) -> str:
    first = int(wrong.nonzero()[0])
    if not wrong[first:].all() or first == len(wrong) - 1:
        return f"at {_listed('token', wrong, past)}"
    return f"at every token from {past + first} on" if past + first else "at every token"


def _channels(squares: Tensor, allowed: Tensor) -> str:
    marked = squares > allowed
    if not marked.any() or marked.float().mean() > 0.9:
        return "across the channels"
    if squares[marked].sum() < _NEARLY_ALL * squares.sum():
        return "across the channels"
    for parity, name in enumerate(("even", "odd")):
        if marked.equal(torch.arange(len(marked)) % 2 == parity):
            return f"in the {name} channels"
    return f"in {_listed('channel', marked)}"


def _listed(noun: str, marked: Tensor, start: int = 0) -> str:
    """`heads 0 to 2 and 5`, or their number if they are scattered."""
    indices: Sequence[int] = (marked.nonzero()[:, 0] + start).tolist()
    runs = [[n for _, n in run] for _, run in groupby(enumerate(indices), lambda at: at[1] - at[0])]
    if len(runs) > _MOST_RUNS:
        return f"{len(indices):,} of {len(marked):,} {noun}s"
    spans = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return f"{noun}{'s' * (len(indices) > 1)} {listed(spans)}"
