"""What each kind of quantisation in a model costs: the KL of a run that has only that one."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.comparing.checkpoints import Checkpoints, stored_formats
from llmlab.inspect.comparing.references import LiveReference
from llmlab.inspect.comparing.window import Window
from llmlab.inspect.records.divergence import mean_kl
from llmlab.inspect.wording import listed
from llmlab.models.engine.chunking import in_chunks
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program
from llmlab.progress import progress_line


class Formats(NamedTuple):
    """The names of the model's roundings that its reference does not make, or else empty."""

    weights: str
    activations: str
    cache: str

    @staticmethod
    def of(source: Snapshot, program: Program, other: LiveReference, same: bool) -> "Formats":
        """If both have the `same` stored values, only live quantisation counts."""
        weights, inputs, caches = set[str](), set[str](), set[str]()
        theirs_only = set[str]()
        for name, unit in program.units.items():
            theirs = other.program.units[name]
            ours, others = source.store.held(unit), other.source.store.held(theirs)
            for role in ours.keys() & others.keys():
                own, right = ours[role].format, others[role].format
                if own != right or not same:
                    weights |= {own.name} if own else set()
                    theirs_only |= {right.name} if right and not own else set()
            if any(param.format for param in ours.values()):
                inputs |= {
                    binding.kernel.backend
                    for op, binding in unit.bindings.items()
                    if binding.kernel.rounds and not theirs.kernel(op).rounds
                }
            if unit.outline.cache and unit.cache_format not in (None, theirs.cache_format):
                caches.add(str(unit.cache_format))
        named = _named("weights", weights) or _named("the reference's weights", theirs_only)
        return Formats(named, _named("activations", inputs), _named("KV cache", caches))


def costs(
    source: Snapshot,
    program: Program,
    other: LiveReference,
    checkpoints: Checkpoints,
    batches: Sequence[Batch],
    wanted: Sequence[Tensor] | None,
) -> dict[str, float]:
    """Each run is the reference's but for one kind, and chooses its own experts.

    `wanted` are the reference's logits, if they are those that it gives when nothing is imposed.
    """
    names = Formats.of(source, program, other, not checkpoints.differ)
    if not any(names):
        return {}
    settings, theirs, found = program.settings, other.settings, {}
    ours = copy.copy(source)
    ours.hooks, ours.beside = other.source.hooks, other.source.beside
    passes = _fewest_passes(batches, other)
    with progress_line("costs", " units") as tick:

        def logits(source: Snapshot, program: Program) -> Sequence[Tensor]:
            values: Sequence[Tensor] = []
            if len(passes) == 1 and other.plain and not source.hooks:
                program = in_chunks(program, passes[0], (), None)
            for unit in program.units:
                tick("")
                values = source.run_steps(program, unit, passes, values)
            return values

        if wanted is None:
            wanted = logits(other.source, other.program)
        elif len(passes) < len(batches):
            wanted = [torch.cat(list(wanted), 1)]
        if names.weights or names.activations:
            packed = replace(theirs, formats=settings.formats)
            held = logits(ours, Program(ours.spec, packed)) if names.weights else wanted
            if names.weights:
                found[names.weights] = mean_kl(held, wanted, passes)
            if names.activations:
                for op, unit, backend in _rounding_kernels(program):
                    packed = packed.with_kernels(backend, op=op, blocks=unit)
                rounded = logits(ours, Program(ours.spec, packed))
                found[names.activations] = mean_kl(rounded, held, passes)
        if names.cache:
            cached = Program(other.source.spec, replace(theirs, caches=settings.caches))
            found[names.cache] = mean_kl(logits(other.source, cached), wanted, passes)
    return found


def shared_formats(source: Snapshot, checkpoints: Checkpoints) -> list[str]:
    """A note, if the reference has the model's own quantised checkpoint."""
    if checkpoints.differ or not (formats := stored_formats(source.store)):
        return []
    return [
        f"The reference has the same weights in {listed(formats)}, so the KL has neither their "
        "cost nor any damage to them. To measure those, give compare the original as reference"
    ]


def _named(what: str, formats: set[str]) -> str:
    return f"{what} in {listed(sorted(formats))}" if formats else ""


def _rounding_kernels(program: Program) -> Iterator[tuple[str, int | str, str]]:
    for name, unit in program.units.items():
        for op, binding in unit.bindings.items():
            if binding.kernel.rounds:
                yield op, name, binding.kernel.backend


def _fewest_passes(batches: Sequence[Batch], other: LiveReference) -> Sequence[Batch]:
    """One pass over all the tokens widens each weight only once."""
    scaled = any(rotary.threshold for rotary in other.source.spec.rotaries)
    if scaled or other.source.hooks or not other.plain:
        return batches
    return [Window(other.program, batches).merged()]
