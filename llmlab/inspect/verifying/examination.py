"""Judges every recorded site of a dump, and keeps what was found."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.judging.errors import Errors, joined, total_only
from llmlab.inspect.replaying.choices import differ
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.replaying.replay import FEW, MANY, Finding, Replay
from llmlab.inspect.verifying import costs
from llmlab.inspect.verifying.reference import Reference, UnitOps
from llmlab.kernels.contract.rounding import Truth
from llmlab.placement.units import Unit, describe_unit
from llmlab.progress import progress_line

# Times the limit. A few noisy copies seldom fall short by the first, and never by the second.
_NEAR, _BEYOND_DOUBT = 4, 100


class Judged(NamedTuple):
    errors: Errors  # [batch, tokens]
    certain: bool  # more noisy copies would not change it
    # Tokens that are right only if rounding chose other experts, which no recorded site shows.
    left_out: Tensor | None = None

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
        # These are by the sites that hold a choice of experts.
        self.imposed: dict[str, Tensor] = {}  # the engine's, which the reference's run takes too
        self.flips: dict[str, Tensor] = {}  # tokens at which that run would have chosen others
        self.ties: dict[str, Tensor] = {}  # tokens at which an unrecorded choice is a near tie
        self._first_pass(costs.variants(dump, reference.spec) if "logits" in self.recorded else {})

    @property
    def inferred(self) -> dict[str, Tensor]:
        """The choices of experts that were not recorded, and that a later site showed."""
        return {name: x for name, x in self.imposed.items() if name not in self.recorded}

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
        reference, replay = self.reference, self.reference.replay(self.recorded, FEW)
        needed = reference.needed(self.recorded)
        units = list(reference.program.units)
        units = units[: units.index(list(needed)[-1]) + 1]
        x: Tensor | None = None
        streams: dict[str, Tensor | None] = dict.fromkeys(variants)
        with progress_line("verify", " units", total=len(units)) as tick:
            for unit in units:
                tick(describe_unit(unit))
                ops = reference.unit(unit)
                chain = [each for each in ops.theirs if each.site.name in needed.get(unit, ())]
                if any(each.site.holds == "choice" for each in chain):
                    values = self._judge_mixture(replay.advance(chain), ops, x)
                else:
                    values = costs.run_unit(ops, x, {})
                    self.judged |= self._collected(replay.advance(chain, values), FEW)
                x = values[ops.right[-1].site.name]
                for name, variant in variants.items():
                    streams[name] = out = costs.output_of(ops, streams[name], self.imposed, variant)
                    if unit == "head":
                        self.costs[name], streams[name] = costs.mean_kl(out, x, self.padding), None
                if unit == "head":
                    self.final = values[reference.program.units[unit].site_holding("normed").name]
                del ops, chain, values  # before the next unit's are read
        self.logits = x if "logits" in self.recorded else None

    def _judge_mixture(
        self, findings: Iterator[Finding], ops: UnitOps, x: Tensor | None
    ) -> dict[str, Tensor]:
        """Judging finds the engine's choice, so the reference's values are computed after it."""
        truths: dict[str, tuple[Tensor, Tensor | None]] = {}
        for each in findings:
            site = each.operation.site
            self.judged |= self._collected([each], FEW)
            if each.taken is not None:
                self.imposed[site.name] = each.taken
            if each.tied is not None:
                self.ties[site.name] = self._real(each.tied)
            if each.errors is not None and site.holds != "choice":
                visible = each.truth.counted if site.holds in ("qk", "scores") else None
                truths[site.name] = each.truth.value.float(), visible

        values = costs.run_unit(ops, x, self.imposed)
        for name, (value, visible) in truths.items():
            inherited = total_only(value, values[name], visible).total
            found = total_only(self.recorded[name], values[name], visible)
            found = self._whole(found._replace(inherited=inherited))
            errors = self.judged[name].errors._replace(inherited=found.inherited, total=found.total)
            self.judged[name] = self.judged[name]._replace(errors=errors)
        for choice in ops.right:
            if (name := choice.site.name) in self.imposed:
                logits = values[choice.reads[0]]
                flipped = differ(choice.run([logits]), values[name])
                self.flips[name] = self._real(flipped & logits.isfinite().all(-1))
        return values

    def _real(self, tokens: Tensor) -> Tensor:
        return tokens if self.padding is None else tokens & ~self.padding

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
        return self._run(self.reference.replay(self.recorded, copies), targets, changed)

    def _run(
        self, replay: Replay, targets: Collection[str], changed: Mapping[str, Operation] | None
    ) -> Iterator[Finding]:
        for chain in self.chains(targets):
            yield from replay.advance([(changed or {}).get(op.site.name, op) for op in chain])
            del chain

    def judge(
        self, targets: Collection[str], changed: Mapping[str, Operation] | None = None
    ) -> dict[str, Judged]:
        """These sites again, perhaps with other ops at some sites."""
        judged = self._collected(self.findings(targets, FEW, changed), FEW)
        if doubted := [name for name, each in judged.items() if each.wrong and not each.certain]:
            judged |= self._thoroughly(doubted, changed)
        return judged

    def _thoroughly(
        self, names: Collection[str], changed: Mapping[str, Operation] | None = None
    ) -> dict[str, Judged]:
        """With many copies. Tokens that other choices of experts could explain are left out."""
        judged = self._collected(self.findings(names, MANY, changed), MANY)
        if unsettled := [name for name in judged if judged[name].wrong and self._follows_tie(name)]:
            replay = self.reference.replay(self.recorded, MANY, every_choice=True)
            for name, wide in self._collected(self._run(replay, unsettled, changed), MANY).items():
                errors = judged[name].errors
                left_out = (errors.excess > 1) & ~(wide.errors.excess > 1)
                own = errors.own.masked_fill(left_out, torch.nan)
                judged[name] = Judged(errors._replace(own=own), True, left_out)
        return judged

    def _follows_tie(self, name: str) -> bool:
        """Whether the site is computed from a near tie between experts that nothing settles."""
        unsettled = {each for each, x in self.ties.items() if each not in self.imposed and x.any()}
        return bool(unsettled) and any(s.name in unsettled for s in self.reference.between(name))

    def confirm(self, first: bool) -> None:
        """Judge sites that seem wrong with more copies: the first, or all near their limit."""
        while doubted := self._doubted(first):
            for name, again in self._thoroughly(doubted).items():
                own, limit, *_ = again.errors
                errors = self.judged[name].errors._replace(own=own, limit=limit)
                self.judged[name] = again._replace(errors=errors)

    def _doubted(self, first: bool) -> list[str]:
        wrong = [(name, each) for name, each in self.judged.items() if each.wrong]
        if first:
            return [name for name, each in wrong[:1] if not each.certain]
        unsure = [(name, each.errors.excess.max()) for name, each in wrong if not each.certain]
        return [name for name, excess in unsure if excess < _NEAR or self._follows_tie(name)]

    def first_wrong(self) -> str | None:
        self.confirm(first=True)
        return next((name for name, each in self.judged.items() if each.wrong), None)

    def truth(self, name: str) -> Truth:
        """What a recorded site should have held, for their inputs."""
        parts = [f.truth for f in self.findings([name], FEW) if f.operation.site.name == name]
        if len(parts) == 1:
            return parts[0]
        values, slacks = [part.value for part in parts], [part.slack for part in parts]
        return Truth(torch.cat(values, -2), torch.cat(slacks, -2))

    def _collected(self, findings: Iterable[Finding], copies: int) -> dict[str, Judged]:
        parts: dict[str, list[Errors]] = {}
        sampled = {}
        for each in findings:
            if each.errors is not None:
                parts.setdefault(each.operation.site.name, []).append(each.errors)
                sampled[each.operation.site.name] = each.sampled and copies < MANY
        errors = {name: self._whole(joined(each)) for name, each in parts.items()}
        return {
            name: Judged(each, not sampled[name] or self._is_beyond_doubt(name, each))
            for name, each in errors.items()
        }

    def _is_beyond_doubt(self, name: str, errors: Errors) -> bool:
        """More copies may accept another choice of experts, which changes a site at a stroke."""
        if self.reference.sites[name].holds == "choice" or self._follows_tie(name):
            return False
        excess = errors.excess
        for site in self.reference.between(name) if excess.max() > _BEYOND_DOUBT else ():
            if site.holds == "choice":
                return bool((excess > _BEYOND_DOUBT).float().mean() > 0.5)
        return bool(excess.max() > _BEYOND_DOUBT)

    def _whole(self, errors: Errors) -> Errors:
        """For every token, with NaN at padding and before the first that was recorded."""
        missing = self.reference.tokens.positions.shape[1] - errors.own.shape[1]
        padded = (functional.pad(x, (missing, 0), value=torch.nan) for x in errors)
        if self.padding is None:
            return Errors(*padded)
        return Errors(*(x.masked_fill(self.padding, torch.nan) for x in padded))
