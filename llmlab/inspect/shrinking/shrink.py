"""`llmlab.shrink`."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.references import LiveReference, default_reference
from llmlab.inspect.corpus import Entry, read_corpus
from llmlab.inspect.records.scope import edited_weights_note
from llmlab.inspect.shrinking.calls import calls_for
from llmlab.inspect.shrinking.knapsack import cheapest
from llmlab.inspect.shrinking.llama_quantize import as_converted, recipe_for
from llmlab.inspect.shrinking.matrices import (
    FORMATS,
    Bundle,
    Choice,
    Matrix,
    bundles_of,
    matrices_of,
    total_bytes,
)
from llmlab.inspect.shrinking.measuring import total_kl
from llmlab.inspect.shrinking.result import Row, Shrunk
from llmlab.inspect.shrinking.sensitivity import MOST_TOKENS, Sensitivity
from llmlab.inspect.tracing.tracing import check_model
from llmlab.kernels.modes import plain_torch
from llmlab.models.engine.private import Snapshot
from llmlab.models.model import Model, engine_of
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program
from llmlab.models.weights.spool import Spool
from llmlab.placement.memory import reporting_no_memory
from llmlab.progress import progress_line
from llmlab.sizes import format_size, parse_size

_MOST_KEPT = 2**27  # values of the residual stream that wait for the backward pass


def shrink(
    model: Model,
    prompts: Sequence[Any] | str | os.PathLike[str],
    *,
    size: int | str,
    context: int = 512,
) -> Shrunk:
    """Choose each matrix's format, for the least KL that it finds within `size`.

        result = llmlab.shrink(model, "wiki.txt", size="105MB")
        model.apply(result.settings)

    `prompts` and `context` are as for `scan`, and a few thousand tokens are enough. `size` counts
    all weights as they are held, and a tied tensor once. The formats are those that llama.cpp has
    too. The model is left as it was.
    """
    check_model("shrink", model)
    room, entries, engine = (
        parse_size(size),
        read_corpus(model, prompts, context, 0),
        engine_of(model),
    )
    with engine.locked():
        settings, notes = model.settings, _notes(model)
        live, reference = Snapshot(engine, live=True), default_reference(engine)
    live.store.spool = Spool()  # what it rounds is not kept with the model
    spec, units = live.spec, list(settings.dtypes)
    matrices, others = matrices_of(live.store, Program(spec, settings.with_format(None)))
    files = as_converted(spec, live.store.params)
    bundles = bundles_of(matrices, files[-1])
    _check_size(bundles, others, room)
    groups = _groups(entries, _MOST_KEPT // (len(units) * spec.d_model))

    with (
        plain_torch(),
        progress_line("shrink", " steps", total=len(groups) * (4 * len(units) - 1)) as tick,
        reporting_no_memory("shrink", "Use shorter prompts, or a smaller context."),
    ):
        sensitivity = Sensitivity(reference.source, matrices, _formats(bundles, room - others))
        for group in groups:
            sensitivity.add({i: _batch(entries[i].ids[:MOST_TOKENS]) for i in group}, tick)
        choice = _choose(bundles, sensitivity, room - others)
        calls = calls_for(matrices, choice, units)
        for call in calls:
            settings = settings.with_format(call.format, call.blocks, tensors=call.tensors)
        run = LiveReference("the result", live, settings)
        kl = math.fsum(
            total_kl(run, reference, [_batch(entries[i].ids) for i in group], tick)
            for group in groups
        )
    tokens = sum(len(entry.ids) for entry in entries)
    return Shrunk(
        settings=settings,
        bytes=others + total_bytes(matrices, choice),
        kl=kl / tokens,
        _calls=calls,
        _rows=[_row(each, choice[each.name], sensitivity) for each in matrices],
        _recipe=recipe_for(files, matrices, choice, settings),
        _size=room,
        _tokens=tokens,
        _notes=notes,
    )


def _check_size(bundles: Sequence[Bundle], others: int, room: int) -> None:
    least = others + sum(min(bundle.sizes.values()) for bundle in bundles)
    if room < least:
        floats = others + sum(b.sizes[None] for b in bundles if len(b.sizes) == 1)
        raise LlmlabError(
            f"The weights cannot fit in {room:,} bytes. The least that they can take is {least:,} "
            f"({format_size(least)}), of which {format_size(floats)} cannot be packed any smaller. "
            "Give a larger size."
        )


def _formats(bundles: Sequence[Bundle], room: int) -> Sequence[str]:
    """MXFP4 is slow to round, and saves little for its error. It is tried only in tight sizes."""
    tight = room < sum(bundle.sizes.get("q5_0", bundle.sizes[None]) for bundle in bundles)
    return FORMATS if tight else [format for format in FORMATS if format != "mxfp4"]


def _choose(bundles: Sequence[Bundle], sensitivity: Sensitivity, room: int) -> Choice:
    formats, options = [], []
    for names, sizes in bundles:
        costs = [sensitivity.kl(name) for name in names]
        formats.append([format for format in sizes if format in costs[0]])
        options.append([(sizes[f], sum(cost[f] for cost in costs)) for f in formats[-1]])
    picks = zip(bundles, formats, cheapest(options, room), strict=True)
    return {name: tried[index] for bundle, tried, index in picks for name in bundle.names}


def _groups(entries: Sequence[Entry], most_tokens: int) -> list[list[int]]:
    """The prompts' numbers, in runs that have at most so many tokens, or else a single prompt."""
    groups: list[list[int]] = []
    tokens = 0
    for index, entry in enumerate(entries):
        tokens += len(entry.ids)
        if not groups or tokens > most_tokens:
            groups.append([])
            tokens = len(entry.ids)
        groups[-1].append(index)
    return groups


def _batch(ids: Sequence[int]) -> Batch:
    positions = torch.arange(len(ids), device="cpu")[None]
    return Batch(0, 0, torch.tensor([ids], device="cpu"), positions, None, None)


def _row(matrix: Matrix, format: str | None, sensitivity: Sensitivity) -> Row:
    kl, unit, size = sensitivity.kl(matrix.name), matrix.uses[0].unit, matrix.sizes[format]
    return Row(matrix.name, unit, format or matrix.own, size, kl[format], kl.get("q4_0", math.nan))


def _notes(model: Model) -> list[str]:
    """What the KL leaves out, or has in it besides the formats' error."""
    engine = engine_of(model)
    stored = (p.stored_format for own in engine.store.params.values() for p in own.values())
    notes = {
        "The checkpoint is already quantised, and the KL is only what is lost on top.": any(stored),
        "The model's hooks ran in the measurement, and not in the search.": bool(engine.hooks),
        edited_weights_note(model): bool(engine.store.overlay),
    }
    return [words for words, applies in notes.items() if applies]
