"""`llmlab.compare`."""

import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.comparison import Comparison, as_comparison
from llmlab.inspect.comparing.comparison_record import ComparisonRecord, Position
from llmlab.inspect.comparing.examiner import Examiner
from llmlab.inspect.comparing.references import LiveReference, TraceReference, open_reference
from llmlab.inspect.comparing.rerun import Rerun
from llmlab.inspect.onsets.onset import first_unabsorbed
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.inspect.reruns import Trials, passes_of, unit_progress
from llmlab.inspect.tracing.recorder import Recorder
from llmlab.inspect.tracing.trace import Trace
from llmlab.inspect.tracing.tracing import check_model, extent, sampling_of
from llmlab.inspect.wording import distinct
from llmlab.models.engine.engine import Engine
from llmlab.models.engine.private import Snapshot
from llmlab.models.generation.prompts import PromptLike
from llmlab.models.generation.run import Run
from llmlab.models.model import Model, engine_of, start_run, token_text_of
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings
from llmlab.placement.memory import HOST
from llmlab.placement.placement import devices_of
from llmlab.placement.units import Unit, describe_unit
from llmlab.progress import progress_line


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
    a time. It may also be `Settings`, another model, a checkpoint, or a trace or its file; a trace
    supplies the tokens, and gives only the total error at the sites that it kept.
    """
    check_model("compare", model)
    engine, token_text = engine_of(model), token_text_of(model)
    positions: list[Position] = []
    wanted: list[Tensor] = []
    options = sampling_of(sampling, "reference")
    with start_run(model, prompt, max_new_tokens, options) as run:
        other = open_reference(model, reference, run.cache_limit)
        with unit_progress("compare", engine.spec, run) as reached, engine.locked():
            examiner = Examiner(other, token_text, reached)
            recorder = Recorder(engine.store, token_text, None, 0)  # it finds onsets
            settings, program, source = model.settings, engine.program, Snapshot(engine, live=True)
            for batch, logits in _passes(engine, run, other, _Both(recorder, examiner)):
                recorder.flush()
                if (theirs := other.logits()) is not None:
                    wanted.append(HOST.take(theirs))
                    positions += _positions(batch, logits, wanted[-1], token_text)
    if not any(examiner.steps):
        raise LlmlabError(
            "The model has none of the sites that this trace kept. Apply the trace's settings, or "
            'trace again with keep=["*.resid_post", "logits"].'
        )

    blame = None
    if isinstance(other, LiveReference):
        blame = partial(
            _blame, source, settings, other.source, other.settings, examiner.batches, wanted
        )
    kls = [position.kl for position in positions] or [math.nan]
    record = ComparisonRecord(
        first=next(iter(examiner.faults), None),
        kl=math.inf if math.inf in kls else statistics.fmean(kls),
        top1=statistics.fmean(p.top1 for p in positions) if positions else math.nan,
        title=f"{model.name}, {distinct(settings.dtypes.values())}, against {other.name}",
        steps=examiner.steps,
        spans=[(batch.past, batch.ids.shape) for batch in examiner.batches],
        positions=positions,
        run_blame=blame,
        onset=first_unabsorbed(recorder.tracker.onsets),
        values=Rerun(source, program, other, examiner.batches, examiner.steps).values,
        texts=_texts(examiner.batches, token_text),
        n_blocks=engine.spec.n_blocks,
    )
    return as_comparison(record)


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


def _passes(
    engine: Engine, run: Run, other: LiveReference | TraceReference, observer: Observer
) -> Iterator[tuple[Batch, Tensor]]:
    """Each of the model's passes and its logits. A trace supplies the tokens."""
    forward = partial(run.forward, observer=observer)
    if isinstance(other, LiveReference):
        context = other.source.spec.context
        _, length = extent(run)
        if context is not None and length > context:
            raise LlmlabError(
                f"This run takes in {length} tokens, and the context length of {other.name} is "
                f"{context}. Use a shorter prompt, or fewer new tokens."
            )
        run.history.include(other.source.spec)
        return ((step.batch, step.logits) for step in passes_of(run, forward))
    batches = other.batches(run.next_batch(), run.max_new_tokens, engine.spec)
    return ((batch, forward(batch)) for batch in batches)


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


def _blame(
    source: Snapshot,
    settings: Settings,
    other: Snapshot,
    theirs: Settings,
    batches: Sequence[Batch],
    wanted: Sequence[Tensor],
) -> tuple[float, dict[Unit, float]]:
    """The KL as it is, and with each unit in turn taken from the reference."""
    trials = Trials(source, batches, wanted)
    with progress_line("blame", " runs", total=1 + len(settings.dtypes)) as tick:
        tick("as it is")
        before, after = trials.kl(settings), {}
        for unit in settings.dtypes:
            tick(describe_unit(unit))
            mixed = settings.with_dtype(theirs.dtypes[unit], unit)
            mixed = mixed.with_placement({unit: devices_of(theirs.placement)[unit]})
            for op, choices in theirs.kernels.items():
                mixed = mixed.with_kernels(choices[unit], op=op, blocks=unit)
            after[unit] = trials.kl(mixed, {unit: other})
    return before, after
