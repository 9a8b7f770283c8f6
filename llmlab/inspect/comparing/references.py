"""What a model is compared with: a run that is made beside it, or a trace."""

import os
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.errors import LlmlabError
from llmlab.inspect import archive
from llmlab.inspect.judging.opcall import OpCall
from llmlab.inspect.records.record import batches_of
from llmlab.inspect.tracing.trace import Trace, load_trace, trace_record
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.architecture import positions
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec
from llmlab.models.architecture.steps import STEPS
from llmlab.models.engine.engine import Engine
from llmlab.models.engine.private import Snapshot, reference_settings
from llmlab.models.forward.cache import new_caches
from llmlab.models.load import load
from llmlab.models.model import Model, engine_of
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings
from llmlab.models.weights.residency import Key
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit

_MOST_PADDING = 128  # rows that a GGUF converter may have cut from a vocabulary


class LiveReference(Observer):
    """Runs one unit ahead of the model, and holds only that unit's weights and values."""

    def __init__(self, name: str, source: Snapshot, settings: Settings, limit: int) -> None:
        self.name, self.source, self.settings = name, source, settings
        self._program = Program(source.spec, settings)
        self._caches = new_caches(source.spec.n_blocks, limit)
        self._unit: Unit | None = None
        self._x: Tensor | None = None
        self._values: dict[str, Tensor] = {}
        self._held: dict[Key, Tensor] = {}
        self._attention: dict[str, object] = {}  # its options in the current unit
        self._step_value = 1.0  # the factor or cap of the current unit's step

    def start(self, batch: Batch) -> None:
        self._batch, self._unit, self._x = batch, None, None

    def value(self, site: Site) -> Tensor | None:
        """`None` where the reference has fused the site away."""
        if site.unit != self._unit:
            self._unit, self._held = site.unit, {}
            self._values = {} if self._x is None else {"transfer": self._x}
            cache = self._caches.get(site.unit)
            self._x = self.source.run_unit(
                self._program, site.unit, self._batch, self._x, cache, self, self._held
            )
        return self._values.get(site.local)

    def logits(self) -> Tensor | None:
        self._values, self._held = {}, {}
        return self._x

    def restate(self, call: OpCall, site: Site) -> OpCall:
        """The model's call, with the reference's weights, tables and options."""
        spec, unit = self.source.spec, self._program.units[site.unit]
        if call.op == "embedding":
            return replace(call, args=(self.source.rows(f"{site.module}.weight", call.args[0]),))
        if call.op == "attention":
            return replace(call, options=self._attention)
        options = unit.bindings[call.op].options if call.op in unit.bindings else call.options
        args = list(call.args)
        if call.op == "rope":
            rotary = spec.rotary_of(int(site.unit))
            assert rotary is not None
            args[1:] = positions.rotary_tables(rotary, self._batch.positions)
        elif call.op in STEPS:
            args[1] = self._step_value
        elif call.op in ("linear", "rms_norm", "layer_norm"):
            args[1] = self._weight(site, "weight")
            if call.op != "rms_norm":
                args[2] = self._weight(site, "bias")
            if call.op != "linear":
                args[-1] = spec.eps
        return replace(call, args=tuple(args), options=options)

    def _weight(self, site: Site, kind: str) -> Tensor | None:
        """In float32, whatever the dtype in which the reference runs."""
        param = self.source.store.params[site.unit].get(f"{site.module}.{kind}")
        if param is None:
            return None
        key = Key(param, HOST, torch.float32)
        return self._held[key] if key in self._held else self.source.weight(key)

    # It observes its own run.

    def computed(self, call: Call, hooked: bool) -> None:
        self._values[call.site.local] = call.output
        if call.site.op in STEPS:
            self._step_value = call.args[1]
        if call.site.local == "attn.z":
            self._attention = {
                name: value.cpu() if isinstance(value, Tensor) else value
                for name, value in call.options.items()
            }

    def replaced(self, call: Call, value: Tensor) -> None:
        self._values[call.site.local] = value


class TraceReference:
    """The sites that a trace kept. The model is fed the trace's tokens."""

    def __init__(self, trace: TraceRecord) -> None:
        self.name, self._steps = f"a trace of {trace.name}", trace.steps
        if not self._steps[0].kept:
            raise LlmlabError(
                "This trace kept no values, so there is nothing to compare with. Trace again with "
                'keep=["*.resid_post", "logits"].'
            )

    def batches(self, first: Batch, max_new_tokens: int, spec: Spec) -> list[Batch]:
        if first.ids.shape != self._steps[0].ids.shape or (first.ids != self._steps[0].ids).any():
            raise LlmlabError(
                "This trace was made from other tokens. Give its prompt, which is `trace.prompt`, "
                "to a model with the same tokenizer."
            )
        return [first, *batches_of(self._steps[:max_new_tokens], spec)[1:]]

    def start(self, batch: Batch) -> None:
        self._kept, self._repeated = self._steps[batch.step].kept, batch.repeated

    def value(self, site: Site) -> Tensor | None:
        return self._value(site.name)

    def logits(self) -> Tensor | None:
        return self._value("logits")

    def _value(self, name: str) -> Tensor | None:
        """A trace has only a step's own tokens, so those that it ran again are unknown: NaN."""
        value = self._kept.get(name)
        if value is None or not self._repeated:
            return value
        return functional.pad(value, (0, 0, self._repeated, 0), value=torch.nan)


def default_reference(engine: Engine, limit: int) -> LiveReference:
    """The same weights in float32 with `eager`, and without the hooks."""
    plain = reference_settings(engine.spec.n_blocks)
    return LiveReference("float32 with eager", Snapshot(engine, live=False), plain, limit)


def open_reference(model: Model, reference: object, limit: int) -> LiveReference | TraceReference:
    """`limit` is the most tokens that a cache must hold, or 0 for none."""
    engine = engine_of(model)
    plain = reference_settings(engine.spec.n_blocks)
    if reference is None:
        return default_reference(engine, limit)
    if isinstance(reference, Settings):
        return LiveReference("the given settings", Snapshot(engine, live=False), reference, limit)
    if isinstance(reference, str | os.PathLike) and archive.is_ours(reference):
        reference = load_trace(reference)
    if isinstance(reference, Trace):
        return TraceReference(trace_record(reference))
    if isinstance(reference, str | os.PathLike):
        other, settings = load(reference, dtype="float32", placement="disk"), plain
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
        raise LlmlabError(
            f"{model.name} and {other.name} differ in their blocks, sites or sizes, so their "
            "values cannot be compared. Give a reference with the same architecture."
        )
    return LiveReference(name, source, settings, limit)


def _trim(source: Snapshot, size: int) -> None:
    """Leave out the logits from `size` on."""
    params = source.store.params
    head = {
        role: replace(param, part=(1, 0, size)) if role.startswith("logits.") else param
        for role, param in params["head"].items()
    }
    source.spec, source.store.params = (
        replace(source.spec, vocab_size=size),
        {**params, "head": head},
    )


def _structure(spec: Spec) -> object:
    return Program(spec, reference_settings(spec.n_blocks)).sites, spec.rotary and spec.rotary.dims
