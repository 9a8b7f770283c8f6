"""Turns a site that is wrong in one pass into a `Fault`: its place, its cause and its sentence."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from llmlab.dtypes import dtype_name
from llmlab.inspect.comparing import causes, experts
from llmlab.inspect.comparing.calls import Logged, Side, UnitCalls
from llmlab.inspect.comparing.causes import Reason
from llmlab.inspect.judging.errors import Errors
from llmlab.inspect.judging.fault import Explanation, Fault
from llmlab.inspect.judging.saved_calls import Case
from llmlab.inspect.replaying.calls import explain_call
from llmlab.inspect.wording import percent, token_words
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.formats.packed import dense
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.architecture.param import Param
from llmlab.models.program.events import Batch


class Finding:
    """It is about the earliest wrong token. With `underflow`, lost small values made it wrong."""

    def __init__(
        self,
        calls: UnitCalls,
        logged: Logged,
        errors: Errors,
        model: Side,
        theirs: Side,
        underflow: bool,
    ) -> None:
        self._calls, self._logged, self._model, self._theirs = calls, logged, model, theirs
        self._batch, self._flagged = calls.window.merged(logged.passes), errors.excess > 1
        token, row = self._flagged.T.nonzero()[0].tolist() if self._flagged.any() else (0, 0)
        self._at, self._underflow = (row, token), underflow
        self._own, self._limit = float(errors.own[row, token]), float(errors.limit[row, token])
        self._expert: int | None = None
        self._size = _size(self._own, self._limit)

    def reason(self, earlier: Collection[Param]) -> Reason:
        """For an op whose own output is wrong. Weights in `earlier` were spoilt before the run."""
        calls, logged, model, expert = self._calls, self._logged, self._model, None
        call = calls.completed(logged, self._theirs)
        if logged.site.routed:
            allowed = not self._underflow
            place = experts.worst_place(call, logged.value, *self._at, underflow=allowed)
            chosen = calls.logged(calls.unit.site_holding("choice"), logged.passes).value
            self._expert = expert = int(chosen[self._at][place])
        elif logged.site.holds == "choice":
            self._expert, self._size = experts.wrong_choice(call, logged.value, *self._at)
        if self._underflow:
            return causes.of_underflow(logged, call, model, expert)
        return causes.of_error(calls, logged, self._at, model, self._theirs, earlier, expert)

    def explanation(self, prompt: Batch) -> Explanation | None:
        logged, batch, site = self._logged, self._batch, self._logged.site
        if not math.isfinite(self._own) or site.axes == "state":
            return None
        theirs = self._theirs._replace(experts=None)  # the code may have read any expert
        node, call = theirs.node(site), self._calls.completed(logged, theirs)
        if site.routed and any(param.format for param in self._model.params(site).values()):
            call = self._every_expert(call)
        call = replace(call, args=tuple(dense(x) for x in call.args))
        if site.holds == "choice":
            return experts.explain_choice(call, logged.before_hooks, batch)
        rotary = node.rotary if node else None
        return explain_call(call, site, logged.before_hooks, self._flagged, batch, rotary, prompt)

    def fault(
        self,
        reason: Reason,
        explanation: Explanation | None,
        token_text: Callable[[int], str],
        *,
        saved: bool,
    ) -> Fault:
        """If it is to be `saved`, it keeps a copy of the kernel's call."""
        logged, batch, unit = self._logged, self._batch, self._calls.unit
        site, count = (
            self._calls.window.program.sites[logged.site.shown_as],
            int(self._flagged.sum()),
        )
        op, backend = logged.call.op, logged.backend
        if reason.culprit:
            op, backend = reason.culprit.op, unit.kernel(reason.culprit.op).backend
        device = unit.device_of(logged.site)
        by_kernel = op == "copy" or reason.cause != "transfer"
        by_kernel &= reason.cause not in ("hook", "cache")

        where = token_words(batch, *self._at, token_text) + f" (and {count - 1} more)" * (count > 1)
        where += f", expert {self._expert}" * (site.routed and self._expert is not None)
        actor = f"{backend} " * (bool(backend) and by_kernel)
        size = self._size
        if size and logged.site.axes == "state":
            size = f"the state after that token is {size}"
        clauses = "; ".join(filter(None, [size, reason.words, str(explanation or "")]))
        return Fault(
            step=batch.step,
            block=site.block,
            site=site.name,
            op=op or None,
            backend=backend,
            device=device.name,
            dtype=dtype_name(unit.dtype),
            row=self._at[0],
            token=batch.past + self._at[1],
            count=count,
            own=self._own,
            limit=self._limit,
            cause=reason.cause,
            explanation=explanation,
            expert=self._expert,
            _unit=logged.site.unit,
            _sentence=(
                f"Wrong at {site.name}, step {batch.step}, {where}, {actor}on "
                f"{device.label}: {clauses}"
            ),
            _case=self._case(reason) if saved and by_kernel else None,
        )

    def _every_expert(self, call: OpCall) -> OpCall:
        """With the experts that nobody chose in the model's format too."""
        logged = self._logged
        n_experts = self._calls.unit.site_holding("router logits").width
        every = torch.arange(n_experts, dtype=torch.float32, device="cpu")
        asking = replace(logged.call, args=(call.args[0], every, *logged.call.args[2:]))
        weights = self._calls.completed(logged._replace(call=asking), self._theirs).args[2:]
        return replace(call, args=(*call.args[:2], *weights))

    def _case(self, reason: Reason) -> Case | None:
        calls, logged = self._calls, self._logged
        if logged.call.op not in KERNEL_OPS:
            return None
        call = reason.culprit or calls.as_given(logged, self._model)
        strides = calls.log.passes[logged.passes.start][logged.site.name].strides
        named = zip(KERNEL_OPS[call.op].arguments, strides, strict=False)
        layouts = {name: each for name, each in named if each and call.op != "softmax"}
        return Case.copy(call, layouts, self._batch.idle)


def _size(own: float, limit: float) -> str:
    if not math.isfinite(own):
        return "" if math.isnan(own) else "not finite"
    explained = percent(limit) if limit > 1e-20 else "none"  # a lookup in float32 is exact
    return f"off by {percent(own)}, where rounding explains {explained}"
