"""Judges every recorded site of a dump, and keeps what was found."""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.judging.errors import Errors, joined
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.replaying.replay import FEW, MANY, Finding, Replay
from llmlab.inspect.verifying import costs
from llmlab.inspect.verifying.reference import Reference
from llmlab.kernels.contract.rounding import Truth
from llmlab.placement.units import Unit, describe_unit
from llmlab.progress import progress_line

# Times the limit. A few noisy copies seldom fall short by the first, and never by the second.
_NEAR, _BEYOND_DOUBT = 4, 100


class Judged(NamedTuple):
    errors: Errors  # [batch, tokens]
    certain: bool  # more noisy copies would not change it

    @property
    def wrong(self) -> bool:
        return bool(self.errors.excess.max() > 1)


class Examination:
    """`judged` is by site, in order. `logits` are the reference's, if theirs were recorded."""

    def __init__(self, reference: Reference, dump: Dump) -> None:
        self.reference, self.padding = reference, reference.tokens.padding
        self.recorded = {
            name: self._cleaned(name, dump.sites[name])
            for name in reference.sites
            if name in dump.sites
        }
        self.judged: dict[str, Judged] = {}
        self.shifts: Mapping[Unit, Tensor] = {}  # of rotary positions, where those cancel
        self.final: Tensor | None = None  # the reference's input to its output projection
        self.logits: Tensor | None = None
        self.costs: dict[str, float] = {}
        self._first_pass(costs.variants(dump, reference.spec) if "logits" in self.recorded else {})

    def _cleaned(self, name: str, x: Tensor) -> Tensor:
        """What an engine has at padding means nothing, and need not be finite."""
        if self.reference.sites[name].holds == "logits":
            x = x[..., : self.reference.spec.vocab_size]
        if self.padding is None:
            return x
        pads = self.padding[:, -x.shape[-2] :, None]
        return x.masked_fill(pads if x.ndim == 3 else pads[:, None], 0)

    def _first_pass(self, variants: Mapping[str, costs.Variant]) -> None:
        """One reading of the weights serves the judging, the reference's run and the costs."""
        reference, replay = self.reference, Replay(self.recorded, FEW)
        needed = reference.needed(self.recorded)
        units = list(reference.program.units)
        units = units[: units.index(list(needed)[-1]) + 1]
        x: Tensor | None = None
        streams: dict[str, Tensor | None] = dict.fromkeys(variants)
        with progress_line("verify", " units", total=len(units)) as tick:
            for unit in units:
                tick(describe_unit(unit))
                ops = reference.unit(unit)
                values = costs.run_unit(ops, x)
                x = values[ops.right[-1].site.name]
                chain = [each for each in ops.theirs if each.site.name in needed.get(unit, ())]
                self.judged |= self._collected(replay.advance(chain, values), FEW)
                for name, variant in variants.items():
                    streams[name] = out = costs.output_of(ops, streams[name], variant)
                    if unit == "head":
                        self.costs[name], streams[name] = costs.mean_kl(out, x, self.padding), None
                if unit == "head":
                    self.final = values[reference.program.units[unit].site_holding("normed").name]
                del ops, chain, values  # before the next unit's are read
        self.logits = x if "logits" in self.recorded else None

    def revised(
        self, recorded: Mapping[str, Tensor], unit: Unit, shift: Tensor | None
    ) -> "Examination":
        """A copy with other values at some sites, and with a unit's rotary positions shifted."""
        other = copy.copy(self)
        other.recorded = {**self.recorded, **recorded}
        other.shifts = self.shifts if shift is None else {**self.shifts, unit: shift}
        return other

    def chains(self, targets: Collection[str]) -> Iterator[list[Operation]]:
        """The ops of these sites and of the unrecorded ones that lead to them, a unit at a time."""
        for unit, names in self.reference.needed(targets).items():
            ops = (each for each in self.reference.unit(unit).theirs if each.site.name in names)
            yield [self._shifted(each) for each in ops]

    def _shifted(self, operation: Operation) -> Operation:
        if operation.op != "rope" or operation.site.unit not in self.shifts:
            return operation
        positions = operation.tokens.positions + self.shifts[operation.site.unit][:, None]
        return replace(operation, tokens=replace(operation.tokens, positions=positions))

    def findings(
        self, targets: Collection[str], copies: int, changed: Mapping[str, Operation] | None = None
    ) -> Iterator[Finding]:
        replay = Replay(self.recorded, copies)
        for chain in self.chains(targets):
            yield from replay.advance([(changed or {}).get(op.site.name, op) for op in chain])
            del chain

    def judge(
        self, targets: Collection[str], changed: Mapping[str, Operation] | None = None
    ) -> dict[str, Judged]:
        """These sites again, perhaps with other ops at some sites."""
        judged = self._collected(self.findings(targets, FEW, changed), FEW)
        if doubted := [name for name, each in judged.items() if each.wrong and not each.certain]:
            judged |= self._collected(self.findings(doubted, MANY, changed), MANY)
        return judged

    def confirm(self, first: bool) -> None:
        """Judge sites that seem wrong with more copies: the first, or all near their limit."""
        while doubted := self._doubted(first):
            for name, again in self._collected(self.findings(doubted, MANY), MANY).items():
                own, limit, *_ = again.errors
                self.judged[name] = Judged(
                    self.judged[name].errors._replace(own=own, limit=limit), True
                )

    def _doubted(self, first: bool) -> list[str]:
        wrong = [(name, each) for name, each in self.judged.items() if each.wrong]
        if first:
            return [name for name, each in wrong[:1] if not each.certain]
        return [n for n, e in wrong if not e.certain and e.errors.excess.max() < _NEAR]

    def first_wrong(self) -> str | None:
        self.confirm(first=True)
        return next((name for name, each in self.judged.items() if each.wrong), None)

    def truth(self, name: str) -> Truth:
        """What a recorded site should have held, for their inputs."""
        parts = [f.truth for f in self.findings([name], FEW) if f.operation.site.name == name]
        if len(parts) == 1:
            return parts[0]
        return Truth(*(torch.cat([part[field] for part in parts], -2) for field in (0, 1)))  # type: ignore[misc]

    def _collected(self, findings: Iterator[Finding], copies: int) -> dict[str, Judged]:
        parts: dict[str, list[Errors]] = {}
        sampled = {}
        for each in findings:
            if each.errors is not None:
                parts.setdefault(each.operation.site.name, []).append(each.errors)
                sampled[each.operation.site.name] = each.sampled and copies < MANY
        errors = {name: self._whole(joined(each)) for name, each in parts.items()}
        return {
            name: Judged(each, not sampled[name] or bool(each.excess.max() > _BEYOND_DOUBT))
            for name, each in errors.items()
        }

    def _whole(self, errors: Errors) -> Errors:
        """For every token, with NaN at padding and before the first that was recorded."""
        missing = self.reference.tokens.positions.shape[1] - errors.own.shape[1]
        padded = (functional.pad(x, (missing, 0), value=torch.nan) for x in errors)
        if self.padding is None:
            return Errors(*padded)
        return Errors(*(x.masked_fill(self.padding, torch.nan) for x in padded))
