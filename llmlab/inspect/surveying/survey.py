"""`llmlab.survey`."""

import copy
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from llmlab.dtypes import DTYPES, dtype_name, is_auto, parse_dtype
from llmlab.errors import KernelError, LlmlabError, UnsupportedError, several, whole_number
from llmlab.inspect.comparing.compare import compare
from llmlab.inspect.comparing.comparison import Comparison, comparison_record
from llmlab.inspect.surveying.result import Outcome, Survey, SurveyCell
from llmlab.inspect.tracing.tracing import trace
from llmlab.kernels import registry
from llmlab.models.engine.engine import Engine
from llmlab.models.generation.prompts import PromptLike
from llmlab.models.load import load
from llmlab.models.model import Model, engine_of, internals_of
from llmlab.models.planning.plan import place
from llmlab.models.program.packed_only import usual_ops
from llmlab.models.program.program import Program
from llmlab.models.program.settings import default_settings
from llmlab.models.tiny import layout_name, tiny
from llmlab.models.tiny_configs import CONFIGS
from llmlab.placement.devices import parse_device
from llmlab.placement.plan import Plan
from llmlab.progress import progress_line

_NOT_IMPLEMENTED = re.compile(r"NotImplementedError|not (currently )?implemented")

Kernels = str | Mapping[str, str]
KernelName = tuple[str, str]  # the op and the backend
Source = Model | str | os.PathLike[str]


def survey(
    sources: Source | Iterable[Source] = tuple(CONFIGS),
    *,
    dtypes: str | torch.dtype | Iterable[str | torch.dtype] = tuple(DTYPES),
    kernels: Kernels | Iterable[Kernels] = ("eager", "sdpa"),
    placements: object = "cpu",
    prompt: PromptLike = "The capital of France is",
    max_new_tokens: int = 3,
    progress: bool = True,
) -> Survey:
    """Run every source × dtype × backend × placement, and tabulate what works.

        print(llmlab.survey(["llama", "bloom"], kernels=["eager", "mine"]).to_markdown())

    A source is a family that `llmlab.tiny` knows, a checkpoint or a model. Each of `kernels` and
    `placements` is what `llmlab.load` takes. A cell that fails does not stop the others.
    """
    whole_number("max_new_tokens", max_new_tokens, 0)
    chosen = _at_least_one("sources", sources)
    columns = list(
        product(
            [parse_dtype(dtype) for dtype in _at_least_one("dtypes", dtypes)],
            [(each, _kernels_label(each)) for each in _at_least_one("kernels", kernels)],
            [(each, _placement_label(each)) for each in _at_least_one("placements", placements)],
        )
    )
    cells: list[SurveyCell] = []
    names: Counter[str] = Counter()
    with progress_line("survey", " cells", progress, len(chosen) * len(columns)) as tick:
        for source in chosen:
            name = source.name if isinstance(source, Model) else str(source)
            names[name] += 1
            name += f" ({names[name]})" if names[name] > 1 else ""
            base = _open(source)
            for dtype, (backends, backend_label), (placement, placement_label) in columns:
                labels = (name, dtype_name(dtype), backend_label, placement_label)
                tick(", ".join(labels))
                if isinstance(base, Model):
                    outcome = _try(base, dtype, backends, placement, prompt, max_new_tokens)
                else:
                    outcome = base
                cells.append(SurveyCell(*labels, **outcome._asdict()))
    return Survey(tuple(cells))


def _at_least_one(name: str, value: object) -> tuple[Any, ...]:
    values = (value,) if isinstance(value, Mapping) else several(value)
    if not values:
        raise LlmlabError(f"{name} is empty. Give at least one.")
    return values


def _choices(kernels: Kernels) -> list[tuple[str | None, str]]:
    return list(kernels.items()) if isinstance(kernels, Mapping) else [(None, kernels)]


def _kernels_label(kernels: Kernels) -> str:
    """It refuses a name that does not exist, which would spoil a whole column."""
    for op, backend in _choices(kernels):
        default_settings(1, torch.float32).with_kernels(backend, op=op)
    return ", ".join(f"{op}: {name}" if op else name for op, name in _choices(kernels)) or "auto"


