"""Says what faulty code does instead, if a known misreading reproduces its values.

A misreading is reported only if, with it, every token is within rounding, most of the error is
gone, and no other misreading fits as well.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.judging.fault import Explanation
from llmlab.inspect.replaying import clues
from llmlab.inspect.replaying.candidates import Candidate, Key, candidates_of
from llmlab.inspect.replaying.chain import Chain
from llmlab.inspect.replaying.fitting import ALIKE, refine, roundest, size
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.wording import spell
from llmlab.kernels.contract.misreading import Clues

_SEARCHED, _CHECKED = 24, 256  # tokens after the first wrong one
_LEFT = 1 / 3  # the most of the error that may remain
_NOTHING = 1e-2  # a factor inside a chain that is smaller counts as leaving the op out
_FINALISTS = 8
_ALONG = 0.2  # the least cosine between the error and a misreading's effect, to search it


class _Fit(NamedTuple):
    left: float  # the residual's size
    number: float | None
    key: Key


class _Trial(NamedTuple):
    fit: _Fit  # with what is left as a share of the error
    chain: Chain
    candidate: Candidate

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
    found = Clues(
        past + first, past, [clues.rotary_offset(last, got, right)] if last.rotary else []
    )
    has_channels = chain.site.axes in ("channels", "heads") and chain.site.holds != "choice"
    order = clues.channel_order(got, right) if has_channels else None

    # Code that sees later tokens would see fewer in a shorter run, so that is tried on all.
    short = whole.first(first + _SEARCHED)
    fits = [
        _search(short, key, each)
        for key, each in candidates_of(short, found, order, siblings).items()
        if key[0] != "not_causal" and _is_promising(short, each)
    ]
    candidates = candidates_of(whole, found, order, siblings)
    fits = sorted(fits, key=lambda fit: fit.left)[:_FINALISTS]
    fits = [fit for fit in fits if fit.left < 2 * _LEFT * size(short.error)]
    finals = [_finish(whole, fit, candidates[fit.key]) for fit in fits if fit.key in candidates]
    if not (error := size(whole.error)):
        return None
    trials = [_Trial(f._replace(left=f.left / error), whole, candidates[f.key]) for f in finals]
    for key, each in candidates_of(chain, found, None, ()).items():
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
    alike = [trial for trial in alike if trial.chain.is_reproduced(trial.changed(), idle)]
    if not alike:
        return None
    # A cap that is left out is also a very large one, and the simpler reading is meant.
    plain = {trial.candidate.misreading.kind for trial in alike if trial.fit.number is None}
    alike = [t for t in alike if t.fit.number is None or t.candidate.misreading.kind not in plain]
    if elsewhere and not _agree(alike):
        support = [elsewhere(list(trial.changed().values())) for trial in alike]
        alike = [trial for trial, each in zip(alike, support, strict=True) if each == max(support)]
    if not _agree(alike):
        return None
    # Of the same misreading in places that act alike, the most widespread, and then the latest.
    fit, _, winner = max(alike, key=lambda t: (not t.candidate.where, *t.candidate.at))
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


def _is_promising(chain: Chain, candidate: Candidate) -> bool:
    """Whether one of a few guesses moves the values along the error, so that a search may pay."""
    guesses = sorted(candidate.misreading.guesses)
    if len(guesses) < 4 or len(chain.operations) == 1:
        return True
    for number in (guesses[0], guesses[len(guesses) // 2], guesses[-1]):
        effect = chain.residual(candidate.changed(number)) - chain.error
        if (effect.double() * chain.error).sum().abs() > _ALONG * size(effect) * size(chain.error):
            return True
    return False


def _search(chain: Chain, key: Key, candidate: Candidate) -> _Fit:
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


def _finish(chain: Chain, fit: _Fit, candidate: Candidate) -> _Fit:
    """The same fit on more tokens, with its number made round."""

    def residual(number: float) -> Tensor:
        return chain.residual(candidate.changed(number))

    if fit.number is None or candidate.misreading.fit is None:
        return fit._replace(left=size(residual(fit.number or 0.0)))
    tried = {number: residual(number) for number in (fit.number, fit.number * 1.001)}
    number, left = roundest(residual, *refine(residual, tried, candidate.misreading.fit))
    right, guesses = candidate.misreading.right, candidate.misreading.guesses
    if candidate.misreading.fit == "log":  # far out, a number only mimics an op that is left out
        left = left if min(guesses) / 10 <= number <= max(guesses) * 10 else math.inf
    elif abs(number) < _NOTHING and len(chain.operations) - 1 not in candidate.at:
        left = math.inf
    if right and size(residual(right)) <= 2 * left:  # then it is not the number that is wrong
        left = math.inf
    return _Fit(left, number, fit.key)
