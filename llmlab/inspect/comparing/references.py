"""The run that a model is compared with. It is made a unit at a time, once the tokens are known."""

import copy
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect import archive
from llmlab.inspect.comparing.against_trace import TraceReference
from llmlab.inspect.comparing.calls import Side
from llmlab.inspect.comparing.configs import differing_keys
from llmlab.inspect.comparing.routing import Routing, Steered
from llmlab.inspect.comparing.window import Window
from llmlab.inspect.tracing.keeping import join
from llmlab.inspect.tracing.trace import Trace, load_trace, trace_record
from llmlab.kernels.formats.packed import Weight
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec
from llmlab.models.engine.chunking import in_chunks
from llmlab.models.engine.engine import Engine
from llmlab.models.engine.private import Held, Snapshot, reference_settings
from llmlab.models.forward.state import State, new_states
from llmlab.models.load import load_reference
from llmlab.models.model import Model, engine_of
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.hooks import hooks_by_site
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings
from llmlab.models.tokenizer import Tokenizer
from llmlab.models.weights.residency import Key
from llmlab.nodes.link import Link
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit, describe_unit

_MOST_PADDING = 128  # rows that a GGUF converter may have cut from a vocabulary


class Outputs(NamedTuple):
    """Of the latest unit."""

    by_pass: list[Tensor | None]
    logits: Tensor | None = None  # of the whole window, if that unit was the head


