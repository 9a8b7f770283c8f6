"""`llmlab.compare`."""

import math
import os
import statistics
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from llmlab.errors import LlmlabError, whole_number
from llmlab.inspect.comparing import costs, scope
from llmlab.inspect.comparing.against_trace import TotalErrors, TraceReference
from llmlab.inspect.comparing.comparison import Comparison, as_comparison
from llmlab.inspect.comparing.comparison_record import ComparisonRecord, Position
from llmlab.inspect.comparing.examiner import Examiner
from llmlab.inspect.comparing.live import LiveJudging
from llmlab.inspect.comparing.references import LiveReference, open_reference
from llmlab.inspect.comparing.repeats import Repeats
from llmlab.inspect.comparing.rerun import Rerun
from llmlab.inspect.judging.fault import Fault, SiteErrors
from llmlab.inspect.onsets.onset import first_unabsorbed
from llmlab.inspect.records.divergence import NOTABLE_KL, kl_by_token
from llmlab.inspect.records.scope import edited_weights_note
from llmlab.inspect.reruns import passes_of, unit_progress
from llmlab.inspect.tracing.recorder import Recorder
from llmlab.inspect.tracing.trace import Trace
from llmlab.inspect.tracing.tracing import check_model, extent, sampling_of
from llmlab.inspect.wording import distinct
from llmlab.kernels import registry
from llmlab.models.engine.engine import Engine
from llmlab.models.engine.private import Snapshot
from llmlab.models.generation.prompts import PromptLike
from llmlab.models.generation.run import Run
from llmlab.models.model import Model, engine_of, start_run, token_text_of
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings
from llmlab.nodes.cluster import version_notes
from llmlab.placement.units import Unit
from llmlab.progress import progress_line

_UNLIKE = ("weights", "config")


def compare(
    model: Model,
    prompt: PromptLike,
    *,
    reference: Settings | Model | Trace | str | os.PathLike[str] | None = None,
    max_new_tokens: int = 0,
    **sampling: Any,
) -> Comparison:
    """Find the op whose numbers are finite but wrong.

        result = llmlab.compare(model, "Hello", max_new_tokens=8)
        result.first, result.kl, result.plot()

    The model runs greedily, unless `sampling` has `generate`'s options, and the reference is fed
    the same tokens. By default it is the same checkpoint in float32 with `eager`, read one unit at
    a time. It may also be `Settings`, another model, a checkpoint, or a trace or its file. A trace
    supplies the tokens, by default of all its steps, and gives only the total error at the sites
    that it kept.

    A quantised op is judged on its weight as the model holds it. What the formats cost is in
    `.costs`, and is no fault.
    """
    check_model("compare", model)
    engine, token_text = engine_of(model), token_text_of(model)
    options, other = sampling_of(sampling, "reference"), open_reference(model, reference)
    length = whole_number("max_new_tokens", max_new_tokens, 0)
    if isinstance(other, TraceReference) and not length and other.n_steps > 1:
        length = other.n_steps
    found = _Found(token_text)
    with start_run(model, prompt, length, options) as run, engine.locked():
        settings, program, source = model.settings, engine.program, Snapshot(engine, live=True)
        recorder = Recorder(engine.store, token_text, None, 0)  # it finds onsets
        if isinstance(other, TraceReference):
            _beside_trace(engine, run, other, recorder, found)
        else:
            lead = scope.other_tokens(prompt, run.prompt, other, token_text)
            examiner = Examiner(source, program, other, token_text)
            _beside_run(engine, run, other, recorder, examiner, found)

    batches, positions = found.batches, found.positions
    kls = [position.kl for position in positions] or [math.nan]
    record = ComparisonRecord(
        first=found.first,
        kl=math.inf if math.inf in kls else statistics.fmean(kls),
        top1=statistics.fmean(p.top1 for p in positions) if positions else math.nan,
        title=f"{model.name}, {distinct(settings.dtypes.values())}, against {other.name}",
        steps=found.steps,
        spans=[(batch.past, batch.ids.shape) for batch in batches],
        positions=positions,
        run_blame=None,
        clear=scope.all_clear(batches),
        onset=first_unabsorbed(recorder.tracker.onsets),
        values=Rerun(source, program, other, batches, found.steps).values,
        texts=_texts(batches, token_text),
        n_blocks=engine.spec.n_blocks,
    )
    if isinstance(other, TraceReference):
        return as_comparison(replace(record, notes=(*found.notes, *version_notes(program.nodes))))

    wanted, routing, notes, arises = found.wanted, examiner.routing, list[str](), ""
    checkpoints, spent = examiner.checkpoints, dict[str, float]()
    # A cost is that of a sound format, so with other weights or another config there is none.
    alike = checkpoints.all_sound and not any(f.cause in _UNLIKE for f in examiner.faults)
    if alike and not found.changed and math.isfinite(record.kl):
        free = None if routing.flips else wanted
        spent = costs.costs(source, program, other, checkpoints, batches, free)
    if record.first is None and record.onset is None:
        notes += costs.shared_formats(source, checkpoints) + checkpoints.notes()
        if other.source.store.overlay is source.store.overlay and (
            note := edited_weights_note(model)
        ):
            notes.append(note.rstrip("."))
        notes += scope.unseen_config(program, source.spec, other.source.spec)
        notes += scope.unused_experts(routing)
        notes += scope.blind_spots(found.steps) + scope.shared_machines(program, other)
        if recorder.tracker.onsets:
            notes += scope.not_judged(found.steps, batches)
        if NOTABLE_KL < record.kl < math.inf:
            arises = scope.where_it_arises(record.kl, spent, program, found.steps, wanted, batches)
    if lead:
        warnings.warn(f"{lead}.", stacklevel=2)
    again = Repeats(source, settings, other, batches, registry.known_now(), found.changed)
    record = replace(
        record,
        notes=(*notes, *version_notes(program.nodes)),
        costs=spent,
        costs_excuse=not spent,
        flips=routing.flips,
        choices=routing.choices,
        lead=lead or checkpoints.unseen_damage() * (record.first is None),
        arises=arises,
        run_blame=partial(again.blame, wanted, routing),
        run_blame_by_tensor=partial(again.blame_by_tensor, wanted, routing),
        run_freely=again.free_kl,
        experts_at=routing.experts_at,
    )
    return as_comparison(record)


