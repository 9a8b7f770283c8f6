"""A trace as the reference. It cannot be run again, so it gives only the total error."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError
from llmlab.inspect.judging.errors import total_only
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.inspect.records import stats
from llmlab.inspect.records.record import batches_of
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program


class TraceReference:
    """The sites that a trace kept. The model is fed the trace's tokens."""

    def __init__(self, trace: TraceRecord) -> None:
        self.name, self._steps = f"a trace of {trace.name}", trace.steps
        self.n_steps = len(trace.steps)
        if not self._steps[0].kept:
            raise LlmlabError(
                "This trace kept no values, so there is nothing to compare with. Trace again with "
                'keep=["*.resid_post", "logits"].'
            )

    def batches(self, first: Batch, max_new_tokens: int, spec: Spec) -> list[Batch]:
        if first.ids.shape != self._steps[0].ids.shape or (first.ids != self._steps[0].ids).any():
            raise LlmlabError(
                "This trace was made from other tokens. Give its prompt, which is `trace.prompt`, "
                "to a model with the same tokenizer."
            )
        return [first, *batches_of(self._steps[:max_new_tokens], spec)[1:]]

    def value(self, name: str, batch: Batch) -> Tensor | None:
        """A trace has only a step's own tokens, so those that it ran again are unknown: NaN."""
        value = self._steps[batch.step].kept.get(name)
        if value is None or not batch.repeated:
            return value
        return functional.pad(value, (0, 0, batch.repeated, 0), value=torch.nan)


class TotalErrors(Observer):
    """Measures each site that the trace kept. `reached` is told of every call."""

    def __init__(self, reference: TraceReference, reached: Callable[[Call, Batch], None]) -> None:
        self.steps: list[dict[str, SiteErrors]] = []
        self._reference, self._reached = reference, reached

    def begin(self, program: Program, batch: Batch) -> None:
        self._batch = batch
        self.steps.append({})

    def computed(self, call: Call, hooked: bool) -> None:
        self._reached(call, self._batch)
        if not hooked:
            self.replaced(call, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        site, unit, wanted = (
            call.site,
            call.unit,
            self._reference.value(call.site.name, self._batch),
        )
        if wanted is None:
            return
        if wanted.shape != value.shape:
            raise LlmlabError(
                f"{site.name} has the shape {list(value.shape)} here and {list(wanted.shape)} in "
                "the reference. Give a reference with the same architecture."
            )
        seen = stats.cells_of(value, call, self._batch).counted
        errors = total_only(value.cpu(), wanted, None if seen is None else seen.cpu())
        how = site.op or "", call.backend or "", unit.device.name, dtype_name(unit.dtype)
        self.steps[-1][site.name] = SiteErrors(site, *how, errors.without(self._batch.idle))
