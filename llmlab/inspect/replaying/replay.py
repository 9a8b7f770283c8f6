"""Recomputes recorded sites from their nearest recorded inputs, and judges them.

One op has a rule for how far rounding can move it (`judging`). Through a chain of unrecorded sites
that has no useful bound, so a few noisy copies of the chain run beside the exact one. Each op adds
noise in proportion to its own rule, and their spread at the next recorded site is allowed too.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.engines.roundings import rounded
from llmlab.inspect.judging.errors import Errors, measure
from llmlab.inspect.replaying.allowance import allowed
from llmlab.inspect.replaying.operation import Operation
from llmlab.kernels.contract.rounding import Truth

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


class Replay:
    def __init__(self, recorded: Mapping[str, Tensor], copies: int) -> None:
        self._recorded, self._copies = recorded, copies
        self._unrecorded: dict[str, Estimate] = {}
        self._generator = torch.Generator().manual_seed(0)

    def advance(
        self, operations: Sequence[Operation], reference: Mapping[str, Tensor] | None = None
    ) -> Iterator[Finding]:
        """Go on with these. `reference` has the values of a run without any of their errors."""
        tail = [each for each in operations if each.site.holds in ("raw logits", "logits")]
        tail = tail if tail and tail[-1].site.name in self._recorded else []
        for operation in operations[: len(operations) - len(tail)]:
            yield self._step(operation, slice(None), reference or {})
        if tail:
            yield from self._logits(tail, reference or {})
        if operations:  # the next unit reads no other
            last = operations[-1].site.name
            self._unrecorded = {k: v for k, v in self._unrecorded.items() if k == last}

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
        return Finding(operation, values, truth, errors, sampled)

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
    if operation.op != "linear" or x.ndim == 3:
        return rounded(x, rounding) - x
    rows = x.transpose(1, 2)
    return rounded(rows.flatten(2), rounding).view(rows.shape).transpose(1, 2) - x
