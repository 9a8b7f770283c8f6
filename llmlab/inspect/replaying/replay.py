"""Recomputes recorded sites from their nearest recorded inputs, and judges them.

One op has a rule for how far rounding can move it (`judging`). Through a chain of unrecorded sites
that has no useful bound, so a few noisy copies of the chain run beside the exact one. Each op adds
noise in proportion to its own rule, and their spread at the next recorded site is allowed too.

A choice of experts is judged by its margin. One that was not recorded is inferred at near ties
(`choices.py`). If no site shows it, the exact choice is taken, or else the copies choose in every
way that rounding allows, which makes the limit far wider.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.engines.roundings import rounded
from llmlab.inspect.judging.errors import Errors, measure
from llmlab.inspect.replaying import choices
from llmlab.inspect.replaying.allowance import PRODUCTS, allowed
from llmlab.inspect.replaying.operation import Operation
from llmlab.kernels.contract.rounding import Precision, Truth
from llmlab.kernels.ops.top_k import is_possible

FEW, MANY = 3, 24  # copies for a first look, and to confirm a suspicion

# A rule allows about eight times the usual error. The noise is a third of that, so that the copies
# also meet the rare flips of a near tie in a softmax, and twice their spread is allowed.
_NOISE, _SPREAD = 1 / 3, 2.0
_DECLARED = 1.5  # times the error of a rounding that the engine declares
_LOGITS = 2**22  # judged at a time


class Estimate(NamedTuple):
    value: Tensor
    copies: Sequence[Tensor] = ()  # none where the value was recorded

    def copy(self, index: int) -> Tensor:
        return self.copies[index] if self.copies else self.value

    def part(self, tokens: slice) -> "Estimate":
        return Estimate(self.value[:, tokens], [each[:, tokens] for each in self.copies])


class Finding(NamedTuple):
    """What one op should have given. The logits come in several, a run of tokens in each."""

    operation: Operation
    inputs: Sequence[Tensor]
    truth: Truth
    errors: Errors | None  # None at a site that was not recorded
    sampled: bool  # the allowance rests on the noisy copies
    # For a choice of experts: the engine's, with NaN where that is wrong, or None if it is unknown.
    taken: Tensor | None = None
    tied: Tensor | None = None  # the tokens at which an unrecorded choice is a near tie


class Replay:
    def __init__(
        self,
        recorded: Mapping[str, Tensor],
        copies: int,
        passed_on: Mapping[str, str] | None = None,
        lasting: Collection[str] = (),
        *,
        every_choice: bool = False,
    ) -> None:
        """`passed_on` maps a unit's output to the next unit's site that has the same values.

        Units after the next read the `lasting` sites. With `every_choice`, the copies take both
        sides of the near ties between experts that no recorded site settles.
        """
        self._recorded, self._copies, self._lasting = recorded, copies, lasting
        self._every_choice = every_choice
        known = {out: recorded[to] for out, to in (passed_on or {}).items() if to in recorded}
        self._witnesses = {**known, **recorded}
        self._spoilt: Tensor | None = None  # rows in which a NaN may have spread to earlier tokens
        self._unrecorded: dict[str, Estimate] = {}
        self._generator = torch.Generator().manual_seed(0)

    def advance(
        self, operations: Sequence[Operation], reference: Mapping[str, Tensor] | None = None
    ) -> Iterator[Finding]:
        """Go on with these. `reference` has the values of a run without any of their errors."""
        tail = [each for each in operations if each.site.holds in ("raw logits", "logits")]
        tail = tail if tail and tail[-1].site.name in self._recorded else []
        for index, operation in enumerate(operations[: len(operations) - len(tail)]):
            if operation.op == "top_k":
                yield self._choice(operation, operations[index + 1 :])
            else:
                yield self._step(operation, slice(None), reference or {})
        if tail:
            yield from self._logits(tail, reference or {})
        if operations:  # the next unit reads no other
            kept = {operations[-1].site.name, *self._lasting}
            self._unrecorded = {k: v for k, v in self._unrecorded.items() if k in kept}

    def _logits(
        self, tail: Sequence[Operation], reference: Mapping[str, Tensor]
    ) -> Iterator[Finding]:
        source, skipped = self._estimate(tail[0].reads[0]), tail[0].skipped
        batch, n_tokens, width = self._recorded[tail[-1].site.name].shape
        size = max(1, _LOGITS // (batch * width))
        for start in range(0, n_tokens, size):
            part = slice(start, start + size)
            # The op drops as many leading tokens as ever.
            x = source.part(slice(start, skipped + start + size))
            for operation in tail:
                yield self._step(operation, part, reference, [x])
                x = self._unrecorded.get(operation.site.name, x)

    def _estimate(self, name: str) -> Estimate:
        return Estimate(self._recorded[name]) if name in self._recorded else self._unrecorded[name]

    def _step(
        self,
        operation: Operation,
        part: slice,
        reference: Mapping[str, Tensor],
        inputs: Sequence[Estimate] | None = None,
    ) -> Finding:
        name = operation.site.name
        inputs = inputs or [self._estimate(read) for read in operation.reads]
        values = [each.value for each in inputs]
        call, truth = allowed(operation, values)
        if operation.spreads_back:
            self._note_non_finite(values[:3] if operation.reported else values)
        sampled = any(each.copies for each in inputs) or any(operation.roundings)
        copies = self._noisy_runs(operation, inputs) if sampled else None
        if name not in self._recorded:
            if operation.op == "" and not operation.after:
                self._unrecorded[name] = inputs[0]
            else:
                noise = (_NOISE * truth.slack).float()
                starts = copies or [truth.value.float()] * self._copies
                noisy = [each + noise * self._normal(each) for each in starts]
                self._unrecorded[name] = Estimate(truth.value, noisy)
            return Finding(operation, values, truth, None, sampled)
        if copies is not None:
            variance = sum((each - truth.value).square() for each in copies) / self._copies
            assert isinstance(variance, Tensor)
            if any(operation.roundings):  # random copies can miss a flip that the rounding makes
                exact = operation.run(rounded_inputs(operation, values)) - truth.value
                variance = variance.maximum(exact.square().nan_to_num(0.0, 0.0))
            if operation.site.axes == "scores":  # masked cells are infinite
                variance = variance.nan_to_num(0.0, 0.0)
            truth = truth._replace(slack=truth.slack.hypot(_SPREAD * variance.sqrt()))
        wanted = reference[name][..., part, :] if name in reference else None
        errors = measure(call, truth, self._recorded[name][..., part, :], wanted)
        if operation.site.holds == "logits":
            errors = _with_margin(errors, truth, self._recorded[name][:, part])
        if self._spoilt is not None and (sampled or operation.spreads_back):
            excused = self._spoilt[:, None] & errors.own.isinf()
            errors = errors._replace(own=errors.own.masked_fill(excused, torch.nan))
        return Finding(operation, values, truth, errors, sampled)

    def _note_non_finite(self, inputs: Sequence[Tensor]) -> None:
        rows = torch.stack([~x.isfinite().flatten(1).all(1) for x in inputs]).any(0)
        if rows.any():
            self._spoilt = rows if self._spoilt is None else self._spoilt | rows

    def _choice(self, operation: Operation, following: Sequence[Operation]) -> Finding:
        name, logits = operation.site.name, self._estimate(operation.reads[0])
        inputs, sampled = [logits.value], bool(logits.copies)
        call, truth = allowed(operation, inputs)
        spread = _spread_of_logits(logits)
        if name in self._recorded:
            got, precision = self._recorded[name].double(), Precision.of(call.dtype)
            accepts = partial(is_possible, call, slice(None), precision, doubt=_SPREAD * spread)
            truth = truth._replace(accepts=accepts)
            errors = measure(call, truth, got)
            taken = got.where(accepts(got), torch.nan)
            return Finding(operation, inputs, truth, errors, sampled, taken)

        padding = operation.tokens.padding
        idle = None if padding is None else padding[:, -truth.value.shape[1] :]
        others = choices.alternatives(call, truth.value, _SPREAD * spread, idle)
        if path := choices.path_to_witness(operation, following, self._witnesses):
            taken, witness = truth.value, self._witnesses[path[-1].site.name]
            if len(others.rows):
                taken = choices.closest(
                    operation, taken, others, path, lambda n: self._estimate(n).value, witness
                )
            self._unrecorded[name] = Estimate(taken)
            return Finding(operation, inputs, truth, None, sampled, taken, others.marked(taken))

        copies = []
        if self._every_choice:  # half of them are made to flip, since a rare flip would be missed
            copies = [operation.run([logits.copy(i)]).double() for i in range(self._copies)]
            copies[::2] = [others.taken(each, turn) for turn, each in enumerate(copies[::2])]
        self._unrecorded[name] = Estimate(truth.value, copies)
        return Finding(operation, inputs, truth, None, sampled, None, others.marked(truth.value))

    def _noisy_runs(self, operation: Operation, inputs: Sequence[Estimate]) -> Iterator[Tensor]:
        """A declared rounding is exact in one copy, and varies in the others, as builds do."""
        errors = {}
        for slot, rounding in enumerate(operation.roundings):
            if rounding:
                x = inputs[slot].value.float()
                errors[slot] = (_DECLARED * _rounding_error(x, rounding, operation)).nan_to_num(
                    0.0, 0.0, 0.0
                )
        for index in range(self._copies):
            xs = [each.copy(index) for each in inputs]
            for slot, error in errors.items():
                share = self._normal(error) + (-1) ** index if index else 1 / _DECLARED
                xs[slot] = xs[slot] + error * share
            yield operation.run(xs)

    def _normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float32)


def _spread_of_logits(logits: Estimate) -> Tensor:
    """A few copies say little of one logit, so each has at least the spread of its token's."""
    if not logits.copies:
        return torch.zeros_like(logits.value, dtype=torch.float64)
    variance = (torch.stack(list(logits.copies)) - logits.value).square().mean(0)
    return variance.maximum(variance.mean(-1, keepdim=True)).sqrt()


