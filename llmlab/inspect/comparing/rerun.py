"""The values behind one cell of `compare`'s map. No activation is kept, so the model runs again."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.references import LiveReference, TraceReference
from llmlab.inspect.judging.errors import judge, truth
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.inspect.judging.opcall import op_call, op_output
from llmlab.inspect.records import stats
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops.attention import align_scores
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit


class _Pair(NamedTuple):
    got: Tensor  # [heads or 1, width]
    right: Tensor
    excess: float  # above 1 where rounding does not explain the difference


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
        # Of a live reference only the recipe is kept, since it holds a cache and activations.
        self._reference = _fresh(reference) if isinstance(reference, LiveReference) else reference
        self._last: tuple[object, dict[str, _Pair]] = None, {}  # a cell, and all of its sites

    def values(self, site: str, row: int, token: int) -> tuple[Tensor, Tensor]:
        """The run's values, and what the op gives for the same inputs in float64.

        Against a trace, the second are the trace's.
        """
        excess, step = max(  # a token that was run twice has the worse of its results
            (float(found[site].errors.excess[row, token - batch.past]), -step)
            for step, (found, batch) in enumerate(zip(self._steps, self._batches, strict=True))
            if 0 <= token - batch.past < batch.ids.shape[1]
        )
        cell, (last, pairs) = (self._program.sites[site].unit, -step, row, token), self._last
        if cell != last:
            self._last = cell, (pairs := self._run(*cell))
        pair = pairs.get(site)
        if pair is None or (pair.excess > 1) != (excess > 1):
            raise LlmlabError(
                f"When the model ran again, {site} did not get the values that were judged. A hook "
                "or a kernel gives other results from run to run, or has changed since."
            )
        return pair.got, pair.right

    def _run(self, unit: Unit, step: int, row: int, token: int) -> dict[str, _Pair]:
        batches, reference = self._batches[: step + 1], self._reference
        if isinstance(reference, LiveReference):
            reference = _fresh(reference)
        taker = _Taker(reference, row, token - batches[-1].past)
        inputs: Sequence[Tensor] = []
        for each, bound in self._program.units.items():
            # A site's parts may be in the unit before: a sum of embeddings is `blocks.0.resid_pre`.
            if not any(self._program.sites[s.shown_as].unit == unit for s in bound.sites.values()):
                inputs = self._source.run_steps(self._program, each, batches, inputs)
                continue
            reference.start(taker.start(batches[-1]))
            inputs = self._source.run_steps(self._program, each, batches, inputs, taker)
            if each == unit:
                break
        return taker.pairs


def _fresh(reference: LiveReference) -> LiveReference:
    return LiveReference(reference.name, reference.source, reference.settings, 0)


class _Taker(Observer):
    """Takes one token's values at each site, beside those that the `Examiner` held them to."""

    def __init__(self, reference: LiveReference | TraceReference, row: int, token: int) -> None:
        self.pairs: dict[str, _Pair] = {}
        self._reference, self._row, self._token = reference, row, token  # within its pass
        self._scores: Tensor | None = None  # as the attention kernel reported them

    def start(self, batch: Batch) -> Batch:
        self._batch = batch
        return batch

    def computed(self, call: Call, hooked: bool) -> None:
        self._before_hooks = HOST.take(call.output) if hooked else call.output.cpu()
        if not hooked:
            self.replaced(call, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        site, reference = call.site, self._reference
        if isinstance(reference, TraceReference):
            if (kept := reference.value(site)) is not None:
                both = (stats.cells_of(x.cpu(), call, self._batch).values for x in (value, kept))
                got, right = (x[self._row, :, self._token].double().clone() for x in both)
                self.pairs[site.name] = _Pair(got, right, 0.0)
            return
        calls = [call]
        if site.holds == "scores":
            self._scores = value
        elif site.holds == "pattern" and self._scores is not None:
            # The attention kernel answers for what it does to the scores after it reports them.
            backend = call.unit.kernel("attention").backend
            reported = {**call.reported, "scores": self._scores}
            if call.reported.get("scores") is not self._scores:
                calls.append(replace(call, backend=backend, reported=reported))
        for each in calls:
            ours = (
                op_call(each) if site.op else OpCall("", (self._before_hooks,), {}, call.unit.dtype)
            )
            pair = self._pair(reference.restate(ours, site), op_output(ours, value), site.heads)
            if site.shown_as not in self.pairs or pair.excess > self.pairs[site.shown_as].excess:
                self.pairs[site.shown_as] = pair

    def _pair(self, call: OpCall, output: Tensor, heads: int) -> _Pair:
        at = slice(self._token, self._token + 1)
        got, true = output[..., at, :].double(), truth(call, at)
        if call.result == "scores":
            got, true = align_scores(got, true, call)
        both = got, true.value
        if true.counted is not None:  # masked cells mean nothing
            both = torch.where(true.counted, got, 0), torch.where(true.counted, true.value, 0)
        got, right = (x[self._row].reshape(heads, -1).clone() for x in both)
        return _Pair(got, right, float(judge(call, output).excess[self._row, self._token]))
