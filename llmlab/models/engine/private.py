"""Runs a model's units under settings of their own, and leaves the live model as it is."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from llmlab.kernels.formats.packed import Weight
from llmlab.kernels.modes import plain_torch
from llmlab.models.engine.engine import Engine
from llmlab.models.engine.relay import Leg, Relay, Remote, arrived
from llmlab.models.engine.room import check_room
from llmlab.models.engine.stage import Stage
from llmlab.models.forward.dispatch import Pass
from llmlab.models.forward.stage import run_stage
from llmlab.models.forward.state import State, new_states
from llmlab.models.program.events import Batch, Observer
from llmlab.models.program.hooks import hooks_by_site, hooks_within
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.program.settings import Settings, default_settings
from llmlab.models.weights.experts import gathered
from llmlab.models.weights.feed import Chosen, WeightFeed
from llmlab.models.weights.residency import Key
from llmlab.nodes import here
from llmlab.nodes.link import Link
from llmlab.nodes.travel import Contents, Twinned
from llmlab.placement.memory import HOST, reporting_no_memory
from llmlab.placement.units import Unit

T = TypeVar("T")


def reference_settings(n_blocks: int) -> Settings:
    """float32 and `eager`, on the CPU."""
    return default_settings(n_blocks, torch.float32).with_kernels("eager")


class Held(dict[Key, Tensor], Twinned):
    """The weights that private runs have read, for the next. On a Ray node, its twin has them."""

    def twin_contents(self) -> Contents:
        return {}


class Snapshot:
    """A model's weights and hooks as they are now. It holds no tensor of the live model.

    With `live`, it runs the model's hooks, and borrows weights that are already on their device.
    Without, it is the checkpoint and what `model.weights` has set, read afresh.

    A unit runs on the machine that has its device. One on the CPU runs on that of the Ray node
    which `beside` has for it, if any, so that a reference reads its weights where the model does.
    """

    def __init__(self, engine: Engine, *, live: bool) -> None:
        engine.require_open()
        self.spec, self.store = engine.spec, copy.copy(engine.store)
        self.hooks = list(engine.hooks) if live else []
        self._on_disk = engine.program.reads_disk
        self._stage = weakref.ref(engine.stage) if live else _nothing
        self._tenancy = engine.remote.tenancy
        self.beside: Mapping[Unit, str] = {}

    def stay_beside(self, program: Program) -> None:
        self.beside = {name: unit.device.node for name, unit in program.units.items()}

    def node_of(self, unit: UnitProgram) -> str:
        on_cpu = unit.device.compute == unit.experts_device.compute == HOST
        return self.beside.get(unit.unit, "") if on_cpu else unit.device.node

    def link_to(self, node: str) -> Link:
        return self._tenancy.link(node)

    def sent(self, link: Link, program: Program, units: Sequence[Unit]) -> Self:
        """What a node must be given in place of this, to work on these units."""
        self.store.checkpoint.prove(link, units)
        own = copy.copy(self)
        own.hooks, own.beside = hooks_within(self.hooks, program, units), {}
        return own

    def at(self, program: Program, unit: Unit, fn: Callable[..., T], *args: Any) -> T:
        """`fn(snapshot, unit's program, *args)`, on the machine where the unit runs."""
        node = "" if here.name else self.node_of(program.units[unit])
        if not node:
            return fn(self, program.units[unit], *args)
        link = self.link_to(node)
        own = self.sent(link, program, [unit])
        return link.call(partial(own.at, program, unit, fn, *args))

    def _portable_(self) -> tuple[Any, ...]:
        contents = {name: x for name, x in vars(self).items() if name not in ("_stage", "_tenancy")}
        return _on_node, (type(self), contents, self._stage())

    def weight(self, key: Key) -> Tensor:
        resident = self._resident(key)
        return self.store.load(*key) if resident is None else resident

    def experts(self, key: Key, numbers: Iterable[int]) -> Tensor:
        """A routed weight, of which only these experts are sure to be read. Others may be zeros."""
        if (resident := self._resident(key)) is not None:
            return resident
        with self._mapping():
            source = partial(self.store.expert, key.param)
            return gathered(source, numbers, key.param.held_shape, key.memory, key.dtype)

    def rows(self, role: str, ids: Tensor, unit: UnitProgram | None = None) -> Tensor:
        """Rows of an embedding table, as they are stored, or else in the format that `unit` has."""
        param = (self.store.params["embed"] if unit is None else self.store.held(unit))[role]
        with self._mapping():
            return self.store.rows(param, ids)

    def run(
        self,
        program: Program,
        units: Sequence[Unit],
        batch: Batch,
        x: Tensor | None,
        states: Mapping[Unit, State],
        observer: Observer | None = None,
        held: Held | None = None,
    ) -> Tensor:
        """Some units' part of a pass. Each weight is dropped after use, unless `held` keeps it.

        Of a routed weight only the chosen experts are read, and `held` does not keep those.
        """

        def run_here(units: Sequence[Unit], x: Tensor | None) -> Tensor:
            return self.run_here(program, units, batch, x, states, observer, held)

        def prepare(leg: Leg) -> tuple[Link, Remote]:
            link = self.link_to(leg.node)
            own = self.sent(link, program, leg.units)
            return link, partial(own._run_on_node, program, batch, held)

        if here.name:
            return run_here(units, arrived(x, program, units[0]))
        places = {unit: self.node_of(program.units[unit]) for unit in units}
        return Relay(program, batch, states, observer, run_here, prepare).run(places, x)

    def _run_on_node(
        self,
        program: Program,
        batch: Batch,
        held: Held | None,
        units: Sequence[Unit],
        x: Tensor | None,
        states: Mapping[Unit, State],
        observer: Observer | None,
        start: Callable[[], None],
    ) -> Tensor:
        start()
        return self.run(program, units, batch, x, states, observer, held)

    def run_here(
        self,
        program: Program,
        units: Sequence[Unit],
        batch: Batch,
        x: Tensor | None,
        states: Mapping[Unit, State],
        observer: Observer | None,
        held: Held | None,
    ) -> Tensor:
        """`run`, for units that are in this process."""
        rows, tokens = batch.ids.shape
        check_room((program.units[unit] for unit in units), rows, tokens, batch.past)
        hooks, feed = hooks_by_site(self.hooks, program, strict=False), _Feed(self, held)
        whole = Pass(self.spec, program, batch, feed, states, hooks, frozenset(), observer)
        try:
            with plain_torch(), reporting_no_memory(f"step {batch.step}", "Use fewer tokens."):
                return run_stage(whole, units, x)
        except BaseException:
            if stage := self._stage():
                with stage.locked():
                    stage.discard_altered_weights()
            raise

    def forward(
        self,
        program: Program,
        batch: Batch,
        states: Mapping[Unit, State],
        observer: Observer | None = None,
    ) -> Tensor:
        """A whole pass, with one weight in memory at a time."""
        if observer is not None:
            observer.begin(program, batch)
        return self.run(program, list(program.units), batch, None, states, observer)

    def run_steps(
        self,
        program: Program,
        unit: Unit,
        batches: Sequence[Batch],
        inputs: Sequence[Tensor],
        observer: Observer | None = None,
    ) -> list[Tensor]:
        """One unit's part of every pass of a run whose tokens are known. `embed` has no inputs.

        The observer sees only the last pass.
        """
        last, several = batches[-1], len(batches) > 1
        states = new_states(self.spec, several * (last.past + last.ids.shape[1]), [unit])
        held = Held() if several else None
        outputs = []
        for step, batch in enumerate(batches):
            x, seen_by = inputs[step] if inputs else None, observer if batch is last else None
            outputs.append(self.run(program, [unit], batch, x, states, seen_by, held))
        return outputs

    def _resident(self, key: Key) -> Tensor | None:
        stage = self._stage()
        if stage is None or stage.store.overlay is not self.store.overlay:
            return None
        return stage.residency.tensors.get(key)

    @contextmanager
    def _mapping(self) -> Iterator[None]:
        self.store.verify()
        yield
        if not self._on_disk:  # only such a model keeps its files mapped
            self.store.unmap()


def _nothing() -> Stage | None:
    return None


def _on_node(kind: type[Snapshot], contents: Contents, stage: Stage | None) -> Snapshot:
    snapshot = kind.__new__(kind)
    vars(snapshot).update(contents, _stage=_nothing if stage is None else weakref.ref(stage))
    return snapshot


class _Feed(WeightFeed):
    """Fetches a weight when its op asks for it, straight to the device that computes."""

    def __init__(self, source: Snapshot, held: Held | None) -> None:
        self._source, self._held = source, held

    def enter(self, unit: UnitProgram) -> None:
        pass

    def get(self, unit: UnitProgram, role: str) -> Weight | None:
        param = self._source.store.held(unit).get(role)
        if param is None:
            return None
        key, held = Key.of(param, unit.device_of(param).compute, unit.dtype), self._held
        if held is None:
            return param.weight(self._source.weight(key), unit.dtype)
        if key not in held:
            held[key] = self._source.weight(key)
        return param.weight(held[key], unit.dtype)

    def experts(self, unit: UnitProgram, role: str, chosen: Chosen) -> Weight | None:
        param = self._source.store.held(unit).get(role)
        if param is None:
            return None
        key = Key.of(param, unit.experts_device.compute, unit.dtype)
        return param.weight(self._source.experts(key, chosen()), unit.dtype)

    def rows(self, unit: UnitProgram, role: str, ids: Tensor) -> Tensor:
        return unit.device.compute.take(self._source.rows(role, ids, unit), unit.dtype)