@dataclass
class _Found:
    """What a run beside the reference has shown. It fills pass by pass."""

    token_text: Callable[[int], str]
    first: Fault | None = None
    steps: Sequence[Mapping[str, SiteErrors]] = ()
    changed: bool = False  # the model's settings or weights, during the run
    batches: list[Batch] = field(default_factory=list)
    wanted: list[Tensor] = field(default_factory=list)  # the reference's logits, if it has them
    positions: list[Position] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, batch: Batch, logits: Tensor, wanted: Tensor | None) -> None:
        self.batches.append(batch)
        if wanted is not None:
            self.wanted.append(wanted)
            self.positions += _positions(batch, logits, wanted, self.token_text)


def _beside_run(
    engine: Engine,
    run: Run,
    other: LiveReference,
    recorder: Recorder,
    examiner: Examiner,
    found: _Found,
) -> None:
    context, (_, length) = other.source.spec.context, extent(run)
    if context is not None and length > context:
        raise LlmlabError(
            f"This run takes in {length} tokens, and the context length of {other.name} is "
            f"{context}. Use a shorter prompt, or fewer new tokens."
        )
    run.history.include(other.source.spec)
    other.reset(run.cache_limit)
    total = (engine.spec.n_blocks + 2) * max(run.max_new_tokens, 1)
    with progress_line("compare", " units", total=total) as tick:
        judging = LiveJudging(engine, examiner, other, recorder, run.cache_limit, tick, found.add)
        deque(passes_of(run, partial(run.forward, observer=judging)), maxlen=0)
        judging.flush()
    other.reset(0)  # the result keeps the reference, but not its caches
    found.first, found.steps = next(iter(examiner.faults), None), judging.steps
    found.changed = judging.changed


def _beside_trace(
    engine: Engine, run: Run, other: TraceReference, recorder: Recorder, found: _Found
) -> None:
    logits = engine.program.units["head"].last_site
    with unit_progress("compare", engine.spec, run) as reached:
        errors = TotalErrors(other, reached)
        for batch in other.batches(run.next_batch(), run.max_new_tokens, engine.spec):
            found.add(
                batch, run.forward(batch, _Both(recorder, errors)), other.value(logits, batch)
            )
            recorder.flush()
    found.steps, found.notes = errors.steps, errors.notes()
    if not any(errors.steps):
        raise LlmlabError(
            "The model has none of the sites that this trace kept. Apply the trace's settings, or "
            'trace again with keep=["*.resid_post", "logits"].'
        )


class _Both(Observer):
    """Tells two observers of one pass."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def begin(self, program: Program, batch: Batch) -> None:
        for observer in self._observers:
            observer.begin(program, batch)

    def computed(self, call: Call, hooked: bool) -> None:
        for observer in self._observers:
            observer.computed(call, hooked)

    def replaced(self, call: Call, value: Tensor) -> None:
        for observer in self._observers:
            observer.replaced(call, value)

    def deputy(self, units: Sequence[Unit]) -> "_Both":
        return _Both(*(observer.deputy(units) for observer in self._observers))

    def report(self) -> list[Any]:
        return [observer.report() for observer in self._observers]

    def absorb(self, report: list[Any]) -> None:
        for observer, own in zip(self._observers, report, strict=True):
            observer.absorb(own)

    def baton(self) -> list[Any]:
        return [observer.baton() for observer in self._observers]

    def resume(self, baton: list[Any]) -> None:
        for observer, own in zip(self._observers, baton, strict=True):
            observer.resume(own)


def _positions(
    batch: Batch, logits: Tensor, wanted: Tensor, token_text: Callable[[int], str]
) -> list[Position]:
    logits, wanted, ids = map(batch.fresh, (logits, wanted, batch.ids))
    idle = None if batch.idle is None else batch.fresh(batch.idle)
    past = batch.past + batch.repeated
    kl = kl_by_token(logits, wanted)
    same = (logits.argmax(-1).cpu() == wanted.argmax(-1)) & kl.isfinite()
    return [
        Position(
            *(batch.step, row, past + token, token_text(token_id)),
            *(float(kl[row, token]), bool(same[row, token])),
        )
        for row, token_ids in enumerate(ids.tolist())
        for token, token_id in enumerate(token_ids)
        if idle is None or not idle[row, token]
    ]


def _texts(batches: Sequence[Batch], token_text: Callable[[int], str]) -> list[list[str]]:
    """A label for each token of each row."""
    rows: list[list[str]] = [[] for _ in batches[0].ids]
    for batch in batches:
        for row, ids in enumerate(batch.ids.tolist()):
            rows[row] += [
                "(pad)"
                if batch.idle is not None and batch.idle[row, at]
                else token_text(ids[at]) or f"#{ids[at]}"
                for at in range(batch.repeated, len(ids))
            ]
    return rows
