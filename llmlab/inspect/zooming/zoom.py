"""`llmlab.zoom`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.records import stats
from llmlab.inspect.records.record import batches_of, changed_at
from llmlab.inspect.tracing.trace import Trace, trace_record
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.tracing.tracing import check_model
from llmlab.inspect.zooming.result import Zoom
from llmlab.inspect.zooming.summary import SiteSummary
from llmlab.inspect.zooming.zoom_record import ZoomRecord
from llmlab.kernels import eager
from llmlab.kernels.taps import KeepingTap
from llmlab.models.architecture.outline import unit_sites
from llmlab.models.architecture.sites import Site
from llmlab.models.engine.private import Held, Snapshot
from llmlab.models.forward.state import new_states
from llmlab.models.model import Model, engine_of
from llmlab.models.program.events import CHUNK, Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.nodes.travel import Roaming, recall
from llmlab.placement.memory import reporting_no_memory
from llmlab.placement.units import Selector, Unit, select
from llmlab.progress import Tick, progress_line

_COMPARED = [stats.ABSMAX, stats.NAN, stats.POSINF, stats.NEGINF]


def zoom(model: Model, run: Trace, block: Selector, *, row: int | None = None) -> Zoom:
    """Look inside one block of a trace: its sites, histograms, values and attention.

        llmlab.zoom(model, run, 5).plot("attention", head=6).savefig("head.png")

    The block runs again on the trace's tokens and under its settings, and the model stays as it
    is. `block` may also be `"embed"` or `"head"`. `row` of the batch is by default the onset's.
    """
    check_model("zoom", model)
    if not isinstance(run, Trace):
        raise LlmlabError(f"zoom takes a trace from llmlab.trace, not a {type(run).__name__}.")
    units = select(block, engine_of(model).spec.n_blocks)
    if len(units) > 1:
        raise LlmlabError(f"zoom opens one block, and {block!r} names {len(units)}.")
    record = trace_record(run)
    with progress_line("zoom", " passes", total=len(record.steps)) as tick:
        return Zoom(zoom_in(model, record, units[0], row, tick))


@reporting_no_memory("zoom", "Trace fewer tokens.")
def zoom_in(model: Model, run: TraceRecord, unit: Unit, row: int | None, tick: Tick) -> ZoomRecord:
    engine, steps, row = engine_of(model), run.steps, run.chosen_row(row)
    programs = {i: Program(engine.spec, steps[i].settings) for i in (0, *changed_at(steps))}
    if int(max(step.ids.max() for step in steps)) >= engine.spec.vocab_size:
        raise LlmlabError(f"This trace is of {run.name}, and its tokens are not {model.name}'s.")
    if not run.complete:
        raise LlmlabError("An error cut this trace short, so it cannot be run again.")
    batches, n_tokens = batches_of(steps, engine.spec), sum(step.ids.shape[1] for step in steps)

    units = list(programs[0].units)
    units = units[: units.index(unit) + 1]
    given = programs[0].units[units[-2]].last_site.name if units[2:] else ""
    shortcut = all(given in step.kept for step in steps) and not any(b.repeated for b in batches)
    states = new_states(engine.spec, n_tokens if steps[1:] else 0, units)
    held = Held()
    source, listener = Snapshot(engine, live=True), _Listener(_Found(), row, n_tokens)
    program = programs[0]
    for index, batch in enumerate(batches):
        tick("")
        if index in programs:
            program, held = programs[index], Held()
        listener.begin(program, batch)
        listener.traced = {
            name: record.measurement
            for name, record in steps[index].sites.items()
            if record.site.unit == unit
        }
        with engine.locked():
            x = None
            if shortcut:
                x = program.units[units[-2]].device.compute.take(steps[index].kept[given])
            elif units[:-1]:
                x = source.run(program, units[:-1], batch, None, states)
            keep = held if steps[1:] and not program.units[unit].device.streamed else None
            source.run(program, [unit], batch, x, states, listener, keep)
    order = [site.local for site in unit_sites(engine.spec, unit, None, transfer=True, fused=False)]
    recall(found := listener.found)
    summaries = {name: found.summaries[name] for name in order if name in found.summaries}
    chosen = np.concatenate(found.chosen) if found.chosen else None
    return ZoomRecord(run, unit, row, summaries, found.recomputed, found.differs, chosen)


@dataclass
class _Found(Roaming):
    summaries: dict[str, SiteSummary] = field(default_factory=dict)
    recomputed: bool = False
    differs: str | None = None  # the first site at which the trace has other values
    chosen: list[npt.NDArray[np.int64]] = field(default_factory=list)  # by pass, [tokens, k]


class _Listener(Observer):
    traced: Mapping[str, stats.Measurement]  # of the unit's sites in this step

    def __init__(self, found: _Found, row: int, n_tokens: int) -> None:
        self.found, self._row, self._n_tokens = found, row, n_tokens

    def deputy(self, units: Sequence[Unit]) -> "_Listener":
        return self  # the node gets a copy, and `found` stays there

    def begin(self, program: Program, batch: Batch) -> None:
        self._batch, self._first_token = batch, batch.past + batch.repeated

    def computed(self, call: Call, hooked: bool) -> None:
        recall(self.found)
        if call.site.holds == "z" and "pattern" not in call.reported:
            self.found.recomputed, site = True, call.unit.site_holding("pattern")
            for start, pattern in _patterns(call.with_all_keys(), self._batch, self._row):
                self._summary(site).add(pattern, pattern != 0, self._first_token + start)
        if not hooked:
            self.replaced(call, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        site, batch = call.site, self._batch
        if site.part_of is not None:
            return
        if site.holds == "choice":
            self.found.chosen.append(batch.fresh(value)[self._row].long().cpu().numpy())
            return
        # A state is shown at the last token of its pass. The others leave out repeated tokens.
        is_state = site.axes == "state"
        skipped = 0 if is_state else batch.repeated
        first_token = batch.past + batch.ids.shape[1] - 1 if is_state else self._first_token
        cells = stats.cells_of(value, call, batch)
        counted = None if cells.counted is None else cells.counted.expand_as(cells.values)
        self._summary(site).add(
            cells.values[self._row, :, skipped:],
            None if counted is None else counted[self._row, :, skipped:],
            first_token,
        )
        if self.found.differs is None:
            then = self.traced.get(site.name)
            now = stats.measure(cells)[_COMPARED, :, skipped:]
            tokens = slice(-now.shape[-1], None)
            if then is None or not np.allclose(now, then[_COMPARED, :, tokens], 1e-3, 0):
                self.found.differs = site.name

    def _summary(self, site: Site) -> SiteSummary:
        summaries = self.found.summaries
        if site.local not in summaries:
            summaries[site.local] = SiteSummary(site, self._n_tokens)
        return summaries[site.local]


def _patterns(call: Call, batch: Batch, row: int) -> Iterator[tuple[int, Tensor]]:
    """What `eager` makes of a fused call's q and k in float32, a few queries at a time."""
    q, k = (x[row : row + 1].to("cpu", torch.float32) for x in call.args[:2])
    options = dict(call.options)
    options |= {name: value.cpu() for name, value in options.items() if isinstance(value, Tensor)}
    padding, tap = options.pop("padding"), KeepingTap()
    step = max(1, CHUNK // (q.shape[1] * k.shape[2]))
    for start in range(batch.repeated, q.shape[2], step):
        queries = q[:, :, start : start + step]
        keys = k[:, :, : batch.past + start + queries.shape[2]]
        pads = None if padding is None else padding[row : row + 1, : keys.shape[2]]
        eager.attention(queries, keys, keys[..., :1], **options, padding=pads, tap=tap)
        pattern = tap.found["pattern"][0]
        if batch.idle is not None:
            pattern = pattern.masked_fill(batch.idle[row, start : start + step, None], 0)
        yield start - batch.repeated, pattern
