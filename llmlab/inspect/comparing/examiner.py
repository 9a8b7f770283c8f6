"""Judges the ops of a logged run against a reference, a unit and a window of passes at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.comparing import causes
from llmlab.inspect.comparing.calls import Logged, Side, UnitCalls
from llmlab.inspect.comparing.causes import Reason
from llmlab.inspect.comparing.checkpoints import Checkpoints, Findings
from llmlab.inspect.comparing.finding import Finding
from llmlab.inspect.comparing.log import UnitLog
from llmlab.inspect.comparing.quantised import allowing_formats, model_side, usual_error
from llmlab.inspect.comparing.recurrence import errors_of, spread_backwards
from llmlab.inspect.comparing.references import LiveReference, Outputs
from llmlab.inspect.comparing.routing import Choices, Routing, choice_site
from llmlab.inspect.comparing.window import Window
from llmlab.inspect.comparing.window_errors import WindowErrors
from llmlab.inspect.judging.errors import Errors, judge, relative_error
from llmlab.inspect.judging.fault import Fault, SiteErrors, unit_of
from llmlab.inspect.judging.probing import run_again
from llmlab.inspect.tracing.dispatches import texts_of
from llmlab.kernels.ops import OPS
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program, UnitProgram
from llmlab.nodes import here
from llmlab.nodes.link import Link
from llmlab.placement.units import Unit

# The rounding rules allow for values that are too small for the dtype. Losing them is a fault only
# if the op is off by this much, and its unit's output is further from the reference by this much
# with no other fault to account for that.
_LOST, _HARM = 0.02, 0.01
_FORMATS = 3  # a quantised unit's output may drift by so many times a format's usual error


class _Suspect(NamedTuple):
    """A site that is wrong in some of a stretch of passes."""

    site: Site
    passes: slice
    errors: Errors
    reason: Reason | None = None  # if it is known already
    underflow: bool = False  # it is wrong only with no allowance for that


class _Examined(NamedTuple):
    """What comes back from a unit that was judged on a Ray node."""

    faults: list[Fault]
    errors: tuple[dict[str, SiteErrors], dict[str, list[range]]]
    routing: Routing
    weights: Findings
    onward: tuple[Tensor | None, Tensor, Tensor]  # `output`, `_drift` and `_after_fault`
    reference: Outputs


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
        self.routing = Routing()
        self._reference, self._token_text = reference, token_text
        self.use(source)
        self._pause, self._every_fault = pause, every_fault
        self._order = {unit: depth for depth, unit in enumerate(program.units)}
        self._prompt: Batch | None = None
        self._after_fault = torch.zeros((1, 1), dtype=torch.bool, device="cpu")
        self._written_earlier = {
            param
            for name, unit in program.units.items()
            if _with_users_kernels(unit)
            for param in source.at(program, name, _written_over)
        }

    def use(self, source: Snapshot) -> None:
        """The model's weights from now on. Call it between windows, if one is set in the run."""
        self.source = source
        self.checkpoints = Checkpoints(source.store, self._reference.source.store)

    def start(self, window: Window) -> WindowErrors:
        """Its units must then be examined in order. They fill what this returns."""
        self._window, self._errors = window, WindowErrors(window)
        self._prompt = self._prompt or window.batches[0]
        self.output: Tensor | None = None  # of the latest unit, for all the window's tokens
        self._drift = torch.zeros(window.merged().ids.shape, device="cpu")  # of that output
        # [batch, tokens]: a fault of an earlier window, or an earlier unit, may have reached it
        self._after_fault = self._after_fault[:, -1:].expand(self._drift.shape)
        self._reference.start(window)
        return self._errors

    def examine(self, unit: Unit, log: UnitLog) -> None:
        """On the machine that ran the unit, which has its log and its weights."""
        if not (node := self._window.program.units[unit].device.node):
            self._examine(unit, log)
            return
        self._pause()
        link = self.source.link_to(node)
        found = link.call(Examiner._examine_on_node, self._deputy(link, unit), unit, log)
        self.faults[:] = found.faults
        self._errors.absorb(*found.errors)
        self.routing.absorb(found.routing)
        self.checkpoints.absorb(found.weights)
        self.output, self._drift, self._after_fault = found.onward
        self._reference.outputs = found.reference

    def _deputy(self, link: Link, unit: Unit) -> "Examiner":
        deputy, window = copy.copy(self), self._window
        deputy._reference = self._reference.deputy(link, unit)
        deputy.source = self.source.sent(link, window.program, [unit])
        deputy.routing, deputy._pause = Routing(), here.beat
        deputy._errors = self._errors.share_of(window.program.units[unit])
        deputy._token_text = texts_of(window.batches, self._token_text)
        return deputy

    def _examine_on_node(self, unit: Unit, log: UnitLog) -> _Examined:
        self._examine(unit, log)
        return _Examined(
            *(self.faults, (self._errors.sites, self._errors.passes), self.routing),
            weights=self.checkpoints.findings(),
            onward=(self.output, self._drift, self._after_fault),
            reference=self._reference.outputs,
        )

    def _examine(self, unit: Unit, log: UnitLog) -> None:
        calls = UnitCalls(self._window, self._window.program.units[unit], log, self.output)
        names = {name for entries in log.passes for name in entries}
        choice = choice_site(calls.unit)
        if choice:
            self.routing.add(calls.unit, self._window, choices := self._choices(calls, choice))
        with self._reference.running(unit, names, self.routing) as (theirs, wanted):
            theirs = self._allowing(calls.unit, theirs)
            self.output, before = calls.output, self._drift
            self._drift = relative_error(self.output, wanted[calls.unit.last_site.local])
            sites = [
                (site, piece)
                for passes in calls.stretches()
                for site in calls.sites(passes)
                for piece in calls.pieces(site, passes)
            ]
            suspects = [
                suspect
                for each in sites
                for suspect in self._judge(calls, calls.logged(*each), theirs, wanted)
            ]
            suspects += self._unseen_writes(calls, suspects)
            harm = _HARM + _FORMATS * usual_error(self._model(calls.unit), theirs, self.checkpoints)
            harmed = (self._drift > 2 * before + harm) & ~self._reached_by(suspects)
            if choice:  # other experts are reason enough for another output
                harmed &= ~self.routing.count_flips(self._window, choices, wanted[choice.local])
            for each in sites if harmed.any() else ():
                suspects += self._underflows(calls, calls.logged(*each), theirs, harmed)
            for suspect in sorted(suspects, key=self._first_pass):
                self._report(calls, suspect, theirs)
            self._after_fault = self._after_fault | self._reached_by(suspects)

    def _choices(self, calls: UnitCalls, site: Site) -> Choices:
        """Judges the router ahead of the unit's other ops, since the reference needs the result."""
        every, theirs = slice(0, len(self._window.batches)), self._reference.side(site.unit, {})
        theirs = self._allowing(calls.unit, theirs)
        logits = calls.logged(calls.unit.site_holding("router logits"), every)
        chosen = calls.logged(site, every)
        trusted = ~self._after_fault & logits.value.isfinite().all(-1)
        for each in (logits, chosen):
            trusted &= judge(calls.completed(each, theirs), each.value).excess <= 1
        trusted &= not self._reference.has_hook(site)
        return Choices(self._window.batches[0].past, chosen.value, trusted)

    def _judge(
        self, calls: UnitCalls, logged: Logged, theirs: Side, wanted: Mapping[str, Tensor]
    ) -> Iterator[_Suspect]:
        self._pause()
        site, passes, window = logged.site, logged.passes, self._window
        tokens, idle = window.tokens(passes), window.merged(passes).idle
        call, right = calls.completed(logged, theirs), calls.beside(logged, wanted)
        errors = errors_of(call, logged.value, right, routed=site.routed).without(idle)
        if _may_spread(calls.unit, logged, errors):
            ours = calls.completed(logged, self._model(calls.unit))
            kernel = partial(run_again, calls.unit, site)
            errors = errors.without(spread_backwards(ours, errors, kernel))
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
        if logged.call.op in ("attention", "softmax", "top_k") or not harmed.any():
            return
        self._pause()
        call = calls.completed(logged, theirs)
        strict = errors_of(call, logged.before_hooks, underflow=False, routed=logged.site.routed)
        strict = strict.without(self._window.merged(logged.passes).idle)
        if (lost := harmed & (strict.own > _LOST) & (strict.excess > 1)).any():
            strict = strict._replace(limit=torch.where(lost, strict.limit, torch.inf))
            self._errors.worsen(logged, strict)
            yield _Suspect(logged.site, logged.passes, strict, underflow=True)

    def _unseen_writes(self, calls: UnitCalls, seen: list[_Suspect]) -> list[_Suspect]:
        """A kernel that writes to its weight after using it spoils only later passes."""
        model, last, found = self._model(calls.unit), len(self._window.batches) - 1, []
        for site in _with_users_kernels(calls.unit):
            params = set(causes.written_over(model, site)) - self._written_earlier
            if params and all(suspect.site is not site for suspect in seen):
                logged = calls.logged(site, slice(last, last + 1))
                call = calls.as_given(logged, model)
                reason = causes.of_written_weights(model, site, call, list(params), ())
                unknown = torch.full(self._window.batches[last].ids.shape, torch.nan, device="cpu")
                found.append(_Suspect(site, logged.passes, Errors(*[unknown] * 4), reason))
        return found

    def _first_pass(self, suspect: _Suspect) -> int:
        """Within the window."""
        wrong = (suspect.errors.excess > 1).any(0).nonzero()
        token = int(wrong[0]) if len(wrong) else 0
        return self._window.pass_of(self._window.tokens(suspect.passes).start + token)

    @here.patiently()  # an explanation may try many misreadings
    def _report(self, calls: UnitCalls, suspect: _Suspect, theirs: Side) -> None:
        window, index = self._window, self._first_pass(suspect)
        is_first = not self.faults or window.batches[index].step < self.faults[0].step
        if not is_first and not self._every_fault:
            return
        logged = calls.logged(suspect.site, slice(index, index + 1))
        tokens, start = window.tokens(logged.passes), window.tokens(suspect.passes).start
        errors = Errors(*(x[:, tokens.start - start : tokens.stop - start] for x in suspect.errors))
        finding = Finding(calls, logged, errors, self._model(calls.unit), theirs, suspect.underflow)
        reason = suspect.reason or finding.reason(self._written_earlier)
        assert self._prompt is not None
        explanation = finding.explanation(self._prompt) if is_first and reason.explainable else None
        fault = finding.fault(reason, explanation, self._token_text, saved=not self._every_fault)
        key = unit_of(fault), fault.op, fault.cause
        if not self._every_fault:
            self.faults[:] = [fault]
        elif all((unit_of(f), f.op, f.cause) != key for f in self.faults):
            self.faults.append(fault)
            self.faults.sort(key=lambda each: (each.step, self._order[unit_of(each)]))

    def _model(self, unit: UnitProgram) -> Side:
        return model_side(self.source, unit)

    def _allowing(self, unit: UnitProgram, theirs: Side) -> Side:
        return allowing_formats(theirs, self._model(unit), self.checkpoints)


def _may_spread(unit: UnitProgram, logged: Logged, errors: Errors) -> bool:
    """Whether a scan's own NaN or infinity in a prompt can have come from a later token."""
    if OPS[logged.call.op].non_finite != "head" or logged.site.axes == "state":
        return False
    one_pass = logged.passes.stop - logged.passes.start == 1
    lost = errors.own[:, :-1].isinf().any() and not logged.before_hooks.isfinite().all()
    return one_pass and bool(lost) and unit.kernel(logged.call.op).backend != "eager"


def _written_over(source: Snapshot, unit: UnitProgram) -> list[Param]:
    model = model_side(source, unit)
    return [
        param for site in _with_users_kernels(unit) for param in causes.written_over(model, site)
    ]


def _with_users_kernels(unit: UnitProgram) -> list[Site]:
    """The sites at which a user's kernel is given weights."""
    return [
        site
        for site in unit.sites.values()
        if site.op in unit.bindings and not unit.kernel_at(site).ours
        if (node := unit.outline.nodes.get(site.local)) and node.weights
    ]
