"""Judges the ops of a logged run against a reference, a unit and a window of passes at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.comparing import causes
from llmlab.inspect.comparing.calls import Logged, Side, UnitCalls
from llmlab.inspect.comparing.causes import Reason
from llmlab.inspect.comparing.log import UnitLog
from llmlab.inspect.comparing.references import LiveReference
from llmlab.inspect.comparing.window import Window
from llmlab.inspect.comparing.window_errors import WindowErrors
from llmlab.inspect.judging.errors import Errors, judge, relative_error
from llmlab.inspect.judging.fault import Fault, unit_of
from llmlab.inspect.judging.saved_calls import Case
from llmlab.inspect.replaying.calls import explain_call
from llmlab.inspect.wording import percent, token_words
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.registry import OURS
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program, UnitProgram
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit

# The rounding rules allow for values that are too small for the dtype. Losing them is a fault only
# if the op is off by this much, and its unit's output is further from the reference by this much
# with no other fault to account for that.
_LOST, _HARM = 0.02, 0.01


class _Suspect(NamedTuple):
    """A site that is wrong in some of a stretch of passes."""

    site: Site
    passes: slice
    errors: Errors
    reason: Reason | None = None  # if it is known already


class Examiner:
    """`faults` has the first, with its call. With `every_fault` it has the first of each unit, op
    and cause instead, and no calls. `pause` is called before each op is judged.
    """

    def __init__(
        self,
        source: Snapshot,
        program: Program,
        reference: LiveReference,
        token_text: Callable[[int], str],
        *,
        pause: Callable[[], None] = lambda: None,
        every_fault: bool = False,
    ) -> None:
        """Make it before the run, under whose `program` it notes the state of the weights."""
        self.faults: list[Fault] = []
        self.source = source  # replaced, between windows, if a weight is set during the run
        self._reference, self._token_text = reference, token_text
        self._pause, self._every_fault = pause, every_fault
        self._order = {unit: depth for depth, unit in enumerate(program.units)}
        self._prompt: Batch | None = None
        self._written_earlier = {
            param
            for unit in program.units.values()
            for site in _with_users_kernels(unit)
            for param in causes.written_over(self._model(unit), site)
        }

    def start(self, window: Window) -> WindowErrors:
        """Its units must then be examined in order. They fill what this returns."""
        self._window, self._errors = window, WindowErrors(window)
        self._prompt = self._prompt or window.batches[0]
        self.output: Tensor | None = None  # of the latest unit, for all the window's tokens
        self._drift = torch.zeros(window.merged().ids.shape, device="cpu")  # of that output
        self._reference.start(window)
        return self._errors

    def examine(self, unit: Unit, log: UnitLog) -> None:
        calls = UnitCalls(self._window, self._window.program.units[unit], log, self.output)
        names = {name for entries in log.passes for name in entries}
        with self._reference.running(unit, names) as (theirs, wanted):
            self.output, before = calls.output, self._drift
            self._drift = relative_error(self.output, wanted[calls.unit.last_site.local])
            sites = [(site, passes) for passes in calls.stretches() for site in calls.sites(passes)]
            suspects = [
                suspect
                for each in sites
                for suspect in self._judge(calls, calls.logged(*each), theirs, wanted)
            ]
            suspects += self._unseen_writes(calls, suspects)
            harmed = (self._drift > 2 * before + _HARM) & ~self._reached_by(suspects)
            for each in sites if harmed.any() else ():
                suspects += self._underflows(calls, calls.logged(*each), theirs, harmed)
            for suspect in sorted(suspects, key=self._first_pass):
                self._report(calls, suspect, theirs)

    def _judge(
        self, calls: UnitCalls, logged: Logged, theirs: Side, wanted: Mapping[str, Tensor]
    ) -> Iterator[_Suspect]:
        self._pause()
        site, passes, window = logged.site, logged.passes, self._window
        tokens, idle = window.tokens(passes), window.merged(passes).idle
        call, right = calls.completed(logged, theirs), wanted.get(site.local)
        if right is not None:
            right = calls.unsplit(site, right)[..., tokens, : logged.value.shape[-1]]
        errors = judge(call, logged.value, right).without(idle)
        found = [_Suspect(site, passes, errors)]
        for change in reversed(calls.log.changes):
            if change.site is site and passes.start <= change.in_pass < passes.stop:
                sizes = torch.zeros_like(errors.own)
                within = window.tokens(slice(change.in_pass, change.in_pass + 1))
                sizes[:, within.start - tokens.start : within.stop - tokens.start] = change.size
                exact = errors._replace(own=sizes, limit=torch.zeros_like(sizes)).without(idle)
                # It comes first, since a cache that is wrong makes attention seem wrong too.
                found.insert(0, _Suspect(site, passes, exact, causes.of_change(change)))
        for suspect in found:
            errors = errors.worse(suspect.errors)
        self._errors.add(calls.unit, logged, errors)
        yield from (suspect for suspect in found if suspect.errors.excess.max() > 1)

    def _reached_by(self, suspects: list[_Suspect]) -> Tensor:
        """`[batch, tokens]`: from a fault's token on, it may be what harms the unit's output."""
        wrong = torch.zeros(self._drift.shape, dtype=torch.bool, device="cpu")
        for suspect in suspects:
            wrong[:, self._window.tokens(suspect.passes)] |= suspect.errors.excess > 1
        return wrong.cumsum(1) > 0

    def _underflows(
        self, calls: UnitCalls, logged: Logged, theirs: Side, harmed: Tensor
    ) -> Iterator[_Suspect]:
        """Judge an op again, with no allowance for values that are too small for the dtype."""
        harmed = harmed[:, self._window.tokens(logged.passes)]
        if logged.call.op in ("attention", "softmax") or not harmed.any():
            return
        self._pause()
        call = calls.completed(logged, theirs)
        strict = judge(call, logged.before_hooks, underflow=False)
        strict = strict.without(self._window.merged(logged.passes).idle)
        if (lost := harmed & (strict.own > _LOST) & (strict.excess > 1)).any():
            strict = strict._replace(limit=torch.where(lost, strict.limit, torch.inf))
            self._errors.worsen(logged, strict)
            reason = causes.of_underflow(logged, call, self._model(calls.unit))
            yield _Suspect(logged.site, logged.passes, strict, reason)

    def _unseen_writes(self, calls: UnitCalls, seen: list[_Suspect]) -> list[_Suspect]:
        """A kernel that writes to its weight after using it spoils only later passes."""
        model, last, found = self._model(calls.unit), len(self._window.batches) - 1, []
        for site in _with_users_kernels(calls.unit):
            params = set(causes.written_over(model, site)) - self._written_earlier
            if params and all(suspect.site is not site for suspect in seen):
                logged = calls.logged(site, slice(last, last + 1))
                call = calls.completed(logged, model)
                reason = causes.of_written_weights(model, site, call, list(params), ())
                unknown = torch.full(self._window.batches[last].ids.shape, torch.nan, device="cpu")
                found.append(_Suspect(site, logged.passes, Errors(*[unknown] * 4), reason))
        return found

    def _first_pass(self, suspect: _Suspect) -> int:
        """Within the window."""
        wrong = (suspect.errors.excess > 1).any(0).nonzero()
        token = int(wrong[0]) if len(wrong) else 0
        return self._window.pass_of(self._window.tokens(suspect.passes).start + token)

    def _report(self, calls: UnitCalls, suspect: _Suspect, theirs: Side) -> None:
        window, index = self._window, self._first_pass(suspect)
        is_first = not self.faults or window.batches[index].step < self.faults[0].step
        if not is_first and not self._every_fault:
            return
        logged = calls.logged(suspect.site, slice(index, index + 1))
        tokens, start = window.tokens(logged.passes), window.tokens(suspect.passes).start
        errors = Errors(*(x[:, tokens.start - start : tokens.stop - start] for x in suspect.errors))
        fault = self._fault(calls, logged, errors, suspect.reason, theirs, explain=is_first)
        key = unit_of(fault), fault.op, fault.cause
        if not self._every_fault:
            self.faults[:] = [fault]
        elif all((unit_of(f), f.op, f.cause) != key for f in self.faults):
            self.faults.append(fault)
            self.faults.sort(key=lambda each: (each.step, self._order[unit_of(each)]))

    def _fault(
        self,
        calls: UnitCalls,
        logged: Logged,
        errors: Errors,
        known: Reason | None,
        theirs: Side,
        *,
        explain: bool,
    ) -> Fault:
        unit, batch, flagged = calls.unit, self._window.merged(logged.passes), errors.excess > 1
        token, row = flagged.T.nonzero()[0].tolist() if flagged.any() else (0, 0)
        own, limit = float(errors.own[row, token]), float(errors.limit[row, token])
        model, site = self._model(unit), self._window.program.sites[logged.site.shown_as]
        earlier = self._written_earlier
        reason = known or causes.of_error(calls, logged, (row, token), model, theirs, earlier)

        explanation, count = None, int(flagged.sum())
        if explain and reason.explainable and math.isfinite(own):
            assert self._prompt is not None
            node, call = theirs.node(logged.site), calls.completed(logged, theirs)
            rotary, output = node.rotary if node else None, logged.before_hooks
            explanation = explain_call(
                call, logged.site, output, flagged, batch, rotary, self._prompt
            )
        where = token_words(batch, row, token, self._token_text)
        where += f" (and {count - 1} more)" * (count > 1)
        actor = f"{logged.backend} " * (
            bool(logged.backend) and reason.cause not in ("hook", "cache")
        )
        sentence = (
            f"Wrong at {site.name}, step {batch.step}, {where}, {actor}on {unit.device.label}: "
            + "; ".join(filter(None, [_size(own, limit), reason.words, str(explanation or "")]))
        )
        saves = reason.cause not in ("hook", "cache") and not self._every_fault
        return Fault(
            step=batch.step,
            block=site.block,
            site=site.name,
            op=logged.call.op or None,
            backend=logged.backend,
            device=unit.device.name,
            dtype=dtype_name(unit.dtype),
            row=row,
            token=batch.past + token,
            count=count,
            own=own,
            limit=limit,
            cause=reason.cause,
            explanation=explanation,
            _unit=logged.site.unit,
            _sentence=sentence,
            _case=_case(calls, logged, model, batch) if saves else None,
        )

    def _model(self, unit: UnitProgram) -> Side:
        load = partial(_load, self.source, unit.dtype)
        return Side(self.source, unit, unit.dtype, load)


def _load(source: Snapshot, dtype: torch.dtype, param: Param) -> Tensor:
    return source.store.load(param, HOST, dtype)


def _with_users_kernels(unit: UnitProgram) -> list[Site]:
    """The sites at which a user's kernel is given weights."""
    return [
        site
        for site in unit.sites.values()
        if site.op in unit.bindings and unit.kernel(str(site.op)).backend not in OURS
        if (node := unit.outline.nodes.get(site.local)) and node.weights
    ]


def _size(own: float, limit: float) -> str:
    if not math.isfinite(own):
        return "" if math.isnan(own) else "not finite"
    explained = percent(limit) if limit > 1e-20 else "none"  # a lookup in float32 is exact
    return f"off by {percent(own)}, where rounding explains {explained}"


def _case(calls: UnitCalls, logged: Logged, model: Side, batch: Batch) -> Case | None:
    """The kernel's call, to be saved."""
    if logged.call.op not in KERNEL_OPS:
        return None
    call = calls.completed(logged, model).whole().mapped(HOST.take)
    strides = calls.log.passes[logged.passes.start][logged.site.name].strides
    named = zip(KERNEL_OPS[call.op].arguments, strides, strict=False)
    layouts = {name: each for name, each in named if each and call.op != "softmax"}
    return Case(call, layouts, batch.idle)
