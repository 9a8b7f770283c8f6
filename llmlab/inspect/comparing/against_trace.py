"""A trace as the reference. It cannot be run again, so it gives only the total error."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.routing import counted
from llmlab.inspect.judging.errors import Errors, other_experts, total_only
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.inspect.records import stats
from llmlab.inspect.records.record import StepRecord, batches_of
from llmlab.inspect.records.routing import Route
from llmlab.inspect.reruns import Reached, unheeded
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit


class _Excerpt(NamedTuple):
    """Of a `StepRecord`."""

    kept: Mapping[str, Tensor]
    routes: Mapping[int, Route]


class TraceReference:
    """The sites that a trace kept. The model is fed the trace's tokens."""

    def __init__(self, trace: TraceRecord) -> None:
        self.name, self._steps = f"a trace of {trace.name}", trace.steps
        self.n_steps = len(trace.steps)
        self._values: Mapping[int, StepRecord | _Excerpt] = dict(enumerate(trace.steps))
        if not self._steps[0].kept:
            raise LlmlabError(
                "This trace kept no values, so there is nothing to compare with. Trace again with "
                'keep=["*.resid_post", "logits"].'
            )

    def excerpt(self, program: Program, units: Sequence[Unit], step: int) -> "TraceReference":
        """Only these units' values in one step, for their Ray node."""
        whole, part = self._values[step], copy.copy(self)
        names = (site.name for unit in units for site in program.units[unit].sites.values())
        kept = {name: whole.kept[name] for name in names if name in whole.kept}
        routes = {block: route for block, route in whole.routes.items() if block in units}
        part._steps, part._values = [], {step: _Excerpt(kept, routes)}
        return part

    def batches(self, first: Batch, max_new_tokens: int, spec: Spec) -> list[Batch]:
        if first.ids.shape != self._steps[0].ids.shape or (first.ids != self._steps[0].ids).any():
            raise LlmlabError(
                "This trace was made from other tokens. Give its prompt, which is `trace.prompt`, "
                "to a model with the same tokenizer."
            )
        return [first, *batches_of(self._steps[:max_new_tokens], spec)[1:]]

    def value(self, site: Site, batch: Batch) -> Tensor | None:
        """A trace has only a step's own tokens, so those that it ran again are unknown: NaN."""
        value = self._values[batch.step].kept.get(site.name)
        if value is None or not batch.repeated or site.axes == "state":
            return value
        return functional.pad(value, (0, 0, batch.repeated, 0), value=torch.nan)

    def experts(self, block: int, batch: Batch) -> Tensor | None:
        """A block's choices. A trace has them whether or not it kept their site."""
        route = self._values[batch.step].routes.get(block)
        if route is None:
            return None
        chosen = torch.as_tensor(route.experts).float()
        return functional.pad(chosen, (0, 0, batch.repeated, 0), value=torch.nan)

    def lined_up(self, site: Site, batch: Batch, chosen: Tensor | None) -> Tensor | None:
        """`value`, with each token's experts in the order of `chosen`, or NaN if it lacks one."""
        value = self.value(site, batch)
        if value is None or chosen is None or not (site.routed or site.holds == "router weights"):
            return value
        theirs = self.experts(int(site.unit), batch)
        if theirs is None or theirs.shape != chosen.shape:
            return value
        same = chosen[..., None] == theirs[..., None, :]
        places, found = same.int().argmax(-1), same.any(-1)
        if not site.routed:
            return value.gather(-1, places).where(found, torch.nan)
        return value.take_along_dim(places.mT[..., None], 1).where(found.mT[..., None], torch.nan)


class TotalErrors(Observer):
    """Measures each site that the trace kept. `reached` is told of every unit."""

    def __init__(self, reference: TraceReference, reached: Reached) -> None:
        self.steps: list[dict[str, SiteErrors]] = []
        self._reference, self._reached = reference, reached
        self._chosen: Tensor | None = None  # by the latest block that has experts
        self._choices = self._others = 0

    def notes(self) -> list[str]:
        if not self._others:
            return []
        return [
            f"The trace took other experts in {self._others:,} of {self._choices:,} choices. "
            "Rounding can do that at a near tie. The errors and the KL include what that changes"
        ]

    def begin(self, program: Program, batch: Batch) -> None:
        self._program, self._batch = program, batch
        self.steps.append({})

    def deputy(self, units: Sequence[Unit]) -> "TotalErrors":
        for unit in units:
            self._reached(unit, self._batch)
        excerpt = self._reference.excerpt(self._program, units, self._batch.step)
        return TotalErrors(excerpt, unheeded)

    def report(self) -> tuple[dict[str, SiteErrors], int, int]:
        return self.steps[-1], self._choices, self._others

    def absorb(self, report: tuple[dict[str, SiteErrors], int, int]) -> None:
        self.steps[-1] |= report[0]
        self._choices, self._others = self._choices + report[1], self._others + report[2]

    def computed(self, call: Call, hooked: bool) -> None:
        if call.opens_unit:
            self._reached(call.site.unit, self._batch)
        if not hooked:
            self.replaced(call, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        site, unit, batch = call.site, call.unit, self._batch
        if site.holds == "choice":
            self._count(site, HOST.take(value))
        wanted = self._reference.lined_up(site, batch, self._chosen)
        if wanted is None:
            return
        if wanted.shape != value.shape:
            raise LlmlabError(
                f"{site.name} has the shape {list(value.shape)} here and {list(wanted.shape)} in "
                "the reference. Give a reference with the same architecture."
            )
        if site.holds == "choice":
            total = other_experts(value.cpu(), wanted).where(wanted[..., 0].isfinite(), torch.nan)
            unknown = torch.full_like(total, torch.nan)
            errors = Errors(unknown, unknown, unknown, total)
        elif site.axes == "state":
            errors = total_only(value.cpu(), wanted, None).at_last_of(batch.ids.shape[1])
        else:
            seen = stats.cells_of(value, call, batch).counted
            errors = total_only(value.cpu(), wanted, None if seen is None else seen.cpu())
        how = site.op or "", call.backend or "", unit.device_of(site).name, dtype_name(unit.dtype)
        self.steps[-1][site.name] = SiteErrors(site, *how, errors.without(self._batch.idle))

    def _count(self, site: Site, chosen: Tensor) -> None:
        self._chosen, theirs = chosen, self._reference.experts(int(site.unit), self._batch)
        if theirs is not None:
            differ = counted(other_experts(chosen, theirs) > 0, self._batch)
            self._choices += differ.numel()
            self._others += int(differ.sum())