def _with_margin(errors: Errors, truth: Truth, logits: Tensor) -> Errors:
    """To favour another token is wrong unless the two are nearer than their allowances."""
    pair = torch.stack([truth.value.argmax(-1), logits.argmax(-1)], -1)
    best, chosen = truth.value.gather(-1, pair).unbind(-1)
    excess = (best - chosen) / truth.slack.gather(-1, pair).sum(-1)
    is_worse = (excess > errors.excess) & errors.own.isfinite()
    return errors._replace(limit=torch.where(is_worse, errors.own / excess, errors.limit))


def rounded_inputs(
    operation: Operation, inputs: Sequence[Tensor], slots: Collection[int] = range(3)
) -> list[Tensor]:
    """As the engine rounds those in these slots."""
    xs = [x.float() for x in inputs]
    for slot, rounding in enumerate(operation.roundings):
        if rounding and slot in slots:
            xs[slot] = xs[slot] + _rounding_error(xs[slot], rounding, operation)
    return xs


def _rounding_error(x: Tensor, rounding: str, operation: Operation) -> Tensor:
    """What a rounding adds to an input. A projection rounds a token's heads as one row."""
    if operation.op not in PRODUCTS or not operation.joins:
        return rounded(x, rounding) - x
    rows = x.transpose(1, 2)
    return rounded(rows.flatten(2), rounding).view(rows.shape).transpose(1, 2) - x
