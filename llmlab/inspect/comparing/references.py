"""What a model is compared with: a run that is made beside it, or a trace."""

import os
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.errors import LlmlabError
from llmlab.inspect import archive
from llmlab.inspect.records.record import batches_of
from llmlab.inspect.tracing.trace import Trace, load_trace, trace_record
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.kernels import positions
from llmlab.kernels.contract.call import OpCall
from llmlab.models.architecture.outline import Node
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec
from llmlab.models.engine.engine import Engine
from llmlab.models.engine.private import Snapshot, reference_settings
from llmlab.models.forward.state import new_states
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
        self._states = new_states(source.spec, limit)
        self._unit: Unit | None = None
        self._x: Tensor | None = None
        self._values: dict[str, Tensor] = {}
        self._held: dict[Key, Tensor] = {}

    def start(self, batch: Batch) -> None:
        self._batch, self._unit, self._x = batch, None, None

    def value(self, site: Site) -> Tensor | None:
        """`None` where the reference has fused the site away."""
        if site.unit != self._unit:
            self._unit, self._held = site.unit, {}
            self._values = {} if self._x is None else {"transfer": self._x}
            self._x = self.source.run(
                self._program, [site.unit], self._batch, self._x, self._states, self, self._held
            )
        return self._values.get(site.local)

    def logits(self) -> Tensor | None:
        self._values, self._held = {}, {}
        return self._x

    def node(self, site: Site) -> Node | None:
        """How the reference computes a site. A transfer has no node."""
        return self._program.units[site.unit].outline.nodes.get(site.local)

    def restate(self, call: OpCall, site: Site) -> OpCall:
        """The model's call, with the reference's weights, numbers, tables and options.

        Those are in float32, whatever the dtype in which the reference runs.
        """
        node = self.node(site)
        if node is None or call.op != node.op.name:  # a softmax on its own has none of those
            return call
        args = dict(zip(node.op.arguments, call.args, strict=True)) | dict(node.numbers)
        if node.index:
            args["rows"] = self.source.rows(
                node.weights["weight"], getattr(self._batch, node.index)
            )
        else:
            args |= {name: self._weight(site, role) for name, role in node.weights.items()}
        if node.rotary:
            args["cos"], args["sin"] = positions.rotary_tables(node.rotary, self._batch.positions)
        options = dict(self._program.units[site.unit].options[site.local])
        if call.op == "attention":
            options |= {"padding": self._batch.padding, "slopes": node.slopes()}
        return replace(call, args=tuple(args.values()), options=options)

    def _weight(self, site: Site, role: str) -> Tensor | None:
        param = self.source.store.params[site.unit].get(role)
        if param is None:
            return None
        key = Key(param, HOST, torch.float32)
        return self._held[key] if key in self._held else self.source.weight(key)

    # It observes its own run.

    def computed(self, call: Call, hooked: bool) -> None:
        self._values[call.site.local] = call.output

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
    sites = Program(spec, reference_settings(spec.n_blocks)).sites
    return sites, {rotary.dims for rotary in spec.rotaries}