def _placement_label(placement: object) -> str:
    if isinstance(placement, Plan):
        return repr(placement.placement)
    if isinstance(placement, Mapping):
        return ", ".join(f"{units}: {parse_device(d).label}" for units, d in placement.items())
    return "auto" if is_auto(placement) else parse_device(placement).label


def _open(source: Source) -> Model | Outcome:
    """A model that holds no weights, or the outcome of all its cells."""
    if isinstance(source, Model):
        return source
    try:
        if isinstance(source, str) and layout_name(source) in CONFIGS:
            return tiny(source, placement="disk")
        return load(source, placement="disk")
    except LlmlabError as error:
        return Outcome("error", detail=str(error))


def _try(
    base: Model,
    dtype: torch.dtype,
    kernels: Kernels,
    placement: object,
    prompt: PromptLike,
    max_new_tokens: int,
) -> Outcome:
    spec, store = engine_of(base).spec, copy.copy(engine_of(base).store)
    try:
        settings = default_settings(spec.n_blocks, dtype)
        settings = replace(settings, formats=base.settings.formats, caches=base.settings.caches)
        for op, backend in _choices(kernels):
            settings = settings.with_kernels(backend, op=op)
        settings = place(settings, placement, spec, store.params, Counter())
        chosen, running = _chosen(kernels), _bound(Program(spec, settings))
        if chosen and chosen.isdisjoint(running):
            return Outcome("not used", detail=_never_ran(chosen))
        engine = Engine(spec, store, settings)
        inner = internals_of(base)
        details = frozenset[int](), inner.modules, inner.weights_file
        model = Model(base.name, base.path, engine, base.tokenizer, *details)
        onset = trace(model, prompt, max_new_tokens=max_new_tokens).onset
        if onset is not None and onset.kind != "changed":
            return Outcome("non-finite", math.inf, onset.op, onset.step, onset.site, str(onset))
        result = compare(model, prompt, max_new_tokens=max_new_tokens)
    except UnsupportedError as error:
        return Outcome("not implemented", op=error.op, detail=str(error))
    except KernelError as error:
        missing = _NOT_IMPLEMENTED.search(repr(error.__cause__))
        status = "not implemented" if missing else "error"
        return Outcome(status, op=error.op, site=error.site, detail=str(error))
    except Exception as error:  # whatever a device throws belongs in its cell
        kind = "" if isinstance(error, LlmlabError) else f"{type(error).__name__}: "
        return Outcome("error", detail=f"{kind}{error}")
    if (fault := result.first or result.onset) is not None:
        return Outcome("wrong", result.kl, fault.op, fault.step, fault.site, str(fault))
    if not math.isfinite(result.kl):
        return Outcome("error", result.kl, detail=comparison_record(result).verdict())
    if not result.passed:
        return Outcome("far", result.kl, detail=comparison_record(result).verdict())
    if not _ran_softmax(result, running):
        running = {(op, backend) for op, backend in running if op != "softmax"}
    unused = chosen - running
    # A backend that is chosen by its name alone may have ops that no one model runs all of.
    if unused and (isinstance(kernels, Mapping) or unused == chosen):
        return Outcome("not used", detail=_never_ran(unused))
    users = {(op, backend) for op, backend in unused if not registry.is_ours(backend)}
    return Outcome("ok", result.kl, detail=_never_ran(users) if users else "")


def _chosen(kernels: Kernels) -> set[KernelName]:
    return {
        (each, backend)
        for op, backend in _choices(kernels)
        if backend != registry.AUTO
        for each in ([op] if op else usual_ops(backend))
    }


def _bound(program: Program) -> set[KernelName]:
    """The kernels of the ops that this model has."""
    units = program.units.values()
    return {(op, each.kernel.backend) for unit in units for op, each in unit.bindings.items()}


def _ran_softmax(result: Comparison, bound: set[KernelName]) -> bool:
    """An attention kernel calls the softmax kernel through `tap`, or may do without it."""
    sites = comparison_record(result).steps[0].values()
    return any(
        each.site.holds == "pattern" and ("softmax", each.backend) in bound for each in sites
    )


def _never_ran(kernels: set[KernelName]) -> str:
    names = ", ".join(f"{backend!r} for {op}" for op, backend in sorted(kernels))
    return f"These kernels never ran, so they were not checked: {names}."
