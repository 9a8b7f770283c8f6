"""`llmlab.scan`."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.errors import KernelError, LlmlabError, is_number, whole_number
from llmlab.inspect.comparing.references import LiveReference, open_reference
from llmlab.inspect.corpus import Entry, read_corpus
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.inspect.records.record import batches_of
from llmlab.inspect.records.scope import edited_weights_note
from llmlab.inspect.scanning.result import Scan, as_scan
from llmlab.inspect.scanning.scan_record import Row, ScanRecord
from llmlab.inspect.tracing.trace import trace_record
from llmlab.inspect.tracing.tracing import check_model, sampling_of, trace
from llmlab.inspect.wording import distinct
from llmlab.models.engine.chunking import in_chunks
from llmlab.models.engine.private import Held
from llmlab.models.forward.state import new_states
from llmlab.models.model import Model, engine_of, formats_of
from llmlab.models.program.events import Batch
from llmlab.models.program.hooks import hooks_by_site
from llmlab.models.program.settings import Settings
from llmlab.placement.memory import reporting_no_memory
from llmlab.progress import progress_line

_MOST_LOGITS = 2**25  # of the prompts that share one reading of the reference's weights


def scan(
    model: Model,
    prompts: Sequence[Any] | str | os.PathLike[str],
    *,
    reference: Settings | Model | str | os.PathLike[str] | None = None,
    max_new_tokens: int = 0,
    context: int = 512,
    max_kl: float | None = None,
    **sampling: Any,
) -> Scan:
    """Judge a model over many prompts: its NaNs, its KL from the reference, and its perplexity.

        result = llmlab.scan(model, "wiki.txt", max_kl=0.1)
        result.kl, result.perplexity, llmlab.trace(model, result.worst)

    `prompts` is a list, a `.jsonl` file, or a text file, which is cut into pieces of `context`
    tokens. Each prompt runs alone, exactly as `trace` would run it, and memory does not grow with
    their number. The reference is `compare`'s, and `sampling` takes `generate`'s options.
    """
    check_model("scan", model)
    if max_kl is not None and not (is_number(max_kl) and 0 <= max_kl < math.inf):
        raise LlmlabError(f"max_kl must be a finite number of 0 or more, not {max_kl!r:.80}.")
    length = whole_number("max_new_tokens", max_new_tokens, 0)
    options = {"max_new_tokens": length, **asdict(sampling_of(sampling, "reference").checked())}
    entries, other = read_corpus(model, prompts, context, length), open_reference(model, reference)
    if not isinstance(other, LiveReference):
        raise LlmlabError("A trace holds one prompt. Give scan settings, a model or a checkpoint.")
    longest = max(len(entry.ids) for entry in entries) + max(length - 1, 0)
    if longest > (other.source.spec.context or longest):
        raise LlmlabError(
            f"A run takes in {longest:,} tokens, and the context length of {other.name} is "
            f"{other.source.spec.context:,}. Use shorter prompts."
        )

    engine, rows = engine_of(model), list[Row]()
    with (
        progress_line("scan", " prompts", total=len(entries)) as tick,
        reporting_no_memory("scan", "Use shorter prompts, or a smaller context."),
        engine.locked(),
    ):
        settings, failed = model.settings, 0
        other.source.stay_beside(engine.program)
        for group in _groups(entries, length, _MOST_LOGITS // engine.spec.vocab_size):
            runs: list[_Run] = []
            for entry in group:
                tick(f"{failed:,} not finite so far" if failed else "")
                runs.append(_run(model, entry, options, len(rows) + len(runs)))
            wanted = _reference_logits(other, [run.batches for run in runs])
            rows += map(_row, group, runs, wanted)
            failed += sum(run.onset is not None for run in runs)
    shared = other.source.store.overlay is engine.store.overlay
    dtypes = distinct(settings.dtypes.values())
    formats = [f"{what} {names}" for what, names in formats_of(engine).items()]
    record = ScanRecord(
        title=", ".join([model.name, dtypes, *formats, f"against {other.name}"]),
        rows=rows,
        prompts=[entry.prompt for entry in entries],
        max_kl=None if max_kl is None else float(max_kl),
        options=options,
        settings=settings,
        note=edited_weights_note(model) if shared else "",
    )
    return as_scan(record)


class _Run(NamedTuple):
    batches: list[Batch]
    logits: Tensor  # [1, tokens, vocabulary]
    onset: Onset | None


def _groups(entries: Sequence[Entry], new_tokens: int, most: int) -> Iterator[list[Entry]]:
    """Runs of prompts with at most so many tokens, or else a single prompt."""
    group: list[Entry] = []
    tokens = 0
    for entry in entries:
        if group and tokens + len(entry.ids) + new_tokens > most:
            yield group
            group, tokens = [], 0
        group.append(entry)
        tokens += len(entry.ids) + new_tokens
    yield group


def _run(model: Model, entry: Entry, options: dict[str, Any], index: int) -> _Run:
    try:
        found = trace(model, entry.ids, keep="logits", **options)
    except KernelError as error:
        error.add_note(f"This was at prompt {index} of the scan.")
        raise
    batches = batches_of(trace_record(found).steps, engine_of(model).spec)
    return _Run(list(batches), found["logits"], found.onset)


def _reference_logits(other: LiveReference, runs: Sequence[list[Batch]]) -> Iterator[Tensor]:
    """Each unit's weights are read once for all of the runs. The head takes one run at a time."""
    source, program = other.source, other.program
    hooked = hooks_by_site(source.hooks, program, strict=False)
    passes = [other.passes_for(batches) for batches in runs]
    streams: list[list[Any]] = [[None] * len(batches) for batches in passes]
    for unit in program.units:
        held = Held()
        for batches, stream in zip(passes, streams, strict=True):
            limit = batches[-1].past + batches[-1].ids.shape[1] if batches[1:] else 0
            states = new_states(source.spec, limit, [unit])
            for index, batch in enumerate(batches):
                own = in_chunks(program, batch, hooked, None) if other.plain else program
                stream[index] = source.run(own, [unit], batch, stream[index], states, None, held)
            if unit == "head":
                yield torch.cat([b.fresh(x).cpu() for b, x in zip(batches, stream, strict=True)], 1)
                stream.clear()


def _row(entry: Entry, run: _Run, wanted: Tensor) -> Row:
    logits, kl = run.logits.cpu(), kl_by_token(run.logits, wanted)
    same = (logits.argmax(-1) == wanted.argmax(-1)) & kl.isfinite()
    surprise, in_reference = (_surprise(each[0], entry.ids) for each in (logits, wanted))
    total = math.inf if kl.isinf().any() else float(kl.sum())
    return Row(
        kl.shape[1], run.onset, total, int(same.sum()), len(entry.ids) - 1, surprise, in_reference
    )


def _surprise(logits: Tensor, ids: list[int]) -> float:
    """The negative log-likelihood of a prompt's tokens after its first, in nats."""
    following = torch.tensor(ids[1:], dtype=torch.int64, device="cpu")
    pairs = zip(logits[: len(following)].split(64), following.split(64), strict=True)
    total = sum(float(functional.cross_entropy(x.double(), y, reduction="sum")) for x, y in pairs)
    return math.inf if math.isnan(total) else total
