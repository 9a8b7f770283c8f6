"""Runs a model's units under settings of their own, and leaves the live model as it is."""

import copy
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from llmlab.kernels.modes import plain_torch
from llmlab.models.architecture import decoder
from llmlab.models.engine.engine import Engine
from llmlab.models.forward.cache import BlockCache
from llmlab.models.forward.dispatch import Pass
from llmlab.models.program.events import Batch, Observer
from llmlab.models.program.hooks import hooks_by_site
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.program.settings import Settings, default_settings
from llmlab.models.weights.feed import WeightFeed
from llmlab.models.weights.residency import Key
from llmlab.placement.units import Unit


def reference_settings(n_blocks: int) -> Settings:
    """float32 and `eager`, on the CPU."""
    return default_settings(n_blocks, torch.float32).with_kernels("eager")


class Snapshot:
    """A model's weights and hooks as they are now. It holds no tensor of the live model.

    With `live`, it runs the model's hooks, and borrows weights that are already on their device.
    Without, it is the checkpoint and what `model.weights` has set, read afresh.
    """

    def __init__(self, engine: Engine, *, live: bool) -> None:
        self.spec, self.store = engine.spec, copy.copy(engine.store)
        self.hooks = list(engine.hooks) if live else []
        self._on_disk = engine.program.reads_disk
        self._engine = weakref.ref(engine) if live else lambda: None

    def weight(self, key: Key) -> Tensor:
        engine = self._engine()
        if engine is not None and engine.store.overlay is self.store.overlay:
            resident = engine.residency.tensors.get(key)
            if resident is not None:
                return resident
        return self.store.load(*key)

    def rows(self, role: str, ids: Tensor) -> Tensor:
        """Rows of an embedding table, as they are stored."""
        self.store.verify()
        rows = self.store.rows(self.store.params["embed"][role], ids)
        if not self._on_disk:  # only such a model keeps its files mapped
            self.store.unmap()
        return rows

    def run_unit(
        self,
        program: Program,
        unit: Unit,
        batch: Batch,
        x: Tensor | None,
        cache: BlockCache | None,
        observer: Observer | None = None,
        held: dict[Key, Tensor] | None = None,
    ) -> Tensor:
        """One unit's part of a pass. Weights are dropped after use, unless `held` keeps them."""
        hooks = hooks_by_site(self.hooks, program, strict=False)
        whole = Pass(self.spec, program, batch, _Feed(self, held), hooks, frozenset(), observer)
        try:
            with plain_torch():
                p = whole.enter(unit)
                if x is None:
                    return decoder.embed(p)
                return decoder.head(p, x) if unit == "head" else decoder.block(p, x, cache)
        except BaseException:
            if engine := self._engine():
                with engine.locked():
                    engine.discard_altered_weights()
            raise

    def run_steps(
        self, program: Program, unit: Unit, batches: Sequence[Batch], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """One unit's part of every pass of a run whose tokens are known. `embed` has no inputs."""
        several = len(batches) > 1
        cache = BlockCache(batches[-1].past + batches[-1].ids.shape[1]) if several else None
        held: dict[Key, Tensor] | None = {} if several else None
        return [
            self.run_unit(program, unit, batch, inputs[i] if inputs else None, cache, held=held)
            for i, batch in enumerate(batches)
        ]

    def forward(
        self,
        program: Program,
        batch: Batch,
        caches: Mapping[Unit, BlockCache],
        observer: Observer | None = None,
    ) -> Tensor:
        """A whole pass, with one weight in memory at a time."""
        if observer is not None:
            observer.begin(program, batch)
        x = None
        for unit in program.units:
            x = self.run_unit(program, unit, batch, x, caches.get(unit), observer)
        assert x is not None
        return x


class _Feed(WeightFeed):
    """Fetches a weight when its op asks for it, straight to the device that computes."""

    def __init__(self, source: Snapshot, held: dict[Key, Tensor] | None) -> None:
        self._source, self._held = source, held

    def enter(self, unit: UnitProgram) -> None:
        pass

    def get(self, unit: UnitProgram, role: str) -> Tensor | None:
        param = self._source.store.params[unit.unit].get(role)
        if param is None:
            return None
        key, held = Key(param, unit.device.compute, unit.dtype), self._held
        if held is None:
            return self._source.weight(key)
        if key not in held:
            held[key] = self._source.weight(key)
        return held[key]

    def rows(self, unit: UnitProgram, role: str, ids: Tensor) -> Tensor:
        return unit.device.compute.take(self._source.rows(role, ids), unit.dtype)
