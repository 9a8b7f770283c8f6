"""The observer behind `compare`: it judges every op as the model runs."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.references import LiveReference, TraceReference
from llmlab.inspect.judging.errors import Errors, judge, total_only
from llmlab.inspect.judging.fault import Fault, FaultCause, SiteErrors, unit_of
from llmlab.inspect.judging.opcall import op_call, op_output
from llmlab.inspect.judging.saved_calls import Case
from llmlab.inspect.records import stats
from llmlab.inspect.replaying.calls import explain_call
from llmlab.inspect.reruns import Reached
from llmlab.inspect.wording import percent, token_words
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import visibility
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.placement.memory import HOST

_WHY: dict[FaultCause, str] = {
    "hook": "a hook changed it",
    "weights": "its weights differ from the reference's",
    "config": "its tables or options differ from the reference's, so compare the two configs",
    "overflow": "it overflows {dtype}, as eager does",
    "transfer": "the transfer changed it",
    "kernel": "the {op} kernel is at fault",
}


class Examiner(Observer):
    """`faults` has the first, with its call. With `every_fault` it has the first of each unit, op
    and cause instead, and no calls.
    """

    def __init__(
        self,
        reference: LiveReference | TraceReference,
        token_text: Callable[[int], str],
        reached: Reached,
        *,
        every_fault: bool = False,
    ) -> None:
        self.steps: list[dict[str, SiteErrors]] = []
        self.batches: list[Batch] = []
        self.faults: list[Fault] = []
        self._every_fault = every_fault
        self._reference, self._token_text, self._reached = reference, token_text, reached
        self._before_hooks: Tensor | None = None
        self._scores: Tensor | None = None  # as the current attention kernel reported them

    def begin(self, program: Program, batch: Batch) -> None:
        self._program, self._batch = program, batch
        self._parts: dict[str, SiteErrors] = {}  # sums that have no site, by the site they lead to
        self.steps.append({})
        self.batches.append(batch)
        self._reference.start(batch)

    def computed(self, call: Call, hooked: bool) -> None:
        self._reached(call, self._batch)
        if hooked:  # a hook may write in place
            self._before_hooks = HOST.take(call.output)
        else:
            self._examine(call, call.output, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        assert self._before_hooks is not None
        self._examine(call, self._before_hooks, value)
        self._before_hooks = None

    def _examine(self, call: Call, computed: Tensor, value: Tensor) -> None:
        site, reference = call.site, self._reference
        wanted = reference.value(site)
        if wanted is not None and wanted.shape != value.shape:
            raise LlmlabError(
                f"{site.name} has the shape {list(value.shape)} here and {list(wanted.shape)} in "
                "the reference. Give a reference with the same architecture."
            )
        if isinstance(reference, TraceReference):
            if wanted is not None:
                seen = stats.cells_of(value, call, self._batch).counted
                errors = total_only(value.cpu(), wanted, None if seen is None else seen.cpu())
                self._record(call, site.op, errors)
            return

        if site.holds == "scores":
            self._scores = value
        elif site.holds == "pattern":
            call = self._answerable(call, computed)
        ours = op_call(call) if site.op else OpCall("", (computed.cpu(),), {}, call.unit.dtype)
        theirs = reference.restate(ours, site)
        wanted = None if wanted is None else op_output(ours, wanted)
        errors = self._record(call, ours.op, judge(theirs, op_output(ours, value), wanted))
        if (self._every_fault or not self.faults) and errors.excess.max() > 1:
            new = self._fault(call, ours, theirs, op_output(ours, computed), errors)
            key = unit_of(new), new.op, new.cause
            if all((unit_of(f), f.op, f.cause) != key for f in self.faults):
                self.faults.append(new)

    def _answerable(self, call: Call, pattern: Tensor) -> Call:
        """An attention kernel answers for what it does to the scores after it reports them."""
        reported, self._scores = self._scores, None
        if reported is None or call.reported.get("scores") is reported:
            return call
        if judge(op_call(call), pattern.cpu()).excess.max() > 1:  # the softmax is at fault
            return call
        backend = call.unit.kernel("attention").backend
        return replace(call, backend=backend, reported={**call.reported, "scores": reported})

    def _record(self, call: Call, op: str | None, errors: Errors) -> Errors:
        site, unit, idle = call.site, call.unit, self._batch.idle
        if idle is not None:
            errors = Errors(*(x.masked_fill(idle, torch.nan) for x in errors))
        shown = self._program.sites[site.shown_as]
        found = SiteErrors(
            shown, op or "", call.backend or "", unit.device.name, dtype_name(unit.dtype), errors
        )
        if site.part_of in self.steps[-1]:  # a step that comes after its site, as a clamp does
            self._parts[shown.name], found = found, self.steps[-1][shown.name]
        elif site.part_of is not None:
            self._parts[site.part_of] = found
            return errors
        part = self._parts.pop(shown.name, None)
        if part is not None and part.errors.excess.max() > found.errors.excess.max():
            found = part._replace(
                errors=found.errors._replace(own=part.errors.own, limit=part.errors.limit)
            )
        self.steps[-1][shown.name] = found
        return errors

    def _fault(
        self, call: Call, ours: OpCall, theirs: OpCall, computed: Tensor, errors: Errors
    ) -> Fault:
        batch, flagged = self._batch, errors.excess > 1
        token, row = flagged.T.nonzero()[0].tolist()
        own, limit = float(errors.own[row, token]), float(errors.limit[row, token])
        cause = _cause(ours, theirs, computed, (row, token), own)
        site = self._program.sites[call.site.shown_as]
        dtype, count = dtype_name(call.unit.dtype), int(flagged.sum())
        step = batch.step + (token if batch.past else 0)  # decoding passes may have been merged

        where = token_words(batch, row, token, self._token_text)
        if count > 1:
            where += f" (and {count - 1} more)"
        actor = f"{call.backend} " if call.backend and cause != "hook" else ""
        explanation = None
        if cause in ("kernel", "config", "weights") and math.isfinite(own) and not self.faults:
            assert isinstance(self._reference, LiveReference)
            node = self._reference.node(call.site)
            rotary = node.rotary if node else None
            explanation = explain_call(
                theirs, call.site, computed, flagged, batch, rotary, self.batches[0]
            )
        explained = percent(limit) if limit > 1e-20 else "none"  # a lookup in float32 is exact
        size = f"off by {percent(own)}, where rounding explains {explained}"
        sentence = (
            f"Wrong at {site.name}, step {step}, {where}, {actor}on "
            f"{call.unit.device.label}: {size if math.isfinite(own) else 'not finite'}; "
            + _WHY[cause].format(op=ours.op, dtype=dtype)
            + (f"; {explanation}" if explanation else "")
        )
        return Fault(
            step=step,
            block=site.block,
            site=site.name,
            op=ours.op or None,
            backend=call.backend,
            device=call.unit.device.name,
            dtype=dtype,
            row=row,
            token=batch.past + token,
            count=count,
            own=own,
            limit=limit,
            cause=cause,
            explanation=explanation,
            _unit=call.site.unit,
            _sentence=sentence,
            _case=None if cause == "hook" or self._every_fault else Case.of(call, batch),
        )


def _cause(
    ours: OpCall, theirs: OpCall, computed: Tensor, at: tuple[int, int], own: float
) -> FaultCause:
    """Clears the suspects one by one. `computed` is the kernel's output, before any hook."""
    if judge(theirs, computed).excess[at] <= 1:
        return "hook"
    if ours.op == "embedding":
        fits = theirs.args[0][at].to(ours.dtype).isfinite().all()
        return "weights" if fits else "overflow"
    if judge(ours, computed).excess[at] <= 1:  # right for what it was given
        op = OPS[ours.op]
        weights = [theirs.args[i] for i in op.places("weight") if theirs.args[i] is not None]
        if not all(weight.to(ours.dtype).isfinite().all() for weight in weights):
            return "overflow"
        same_numbers = all(ours.args[i] == theirs.args[i] for i in op.places("number"))
        return "weights" if weights and same_numbers else "config"
    if not math.isfinite(own) and not _eager_is_finite(ours, at):
        return "overflow"
    return "transfer" if ours.op == "copy" else "kernel"


def _eager_is_finite(call: OpCall, at: tuple[int, int]) -> bool:
    row, token = at
    one, tokens = call.whole().row(row), slice(token, token + 1)
    if call.result not in ("qk", "scores"):
        return bool(OPS[call.op].plain(one, tokens).isfinite().all())
    # The softmax could absorb what went wrong, so it is this result that counts.
    values = OPS[call.op].plain(replace(one, result=call.result), tokens)
    return bool((values.isfinite() | ~visibility(one, tokens)[1]).all())
