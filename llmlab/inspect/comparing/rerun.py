"""The values behind one cell of `compare`'s map. No activation is kept, so the model runs again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.against_trace import TraceReference
from llmlab.inspect.comparing.calls import Logged, UnitCalls
from llmlab.inspect.comparing.checkpoints import Checkpoints
from llmlab.inspect.comparing.log import Log, UnitLog
from llmlab.inspect.comparing.quantised import allowing_formats, model_side
from llmlab.inspect.comparing.recurrence import errors_of
from llmlab.inspect.comparing.references import LiveReference
from llmlab.inspect.comparing.routing import choice_site
from llmlab.inspect.comparing.window import Window
from llmlab.inspect.judging.errors import by_head, measure, truth
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.kernels import masks
from llmlab.kernels.contract.rounding import Truth
from llmlab.kernels.ops.attention import align_scores
from llmlab.models.engine.private import Held, Snapshot
from llmlab.models.forward.state import new_states
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program
from llmlab.nodes.link import Link
from llmlab.placement.units import Unit


class _Pair(NamedTuple):
    got: Tensor  # [heads or 1, width]
    right: Tensor
    excess: float  # above 1 where rounding does not explain the difference
    own: float  # with no allowance for underflow


class Rerun:
    """Runs with the weights, hooks and kernels that the comparison had."""

    def __init__(
        self,
        source: Snapshot,
        program: Program,
        reference: LiveReference | TraceReference,
        batches: Sequence[Batch],
        steps: Sequence[Mapping[str, SiteErrors]],
    ) -> None:
        self._source, self._program, self._batches, self._steps = source, program, batches, steps
        self._reference = reference
        self._checkpoints: Checkpoints | None = None
        self._last: tuple[object, dict[str, _Pair]] = None, {}  # a cell, and all of its sites

    def values(self, site: str, row: int, token: int) -> tuple[Tensor, Tensor]:
        """The run's values, and what the op gives for the same inputs in float64.

        Against a trace, the second are the trace's. Where code at this site wrote over another
        value, they are that value's, after and before.
        """
        self._require_value(site, token)
        excess, step = max(  # a token that was run twice has the worse of its results
            (float(found[site].errors.excess[row, token - batch.past]), -step)
            for step, (found, batch) in enumerate(zip(self._steps, self._batches, strict=True))
            if 0 <= token - batch.past < batch.ids.shape[1]
        )
        cell, (last, pairs) = (self._program.sites[site].unit, -step, row, token), self._last
        if cell != last:
            self._last = cell, (pairs := self._run(*cell))
        pair = pairs.get(site)
        # An underflow is within the usual limit, so there it is the same error that must recur.
        own = float(self._steps[-step][site].errors.own[row, token - self._batches[-step].past])
        if pair is None or (
            (pair.excess > 1) != (excess > 1)
            and not math.isclose(pair.own, own, rel_tol=1e-6)
            and not (math.isnan(own) and math.isinf(pair.own))  # a later token's NaN was spread
        ):
            raise LlmlabError(
                f"When the model ran again, {site} did not get the values that were judged. A hook "
                "or a kernel gives other results from run to run, or has changed since."
            )
        return pair.got, pair.right

    def _require_value(self, site: str, token: int) -> None:
        ends = [batch.past + batch.ids.shape[1] - 1 for batch in self._batches]
        if self._program.sites[site].axes == "state" and token not in ends:
            raise LlmlabError(
                f"{site} has one value for a whole pass, as of its last token. Choose token "
                f"{min(end for end in ends if end > token)}."
            )

    def _run(self, unit: Unit, step: int, row: int, token: int) -> dict[str, _Pair]:
        program, batches = self._program, self._batches[: step + 1]
        pairs: dict[str, _Pair] = {}
        inputs: Sequence[Tensor] = []
        for each, bound in program.units.items():
            # A site's parts may be in the unit before: a sum of embeddings is `blocks.0.resid_pre`.
            if not any(program.sites[site.shown_as].unit == unit for site in bound.sites.values()):
                inputs = self._source.run_steps(program, each, batches, inputs)
                continue
            asked = each, batches, inputs, row, token
            if bound.device.node:
                link = self._source.link_to(bound.device.node)
                inputs, found = link.call(Rerun._run_unit, self._deputy(link, each, step), *asked)
            else:
                inputs, found = self._run_unit(*asked)
            for name, pair in found:
                if name not in pairs or pair.excess > pairs[name].excess:
                    pairs[name] = pair
            if each == unit:
                break
        return pairs

    def _deputy(self, link: Link, unit: Unit, step: int) -> "Rerun":
        reference, program = self._reference, self._program
        if isinstance(reference, TraceReference):
            reference = reference.excerpt(program, [unit], step)
        else:
            reference = reference.deputy(link, unit)
        return Rerun(self._source.sent(link, program, [unit]), program, reference, (), ())

    def _run_unit(
        self, unit: Unit, batches: Sequence[Batch], inputs: Sequence[Tensor], row: int, token: int
    ) -> tuple[list[Tensor], list[tuple[str, _Pair]]]:
        """Its output in every pass, and its pairs in the last, each with the name of its site."""
        x = inputs[-1].to("cpu", copy=True) if inputs else None
        outputs, log = self._logged(unit, batches, inputs)
        calls = UnitCalls(Window(self._program, batches[-1:]), self._program.units[unit], log, x)
        only, at = slice(0, 1), (row, token - batches[-1].past)
        return outputs, [
            (site.shown_as, pair)
            for site in calls.sites(only)
            for pair in self._pairs(calls, calls.logged(site, only), *at)
        ]

    def _logged(
        self, unit: Unit, batches: Sequence[Batch], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], UnitLog]:
        """A unit's output in every pass, and the log of the last."""
        limit = (batches[-1].past + batches[-1].ids.shape[1]) * (len(batches) > 1)
        log, states = Log(limit), new_states(self._source.spec, limit, [unit])
        outputs, held = [], Held()
        for step, batch in enumerate(batches):
            log.begin(self._program, batch)
            x = inputs[step] if inputs else None
            outputs.append(self._source.run(self._program, [unit], batch, x, states, log, held))
            last = log.take(unit)
        return outputs, last

    def _pairs(self, calls: UnitCalls, logged: Logged, row: int, token: int) -> Iterator[_Pair]:
        site, reference, at = logged.site, self._reference, slice(token, token + 1)
        batch, own_place = calls.window.batches[0], at
        if site.axes == "state":
            if token < batch.ids.shape[1] - 1:
                return
            own_place = slice(0, 1)

        def pair(got: Tensor, right: Tensor, excess: float, own: float) -> _Pair:
            heads = got.shape[1] if got.ndim == 4 else site.heads
            got, right = (x[row].double().reshape(heads, -1).clone() for x in (got, right))
            return _Pair(got, right, excess, own)

        if isinstance(reference, TraceReference):
            choice = choice_site(calls.unit)
            chosen = calls.logged(choice, logged.passes).value if choice else None
            if (kept := reference.lined_up(site, batch, chosen)) is not None:
                both = site.shaped(logged.value), kept
                got, right = (by_head(x)[..., own_place, :] for x in both)
                if site.axes == "scores":
                    seen = _seen(calls, logged, at)
                    got, right = got.masked_fill(~seen, 0), right.masked_fill(~seen, 0)
                yield pair(got, right, 0.0, math.nan)
            return
        if self._checkpoints is None:
            self._checkpoints = Checkpoints(self._source.store, reference.source.store)
        model, theirs = model_side(self._source, calls.unit), reference.side(site.unit, {})
        call = calls.completed(logged, allowing_formats(theirs, model, self._checkpoints))
        value = logged.value[..., own_place, :]
        got, true = value.double(), truth(call, at)
        if true.accepts is not None:
            got, true = _choices_side_by_side(got, true)
        if call.result == "scores":
            got, true = align_scores(got, true, call)
        counted = torch.tensor(True, device="cpu") if true.counted is None else true.counted
        excess = float(errors_of(call, logged.value).excess[row, token])
        strict = measure(call, truth(call, at, underflow=False), value, routed=site.routed)
        own = float(strict.own[row, 0])
        yield pair(got.where(counted, 0), true.value.where(counted, 0), excess, own)
        for change in calls.log.changes:
            if change.site is site and change.size[row, token] > 0:
                after, before = (by_head(x)[..., at, :] for x in change.values)
                yield pair(after, before, math.inf, float(change.size[row, token]))


def _choices_side_by_side(chosen: Tensor, true: Truth) -> tuple[Tensor, Truth]:
    """Both in rising order. A choice that rounding can have led to is itself the right one."""
    assert true.accepts is not None
    same_k = chosen.shape == true.value.shape
    right = chosen.where(true.accepts(chosen), true.value) if same_k else true.value
    k = max(chosen.shape[-1], right.shape[-1])
    chosen, right = (
        functional.pad(x.sort().values, (0, k - x.shape[-1]), value=torch.nan)
        for x in (chosen, right)
    )
    return chosen, true._replace(value=right)


def _seen(calls: UnitCalls, logged: Logged, at: slice) -> Tensor:
    """The cells of a score site that are not masked."""
    (*_, queries, keys), window = (
        logged.value.shape,
        calls.unit.options[logged.site.local]["window"],
    )
    distance = masks.distances(queries, keys, logged.value.device, at)
    return masks.visible(distance, calls.window.batches[0].padding, window)
