"""`llmlab.verify`."""

import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.errors import LlmlabError, whole_number
from llmlab.inspect.comparing.comparison import Comparison, as_comparison
from llmlab.inspect.comparing.comparison_record import ComparisonRecord, Position
from llmlab.inspect.engines.arithmetic import Mismatch
from llmlab.inspect.engines.capture import Engine
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.judging.errors import Errors, by_head
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.inspect.verifying import costs, scope
from llmlab.inspect.verifying.examination import Examination
from llmlab.inspect.verifying.faults import FaultFinder
from llmlab.inspect.verifying.onsets import first_onset
from llmlab.inspect.verifying.precision import precision_of
from llmlab.inspect.verifying.reference import Reference
from llmlab.inspect.verifying.run import TheirRun
from llmlab.inspect.verifying.their_dump import fitted_dump, run_if_engine
from llmlab.inspect.verifying.vocabulary import other_width
from llmlab.kernels.modes import plain_torch
from llmlab.models.engine.private import Snapshot, reference_settings
from llmlab.models.generation.prompts import PromptLike
from llmlab.models.load import load
from llmlab.models.model import Model, engine_of, token_text_of
from llmlab.models.program.program import Program
from llmlab.placement.units import Unit


def verify(
    theirs: Engine | Mapping[str, object] | str | os.PathLike[str],
    against: Model | str | os.PathLike[str],
    prompt: PromptLike | None = None,
    *,
    max_new_tokens: int = 0,
    names: Mapping[str, str | None] | None = None,
    dtype: str | torch.dtype | None = None,
) -> Comparison:
    """Judge another engine's run: name its first wrong op, and what that does instead.

        llmlab.verify("my_port.safetensors", "HuggingFaceTB/SmolLM2-135M-Instruct").first

    `theirs` is a transformers model or a `LlamaCpp`, which is run greedily on `prompt`, or a dump:
    a mapping, file or folder of `token_ids` and arrays named as our sites, or as `names` says.
    `against`, a checkpoint or a model's weights, defines what is right. `dtype` is the precision
    that they computed in, where the arrays do not show it.
    """
    is_double = str(dtype).endswith("float64")  # which is held to float32's rounding
    stated = torch.float32 if is_double else None if dtype is None else parse_dtype(dtype)
    model = _reference_model(against)
    given = run_if_engine(
        theirs, model, prompt, whole_number("max_new_tokens", max_new_tokens, 0), names
    )
    with _on_the_cpu():
        source = Snapshot(engine_of(model), live=False)
        sites = Program(source.spec, reference_settings(source.spec.n_blocks)).sites
        dump, settings = fitted_dump(given, names, source.spec, sites)
        reference = Reference(source, dump, precision_of(dump, sites, stated))
        return _comparison(Examination(reference, dump), dump, settings, model)


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    is_elsewhere = torch.get_default_device().type != "cpu"
    with plain_torch(), torch.device("cpu") if is_elsewhere else nullcontext():
        yield


def _reference_model(against: object) -> Model:
    if isinstance(against, Model):
        return against
    if not isinstance(against, str | os.PathLike):
        hint = " To compare two modules, use llmlab.diff." * isinstance(against, torch.nn.Module)
        raise LlmlabError(
            f"A {type(against).__name__} cannot define what is right. Give a checkpoint's hub id, "
            f"folder or file, or a model from llmlab.load.{hint}"
        )
    return load(against, dtype="float32", placement="disk", kernels="eager")


def _comparison(
    exam: Examination, dump: Dump, settings: Sequence[Mismatch], model: Model
) -> Comparison:
    reference, run = exam.reference, TheirRun.of(dump, token_text_of(model))
    onset = first_onset(exam, run)
    cut, widths = other_width(exam, dump, run)
    finder = FaultFinder(exam, run, [*settings, *cut])
    first = finder.first(onset)
    notes = [
        *finder.notes,
        *widths,
        *scope.near_ties(exam, run),
        *costs.notes(exam.costs, reference, dump),
    ]
    positions = _positions(exam, run)
    kls = [position.kl for position in positions] or [math.nan]
    kl = math.inf if math.inf in kls else statistics.fmean(kls)
    if first is None and onset is None:
        notes += scope.drift(exam, kl) + scope.blind_spots(exam)
    truth = lru_cache(1)(exam.truth)

    def values(site: str, row: int, token: int) -> tuple[Tensor, Tensor]:
        with _on_the_cpu():
            got, (right, _, counted, accepts) = exam.recorded[site], truth(site)
            if accepts is not None:  # nor is a choice in another order, or at a near tie
                counted = ~accepts(got.double())
            if counted is not None:  # whatever a masked score is, it is not wrong
                right = torch.where(counted, right, got)
        pair = got, right
        got, right = (by_head(x)[row, :, token - run.n_tokens].float() for x in pair)
        return got, right

    def blame() -> tuple[float, dict[Unit, float]]:
        with _on_the_cpu():
            return costs.blame(reference, exam.recorded, exam.logits, exam.imposed)

    wrong = [each.site for each in (first, onset) if each] + list(first.between if first else ())
    flips, choices = scope.flips(exam, wrong)
    record = ComparisonRecord(
        first=first,
        kl=kl,
        top1=statistics.fmean(p.top1 for p in positions) if positions else math.nan,
        onset=onset,
        notes=tuple(notes),
        costs=exam.costs,
        flips=flips,
        choices=choices,
        title=f"{dump.engine}, {dtype_name(reference.dtype)}, against {model.name}",
        steps=[_step(exam, run, tokens) for tokens in run.passes],
        spans=[(tokens.start, run.ids[:, tokens].shape) for tokens in run.passes],
        positions=positions,
        run_blame=blame,
        lead="" if first or onset else scope.undecided(exam),
        clear=scope.all_clear(exam, run),
        values=values,
        n_blocks=reference.spec.n_blocks,
        texts=[[run.token_text(each) for each in row] for row in run.ids.tolist()],
    )
    reference.release()
    return as_comparison(record)


def _step(exam: Examination, run: TheirRun, tokens: slice) -> dict[str, SiteErrors]:
    sites, dtype = exam.reference.sites, dtype_name(exam.reference.dtype)
    return {
        name: SiteErrors(
            *(sites[name], sites[name].op or "", run.engine, "", dtype),
            Errors(*(x[:, tokens] for x in each.errors)),
        )
        for name, each in exam.judged.items()
    }


def _positions(exam: Examination, run: TheirRun) -> list[Position]:
    if exam.logits is None:
        return []
    theirs = exam.recorded["logits"]
    kl, start = kl_by_token(theirs, exam.logits), run.n_tokens - theirs.shape[1]
    same = (theirs.argmax(-1) == exam.logits.argmax(-1)) & kl.isfinite()
    return [
        Position(
            *(run.step_of(token), row, token, run.token_text(ids[token])),
            *(float(kl[row, token - start]), bool(same[row, token - start])),
        )
        for row, ids in enumerate(run.ids.tolist())
        for token in range(start, run.n_tokens)
        if exam.padding is None or not exam.padding[row, token]
    ]