class LiveReference:
    """It holds one unit's weights and values at a time, and its own caches and states."""

    def __init__(
        self, name: str, source: Snapshot, settings: Settings, tokenizer: Tokenizer | None = None
    ) -> None:
        self.name, self.source, self.settings, self.tokenizer = name, source, settings, tokenizer
        self.program = Program(source.spec, settings)
        self.plain = _is_plain(self.program)
        self.reset(0)

    def reset(self, limit: int) -> None:
        """Forget the run so far. `limit` is the most tokens of the next, or 0 for a single pass."""
        self._states: dict[Unit, State] = new_states(self.source.spec, limit)
        self._passes: Sequence[Batch] = []
        self.outputs = Outputs([])

    @property
    def logits(self) -> Tensor | None:
        return self.outputs.logits

    def start(self, window: Window) -> None:
        self._passes = self._passes_of(window)
        self.outputs = Outputs([None] * len(self._passes))
        self.source.stay_beside(window.program)

    def deputy(self, link: Link, unit: Unit) -> "LiveReference":
        """Enough of it for the node on which the model has this unit."""
        if self.source.node_of(bound := self.program.units[unit]) != link.name:
            raise LlmlabError(
                f"The model has {describe_unit(unit)} on the Ray node {link.name!r}, where it is "
                f"judged, and the reference has it on {bound.device.label}. Place the reference's "
                'on that node too, or on "cpu" or "disk", which then means that node\'s CPU.'
            )
        deputy = copy.copy(self)
        deputy.source, deputy.tokenizer = self.source.sent(link, self.program, [unit]), None
        deputy._states = {unit: self._states[unit]} if unit in self._states else {}
        del deputy.settings  # `program` has them, and they are slow to send
        return deputy

    @contextmanager
    def running(
        self, unit: Unit, names: Collection[str], routing: Routing
    ) -> Iterator[tuple[Side, Mapping[str, Tensor]]]:
        """Run the next unit. Gives its weights, and the values of these sites by local name.

        It goes on with the trusted choices of `routing`, but gives the choices that were its own.
        """
        source = Steered(self.source, routing)
        held, streams = Held(), self.outputs.by_pass
        keeper, bound = _Keeper(names), self.program.units[unit]
        whole = {*names, *hooks_by_site(self.source.hooks, self.program, strict=False)}
        given = [x.cpu() for x in streams if x is not None]
        for index, batch in enumerate(self._passes):
            # Score matrices that nobody looks at are never held whole.
            program = in_chunks(self.program, batch, whole, None) if self.plain else self.program
            x = streams[index]
            streams[index] = source.run(program, [unit], batch, x, self._states, keeper, held)
        values = {"transfer": torch.cat(given, 1)} if given else {}
        values |= {site.local: join(site, parts) for site, parts in keeper.parts.items()}
        if unit == "head":
            self.outputs = Outputs([], values[bound.last_site.local])
        del keeper, given
        try:
            yield self.side(unit, held), values
        finally:
            held.clear()

    def has_hook(self, site: Site) -> bool:
        return site.name in hooks_by_site(self.source.hooks, self.program, strict=False)

    def side(self, unit: Unit, held: Mapping[Key, Tensor]) -> Side:
        """In float32, whatever the dtype in which the reference runs."""

        def weight(param: Param) -> Weight:
            key = Key.of(param, HOST, torch.float32)
            found = held[key] if key in held else self.source.weight(key)
            return param.weight(found, torch.float32)

        def experts(param: Param, numbers: list[int]) -> Weight:
            found = self.source.experts(Key.of(param, HOST, torch.float32), numbers)
            return param.weight(found, torch.float32)

        return Side(self.source, self.program.units[unit], torch.float32, weight, experts)

    def passes_for(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """The passes of a run of one row, which the plain reference can take as a single one."""
        scaled = any(rotary.threshold for rotary in self.source.spec.rotaries)
        if scaled or self.source.hooks or not self.plain:
            return batches
        ids, positions = (
            torch.cat([getattr(b, x) for b in batches], 1) for x in ("ids", "positions")
        )
        return [Batch(0, 0, ids, positions, None, None)]

    def _passes_of(self, window: Window) -> Sequence[Batch]:
        """The passes to run. The plain reference takes all of a window's tokens in one.

        A model that is itself run in that way should be off by exactly nothing, so then too the
        passes are the model's.
        """
        whole, spec = window.merged(), self.source.spec
        limits = [rotary.threshold for rotary in spec.rotaries if rotary.threshold]
        scaled = any(whole.positions.max() >= limit for limit in limits)
        if scaled or self.source.hooks or not self.plain or _is_plain(window.program):
            return window.batches
        return [whole]


class _Keeper(Observer):
    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self.parts: dict[Site, list[Tensor]] = defaultdict(list)

    def computed(self, call: Call, hooked: bool) -> None:
        if not hooked or call.site.holds == "choice":
            self._keep(call, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        if call.site.holds != "choice":
            self._keep(call, value)

    def deputy(self, units: Sequence[Unit]) -> "_Keeper":
        return _Keeper(self._names)

    def report(self) -> Mapping[Site, list[Tensor]]:
        return self.parts

    def absorb(self, report: Mapping[Site, list[Tensor]]) -> None:
        for site, parts in report.items():
            self.parts[site] += parts

    def _keep(self, call: Call, value: Tensor) -> None:
        if call.site.name in self._names:
            self.parts[call.site].append(HOST.take(value))


def _is_plain(program: Program) -> bool:
    """Whether it computes as the default reference does."""
    return all(
        unit.device.on_cpu
        and unit.experts_device.on_cpu
        and unit.dtype == torch.float32
        and unit.cache_format is None
        and all(binding.kernel.backend == "eager" for binding in unit.bindings.values())
        for unit in program.units.values()
    )


def default_reference(engine: Engine) -> LiveReference:
    """The same weights in float32 with `eager`, and without the hooks."""
    plain = reference_settings(engine.spec.n_blocks)
    return LiveReference("float32 with eager", Snapshot(engine, live=False), plain)


def open_reference(model: Model, reference: object) -> LiveReference | TraceReference:
    engine = engine_of(model)
    plain = reference_settings(engine.spec.n_blocks)
    if reference is None:
        return default_reference(engine)
    if isinstance(reference, Settings):
        return LiveReference("the given settings", Snapshot(engine, live=False), reference)
    if isinstance(reference, str | os.PathLike) and archive.is_ours(reference):
        reference = load_trace(reference)
    if isinstance(reference, Trace):
        return TraceReference(trace_record(reference))
    if isinstance(reference, str | os.PathLike):
        other, settings = load_reference(reference, model), plain
    elif isinstance(reference, Model):
        other, settings = reference, reference.settings
    else:
        raise LlmlabError(
            f"A {type(reference).__name__} cannot be a reference. Give Settings, a model from "
            "llmlab.load, a checkpoint's hub id or folder, or a trace."
        )
    name, source = other.name, Snapshot(engine_of(other), live=True)
    if 0 < source.spec.vocab_size - engine.spec.vocab_size <= _MOST_PADDING:
        _trim(source, engine.spec.vocab_size)
        name += f" (its first {engine.spec.vocab_size:,} logits)"
    if _structure(engine.spec) != _structure(source.spec):
        keys = differing_keys(engine.spec, source.spec, _structure)
        raise LlmlabError(
            f"{model.name} and {other.name} differ in their blocks, sites or sizes, so their "
            f"values cannot be compared{f': {keys}' * bool(keys)}. Give a reference with the same "
            "architecture."
        )
    return LiveReference(name, source, settings, other.tokenizer)


def _trim(source: Snapshot, size: int) -> None:
    """Leave out the logits from `size` on."""
    params = source.store.params
    head = {
        role: replace(param, part=(1, 0, size), shape=(size, *param.shape[1:]))
        if role.startswith("logits.")
        else param
        for role, param in params["head"].items()
    }
    source.spec, source.store.params = (
        replace(source.spec, vocab_size=size),
        {**params, "head": head},
    )


def _structure(spec: Spec) -> object:
    """How many experts a token takes is left out, since that is judged as a fault."""
    parts = [
        replace(part, router=replace(part.router, k=1)) if (part := b.experts) else b.feed_forward
        for b in spec.blocks
    ]
    spec = spec.with_blocks(feed_forward=parts)
    sites = Program(spec, reference_settings(spec.n_blocks)).sites
    return sites, {rotary.dims for rotary in spec.rotaries}
