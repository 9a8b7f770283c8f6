"""Says what faulty code does instead, if a known misreading reproduces its values.

A misreading is reported only if, with it, every token is within rounding, most of the error is
gone, and no other misreading fits as well.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.comparing.fault import Explanation
from llmlab.inspect.judging.errors import by_head, joined
from llmlab.inspect.replaying import clues, misreadings
from llmlab.inspect.replaying.fitting import ALIKE, refine, roundest, size
from llmlab.inspect.replaying.misreadings import Clues, Misreading
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.replaying.replay import MANY, Replay
from llmlab.inspect.words import spell
from llmlab.placement.units import describe_unit

_SEARCHED, _CHECKED = 24, 256  # tokens after the first wrong one
_LEFT = 1 / 3  # the most of the error that may remain
_FINALISTS = 8
_ALONG = 0.2  # the least cosine between the error and a misreading's effect, to search it
# A factor at one of these sites is also an attention scale, and is reported as that.
_BEFORE_SCORES = ("attn.q", "attn.k", "attn.q_norm", "attn.k_norm", "attn.rot_q", "attn.rot_k")

_Key = tuple[str, str, tuple[int, ...]]  # a misreading's kind and words, and the ops that make it


class Chain:
    """The ops from recorded inputs up to the wrong site, which is the last of them."""

    def __init__(
        self,
        operations: Sequence[Operation],
        recorded: Mapping[str, Tensor],
        slack: Tensor,
        wrong: Tensor,
    ) -> None:
        """`slack` is the site's allowance, and `wrong` `[batch, tokens]` marks its wrong tokens."""
        self.operations, self.site = operations, operations[-1].site
        names = {self.site.name, *(read for each in operations for read in each.reads)}
        self.recorded = {name: recorded[name] for name in names if name in recorded}
        self._slack, self.wrong = slack, wrong
        self._got = self._comparable(self.recorded[self.site.name])
        spread = by_head(slack).norm(dim=-1, keepdim=True).float()
        if self.site.axes == "scores":
            spread = torch.ones_like(spread)
        self._weights = (wrong[:, None, :, None] / spread).nan_to_num(0.0, 0.0)
        self.right = self._run({}, {})
        self.error = self.residual({})

    def first(self, n: int) -> "Chain":
        """On the first tokens alone, where it has all of them: they do not depend on the rest."""
        lengths = {x.shape[-2] for x in self.recorded.values()}  # keys may be more than queries
        if n >= max(lengths) or len(lengths) > 1 or any(op.skipped for op in self.operations):
            return self
        keyed = {read for each in self.operations for read in each.reads[3:]}
        keyed |= {self.site.name} if self.site.axes == "scores" else set()
        recorded = {
            name: x[..., :n, :n] if name in keyed else x[..., :n, :]
            for name, x in self.recorded.items()
        }
        operations = [replace(each, tokens=each.tokens.first(n)) for each in self.operations]
        return Chain(operations, recorded, self._slack[..., :n, :], self.wrong[:, :n])

    def residual(self, changed: Mapping[int, Operation]) -> Tensor:
        """The error that is left at the wrong tokens with these ops, in units of the allowance."""
        out = self._comparable(self._run(changed, self.right)[self.site.name])
        return torch.where(self._weights > 0, (out - self._got) * self._weights, 0)

    def is_reproduced(self, changed: Mapping[int, Operation], idle: Tensor | None) -> bool:
        operations = [changed.get(index, each) for index, each in enumerate(self.operations)]
        findings = Replay(self.recorded, MANY).advance(operations)
        excess = joined(each.errors for each in findings if each.errors is not None).excess
        if idle is not None:
            excess = excess.masked_fill(idle[:, : excess.shape[1]], 0)
        return bool(excess.max() <= 1)

    def _run(
        self, changed: Mapping[int, Operation], right: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Ops that no change reaches keep their `right` values."""
        values, touched = {**self.recorded, **right}, set[str]()
        for index, operation in enumerate(self.operations):
            if not right or index in changed or not touched.isdisjoint(operation.reads):
                inputs = [values[read] for read in operation.reads]
                values[operation.site.name] = changed.get(index, operation).run(inputs)
                touched.add(operation.site.name)
        return values

    def _comparable(self, x: Tensor) -> Tensor:
        """Scores matter only through their softmax."""
        return by_head(x.float().softmax(-1) if self.site.local == "attn.scores" else x.float())


class _Candidate(NamedTuple):
    """One misreading, made at some of a chain's ops."""

    at: Mapping[int, Misreading]
    where: str  # empty if it is at every op that it can be

    @property
    def misreading(self) -> Misreading:
        return next(iter(self.at.values()))

    def changed(self, number: float) -> dict[int, Operation]:
        return {index: each.change(number) for index, each in self.at.items()}


class _Fit(NamedTuple):
    left: float  # the residual's size
    number: float | None
    key: _Key


class _Trial(NamedTuple):
    fit: _Fit  # with what is left as a share of the error
    chain: Chain
    candidate: _Candidate

    def changed(self) -> dict[int, Operation]:
        return self.candidate.changed(self.fit.number or 0.0)


# What other recorded sites say of these changed ops: 1 for, -1 against, and 0 nothing.
Elsewhere = Callable[[Sequence[Operation]], int]


def explain(
    chain: Chain,
    idle: Tensor | None,
    siblings: Sequence[Operation] = (),
    past: int = 0,
    elsewhere: Elsewhere | None = None,
) -> Explanation | None:
    """`siblings` are the other ops of the site's unit, and `past` counts the tokens in a cache."""
    first = int(chain.wrong.any(0).nonzero()[0])
    whole = chain.first(first + _CHECKED)
    got, right = whole.recorded[chain.site.name], whole.right[chain.site.name]
    last = whole.operations[-1]
    found = Clues(past + first, [clues.rotary_offset(last, got, right)] if last.rotary else [])
    order = None if chain.site.axes == "scores" else clues.channel_order(got, right)

    # Code that sees later tokens would see fewer in a shorter run, so that is tried on all.
    short = whole.first(first + _SEARCHED)
    fits = [
        _search(short, key, each)
        for key, each in _candidates(short, found, order, siblings).items()
        if key[0] != "not_causal" and _is_promising(short, each)
    ]
    candidates = _candidates(whole, found, order, siblings)
    fits = sorted(fits, key=lambda fit: fit.left)[:_FINALISTS]
    fits = [fit for fit in fits if fit.left < 2 * _LEFT * size(short.error)]
    finals = [_finish(whole, fit, candidates[fit.key]) for fit in fits if fit.key in candidates]
    error = size(whole.error)
    trials = [_Trial(f._replace(left=f.left / error), whole, candidates[f.key]) for f in finals]
    for key, each in _candidates(chain, found, None, ()).items():
        if key[0] == "not_causal":
            left = size(chain.residual(each.changed(0))) / size(chain.error)
            trials.append(_Trial(_Fit(left, None, key), chain, each))
    return _choose(sorted(trials, key=lambda trial: trial.fit.left), idle, elsewhere)


def _choose(
    trials: Sequence[_Trial], idle: Tensor | None, elsewhere: Elsewhere | None
) -> Explanation | None:
    if not trials or not trials[0].fit.left <= _LEFT:
        return None
    # Our own float32 arithmetic blurs a comparison at float32's level.
    factor = 2 if trials[0].chain.operations[-1].dtype == torch.float32 else ALIKE
    alike = [trial for trial in trials if trial.fit.left <= factor * trials[0].fit.left]
    # A cap that is left out is also a very large one, and the simpler reading is meant.
    plain = {trial.candidate.misreading.kind for trial in alike if trial.fit.number is None}
    alike = [t for t in alike if t.fit.number is None or t.candidate.misreading.kind not in plain]
    if elsewhere and not _agree(alike):
        support = [elsewhere(list(trial.changed().values())) for trial in alike]
        alike = [trial for trial, each in zip(alike, support, strict=True) if each == max(support)]
    if not _agree(alike):
        return None
    # Of the same misreading in places that act alike, the most widespread, and then the latest.
    fit, chain, winner = best = max(alike, key=lambda t: (not t.candidate.where, *t.candidate.at))
    if not chain.is_reproduced(best.changed(), idle):
        return None
    misreading = winner.misreading
    words = misreading.words.format(spell(fit.number or 0), right=spell(misreading.right or 0))
    places = {trial.candidate.where for trial in alike}
    # Otherwise the place is in doubt. But the sign of an offset means nothing without one.
    where = winner.where if len(places) == 1 or misreading.kind == "position_offset" else ""
    return Explanation(misreading.kind, fit.number, f"{where}, {words}" if where else words)


def _agree(trials: Sequence[_Trial]) -> bool:
    """An offset of the queries is the opposite one of the keys, so signs do not count."""
    sizes = [abs(trial.fit.number or 0.0) for trial in trials]
    kinds = {trial.candidate.misreading.kind for trial in trials}
    return len(kinds) == 1 and math.isclose(min(sizes), max(sizes), rel_tol=0.1)


def _is_promising(chain: Chain, candidate: _Candidate) -> bool:
    """Whether one of a few guesses moves the values along the error, so that a search may pay."""
    guesses = sorted(candidate.misreading.guesses)
    if len(guesses) < 4 or len(chain.operations) == 1:
        return True
    for number in (guesses[0], guesses[len(guesses) // 2], guesses[-1]):
        effect = chain.residual(candidate.changed(number)) - chain.error
        if (effect.double() * chain.error).sum().abs() > _ALONG * size(effect) * size(chain.error):
            return True
    return False


def _search(chain: Chain, key: _Key, candidate: _Candidate) -> _Fit:
    misreading = candidate.misreading

    def residual(number: float) -> Tensor:
        return chain.residual(candidate.changed(number))

    if not misreading.guesses:
        return _Fit(size(residual(0.0)), None, key)
    if misreading.fit is None:
        return _Fit(*min((size(residual(n)), float(n)) for n in misreading.guesses), key)
    tried = {float(number): residual(number) for number in misreading.guesses}
    if misreading.right:
        tried[misreading.right] = residual(misreading.right)
    number, left = refine(residual, tried, misreading.fit)
    return _Fit(left, number, key)


def _finish(chain: Chain, fit: _Fit, candidate: _Candidate) -> _Fit:
    """The same fit on more tokens, with its number made round."""

    def residual(number: float) -> Tensor:
        return chain.residual(candidate.changed(number))

    if fit.number is None or candidate.misreading.fit is None:
        return fit._replace(left=size(residual(fit.number or 0.0)))
    tried = {number: residual(number) for number in (fit.number, fit.number * 1.001)}
    number, left = roundest(residual, *refine(residual, tried, candidate.misreading.fit))
    right = candidate.misreading.right
    if right and size(residual(right)) <= 2 * left:  # then it is not the number that is wrong
        left = math.inf
    return _Fit(left, number, fit.key)


def _candidates(
    chain: Chain, found: Clues, order: Tensor | None, siblings: Sequence[Operation]
) -> dict[_Key, _Candidate]:
    """Each misreading everywhere, in each unit alone and, in a short chain, at each op alone."""
    operations = chain.operations
    alike: dict[tuple[str, str], dict[int, Misreading]] = defaultdict(dict)
    for index in range(len(operations)):
        for each in _misreadings_at(chain, index, found, order, siblings):
            if each.guesses or "{}" not in each.words:
                alike[each.kind, each.words][index] = each
    is_short = sum(each.op == "attention" and each.site.axes == "heads" for each in operations) < 2

    candidates: dict[_Key, _Candidate] = {}
    for label, at in alike.items():
        places = {tuple(at): ""}
        for index in at:
            site = operations[index].site
            in_unit = tuple(i for i in at if operations[i].site.unit == site.unit)
            same_site = tuple(i for i in at if operations[i].site.local == site.local)
            places.setdefault(in_unit, f"in {describe_unit(site.unit)}")
            places.setdefault(same_site, f"at every {site.local}")
            if is_short or label[0] in ("position_offset", "bias_dropped", "weight_transposed"):
                places.setdefault((index,), f"at {site.shown_as}")
        for indices, where in places.items():
            candidates[*label, indices] = _Candidate({i: at[i] for i in indices}, where)
    return candidates


def _misreadings_at(
    chain: Chain, index: int, found: Clues, order: Tensor | None, siblings: Sequence[Operation]
) -> Iterator[Misreading]:
    operation = chain.operations[index]
    site, is_last = operation.site, index == len(chain.operations) - 1
    yield from misreadings.misreadings(operation, found)
    if is_last and order is not None:
        yield misreadings.reordered(operation, order)
    has_scores = any(each.op == "attention" for each in chain.operations[index:])
    if is_last:
        is_scaled = operation.op not in ("add", "") and site.axes != "scores"
    else:
        is_scaled = operation.op in ("linear", "embedding") or site.local.endswith("_post")
        is_scaled &= operation.op != "add" and not (has_scores and site.local in _BEFORE_SCORES)
    if is_scaled:
        yield from misreadings.scalings(operation)
    if is_last and site.local in ("mlp.pre", "mlp.pre_linear"):
        for other in siblings:
            if other.site.local in {"mlp.pre", "mlp.pre_linear"} - {site.local}:
                yield misreadings.swapped(operation, other)
