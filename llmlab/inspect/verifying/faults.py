"""Finds the first site of an examination that is wrong, and says why."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.engines.arithmetic import Mismatch
from llmlab.inspect.judging.fault import Explanation, Fault, FaultCause
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.replaying import pattern
from llmlab.inspect.replaying.chain import Chain
from llmlab.inspect.replaying.explaining import explain
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.verifying import experts, scope
from llmlab.inspect.verifying.cancelling import cancels
from llmlab.inspect.verifying.conventions import Convention, conventions
from llmlab.inspect.verifying.examination import Examination
from llmlab.inspect.verifying.onsets import cause_of
from llmlab.inspect.verifying.run import TheirRun
from llmlab.inspect.wording import percent
from llmlab.models.architecture.sites import Site
from llmlab.placement.units import Unit, selector_for

# Trying misreadings runs a chain hundreds of times, with its weights in memory. A chain of several
# blocks is tried only up to so many weights.
_MOST_WEIGHTS = 2**24
_FROM_CONFIG = ("rope_base", "rope_scaling", "rope_dims", "eps", "window", "softcap")


class FaultFinder:
    """`notes` gathers what differs and is no fault, or comes after the first."""

    def __init__(self, exam: Examination, run: TheirRun, settings: Sequence[Mismatch]) -> None:
        self._exam, self._run, self._reference = exam, run, exam.reference
        self._settings = settings
        self._order = {name: index for index, name in enumerate(exam.reference.sites)}
        self.notes: list[str] = []

    def first(self, onset: Onset | None) -> Fault | None:
        name, explanation = self._past_conventions()
        self._exam.confirm(first=False)
        # A fused tensor is wrong at several sites, and is named at the first.
        by_tensor = {each.name: each for each in reversed(self._reference.wrong_weights.values())}
        weights = [each.mismatch for each in by_tensor.values()]
        known = sorted([*weights, *self._settings], key=lambda each: self._order[each.site])
        covered = set() if name is None else {name, *self._between(name)}
        mine = [each for each in known if each.site in covered]
        fault: Fault | None
        if known and not mine and (name is None or self._order[known[0].site] < self._order[name]):
            fault, mine = self._unseen(known[0]), known[:1]
        else:
            fault = None if name is None else self._seen(name, explanation, mine[:1], onset)
        if others := [each for each in known if each not in mine[:1]]:
            more = f", and {len(others) - 1} more differ" * (len(others) > 1)
            self.notes.append(f"Also, {others[0].words}{more}")
        return fault

    def _past_conventions(self) -> tuple[str | None, Explanation | None]:
        """The first wrong site whose difference does not cancel."""
        exam = self._exam
        cancelled: dict[tuple[str, Convention], list[Unit]] = {}
        explanation = None
        while name := exam.first_wrong():
            site = self._reference.sites[name]
            met = (each for local, each in cancelled if local == site.local)
            found = next((each for each in met if cancels(exam, site, each, proven=True)), None)
            if found is None:
                explanation = self._explain(site)
                new = conventions(exam, site, explanation)
                found = next(
                    (each for each in new if cancels(exam, site, each, proven=False)), None
                )
            if found is None:
                break
            cancelled.setdefault((site.local, found), []).append(site.unit)
        for (local, convention), units in cancelled.items():
            self.notes.append(
                f"{local} {convention.words} (in {selector_for(units)}), which cancels within the "
                "block and is no fault"
            )
        return name, explanation if name else None

    def _between(self, name: str) -> list[str]:
        shown = (site.shown_as for site in self._reference.between(name))
        return [
            each
            for each in dict.fromkeys(shown)
            if each != name and each not in self._exam.recorded
        ]

    def _can_explain(self, site: Site) -> bool:
        sites = [*self._reference.between(site.name), site]
        # A block that only lends its keys and values is a small part of the chain.
        blocks = {each.unit for each in sites if each.holds == "update"}
        blocks |= {site.unit} if site.block is not None and site.op else set()
        return len(blocks) < 2 or self._reference.weights_in(blocks) <= _MOST_WEIGHTS

    def _explain(self, site: Site) -> Explanation | None:
        exam = self._exam
        errors, n = exam.judged[site.name].errors, exam.recorded[site.name].shape[-2]
        got = exam.recorded[site.name]
        is_mask = (got == -math.inf) & (site.holds == "scores")
        if not (got.isfinite() | is_mask).all() or not self._can_explain(site):
            return None
        operations = [each for chain in exam.chains([site.name]) for each in chain]
        wrong = errors.excess[:, -n:] > 1
        ties = [exam.ties[each.site.name] for each in operations if each.site.name in exam.ties]
        tied = torch.stack(ties).any(0)[:, -n:] if ties else None
        chain = Chain(operations, exam.recorded, exam.truth(site.name).slack, wrong, tied)
        idle = None if exam.padding is None else exam.padding[:, -n:]
        siblings = self._reference.unit(site.unit).theirs
        return explain(chain, idle, siblings, self._run.n_tokens - n, partial(self._support, site))

    def _support(self, site: Site, changed: Sequence[Operation]) -> int:
        """Whether changed ops also reproduce the next recorded site that is computed from them.

        A factor on the embedding, say, acts like another epsilon until the residual sum reads it.
        """
        exam, by_name = self._exam, {each.site.name: each for each in changed}
        for name in exam.recorded:
            if self._order[name] <= self._order[site.name]:
                continue
            if self._reference.sites[name].unit != site.unit:
                break
            if any(each.name in by_name for each in self._reference.between(name)):
                is_wrong = exam.judge([name], by_name)[name].wrong
                return -1 if is_wrong else int(exam.judged[name].wrong)
        return 0

    def _seen(
        self,
        name: str,
        explanation: Explanation | None,
        known: Sequence[Mismatch],
        onset: Onset | None,
    ) -> Fault:
        """A fault that shows in the recorded values."""
        exam, site, between = self._exam, self._reference.sites[name], self._between(name)
        errors = exam.judged[name].errors
        wrong = errors.excess > 1
        token, row = wrong.T.nonzero()[0].tolist()
        own, limit, count = (
            float(errors.own[row, token]),
            float(errors.limit[row, token]),
            wrong.sum(),
        )
        expert, size = self._expert(site, row, token, wrong, known)
        clauses = [each.words for each in known] + [str(explanation)] * bool(explanation)
        cause = self._cause([name, *between], explanation, known)
        if onset and onset.site == name and not math.isfinite(own):
            clauses = clauses or [cause_of(onset)]
            cause = onset.cause if onset.cause in ("overflow", "weights") else cause
            if onset.token is not None and onset.token != token and wrong[onset.row, onset.token]:
                row, token = onset.row, onset.token  # it spread from there to the earlier ones
                expert = None
        elif not clauses and site.holds == "choice":
            clauses = ["no known misreading reproduces it"] * self._can_explain(site)
        elif not clauses:
            got = exam.recorded[name]
            n, tried = got.shape[-2], "no known misreading reproduces it, and "
            described = pattern.describe(
                *(site, got, exam.truth(name), wrong[:, -n:], len(wrong.T) - n),
                experts.choice_in(exam, site),
            )
            if expert is not None and not site.routed:
                described += f", and those are exactly the tokens that expert {expert} is given"
            clauses = [tried * self._can_explain(site) + described]

        explained = percent(limit) if limit > 1e-20 else "none"
        size = size or f"off by {percent(own)}, where rounding explains {explained}"
        if not math.isfinite(own):
            is_masked = site.holds == "scores" and not (onset and onset.site == name)
            size = "a key that it should see is masked" if is_masked else "not finite"
        where = self._run.words(row, token) + f" (and {count - 1} more)" * bool(count > 1)
        if expert is not None and site.holds != "choice":
            where += f", expert {expert}"
        sentence = "; ".join([f"Wrong at {name}, {where}: {size}", *clauses])
        if advice := scope.next_dump(self._reference, between):
            sentence += f". {advice}"
        if self._reference.dtype == torch.float32 and cause == "unknown" and not explanation:
            self.notes += scope.precision_hint(exam)
        if (
            not known
            and not explanation
            and any(self._reference.sites[each].holds == "tokens" for each in (name, *between))
        ):
            self.notes += scope.inputs_hint(errors)
        fault = self._fault(
            site, row, token, int(count), own, limit, cause, sentence, between, explanation
        )
        return replace(fault, expert=expert)

    def _expert(
        self, site: Site, row: int, token: int, wrong: Tensor, known: Sequence[Mismatch]
    ) -> tuple[int | None, str]:
        """The expert that the evidence points to, and words for the error if it is a choice."""
        if site.holds == "choice":
            return experts.wrong_choice(self._exam, site, row, token)
        if site.routed:
            return experts.worst_expert(self._exam, site, row, token), ""
        weight = self._reference.wrong_weights.get(known[0].site) if known else None
        if weight and len(weight.experts) == 1:
            return weight.experts[0], ""
        return experts.only_expert(self._exam, site, wrong), ""

    def _cause(
        self, sites: Sequence[str], explanation: Explanation | None, known: Sequence[Mismatch]
    ) -> FaultCause:
        if known:
            return "config" if known[0] in self._settings else "weights"
        if explanation and explanation.kind in _FROM_CONFIG:
            return "config"
        in_weights = ("scale_factor", "norm_offset", "channel_order", "weight_transposed")
        is_code = explanation is not None and explanation.kind not in in_weights
        return "code" if is_code or self._reference.unread.isdisjoint(sites) else "unknown"

    def _unseen(self, known: Mismatch) -> Fault:
        """A wrong weight or setting that these tokens do not bring out."""
        recorded, start = list(self._exam.recorded), self._order[known.site]
        name = next((each for each in recorded if self._order[each] >= start), recorded[-1])
        weight = self._reference.wrong_weights.get(known.site)
        cause: FaultCause = "config" if known in self._settings else "weights"
        own, limit = (weight.error, weight.limit) if weight else (math.nan, math.nan)
        sentence = f"Wrong at {name}: {known.words}"
        sentence += ", although these tokens do not show it" * (
            known.site != "logits" or bool(weight)
        )
        between = [known.site] * (known.site != name)
        site = self._reference.sites[name]
        fault = self._fault(site, 0, 0, 0, own, limit, cause, sentence, between, None)
        return (
            replace(fault, expert=weight.experts[0])
            if weight and len(weight.experts) == 1
            else fault
        )

    def _fault(
        self,
        site: Site,
        row: int,
        token: int,
        count: int,
        own: float,
        limit: float,
        cause: FaultCause,
        sentence: str,
        between: Sequence[str],
        explanation: Explanation | None,
    ) -> Fault:
        return Fault(
            step=self._run.step_of(token),
            block=site.block,
            site=site.name,
            op=site.op,
            backend=self._run.engine,
            device="",
            dtype=dtype_name(self._reference.dtype),
            row=row,
            token=token,
            count=count,
            own=own,
            limit=limit,
            cause=cause,
            between=tuple(between),
            explanation=explanation,
            _unit=site.unit,
            _sentence=sentence,
            _case=None,
        )
