"""The search behind `repair`. A candidate is a set of edits, each to one unit."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from llmlab.errors import KernelError, LlmlabError, NodeError, OutOfMemoryError, UnsupportedError
from llmlab.inspect.judging.fault import Fault, unit_of
from llmlab.inspect.records.repair import Change
from llmlab.inspect.repairing.proof import Proof
from llmlab.inspect.reruns import Trials
from llmlab.kernels import registry
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.engine.engine import Engine
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.program import Program, ops_of_unit
from llmlab.models.program.settings import Settings
from llmlab.placement.units import Unit, selector_for
from llmlab.progress import Tick

_DTYPE, _QUANTIZE, _CACHE = "dtype", "quantize", "cast_cache"
# Never to float16, which would trade this fault for an overflow on some other prompt.
_WIDER = {"bfloat16": ("float16",), "float32": ("float16", "bfloat16")}


class Edit(NamedTuple):
    unit: Unit
    what: str  # an op, "dtype", or the call that is taken back
    value: str


Edits = frozenset[Edit]


class Search:
    def __init__(self, engine: Engine, trials: Trials, max_kl: float, tick: Tick) -> None:
        self.base = engine.settings
        self.obstacle: LlmlabError | None = None  # why the latest refused candidate was refused
        self._engine, self._trials, self._max_kl, self._tick = engine, [trials], max_kl, tick
        self._units = list(self.base.dtypes)
        self._base_bytes = self._bytes(Program(engine.spec, self.base))
        self.tried: dict[Edits, float] = {}
        self._faults: dict[Edit, Fault] = {}  # by the choice of kernel that is to blame

    def run(self, prove: Callable[[Settings], Proof]) -> tuple[Edits, Proof] | None:
        """The first candidate that works, pruned, with its proof.

        A proof that fails gives more tokens on which every candidate must be finite, or kernels
        that none may use.
        """
        while True:
            found = next((edits for edits in self._candidates() if self._works(edits)), None)
            if found is None:
                return None
            edits = self._pruned(found)
            proof = prove(self.settings(edits))
            self.rule_out(proof.faults)
            if not proof.finite:
                self._trials.append(Trials(Snapshot(self._engine, live=True), proof.batches, None))
                self.tried = {each: kl for each, kl in self.tried.items() if kl > self._max_kl}
                self.tried[edits] = math.inf
            elif not self.faults_in(edits):
                return edits, proof

    def rule_out(self, faults: Iterable[Fault]) -> None:
        """No result may run a kernel in a unit where it was at fault, however small the KL."""
        for fault in faults:
            if fault.cause in ("kernel", "transfer"):
                edit = Edit(unit_of(fault), str(fault.op), str(fault.backend))
                self._faults.setdefault(edit, fault)

    def faults_in(self, edits: Edits) -> list[Fault]:
        """Those of the known faults whose kernels a candidate still runs."""
        if not self._faults:
            return []
        try:
            units = Program(self._engine.spec, self.settings(edits)).units
        except UnsupportedError:  # it runs nothing, and its KL is infinite
            return []
        return [
            fault
            for (unit, op, backend), fault in self._faults.items()
            if op in units[unit].bindings and units[unit].bindings[op].kernel.backend == backend
        ]

    def kl(self, edits: Edits) -> float:
        if edits not in self.tried:
            self._tick("; ".join(map(repr, self.changes(edits))) or "as it is")
            self.tried[edits] = self._try(self.settings(edits))
        return self.tried[edits]

    def settings(self, edits: Edits) -> Settings:
        settings = self.base
        for change in self.changes(edits):
            if change.dtype:
                settings = settings.with_dtype(change.dtype, change.blocks)
            elif change.undoes == _QUANTIZE:
                settings = settings.with_format(None, change.blocks)
            elif change.undoes == _CACHE:
                settings = settings.with_cache(None, change.blocks)
            else:
                backend = str(change.backend)
                settings = settings.with_kernels(backend, op=change.op, blocks=change.blocks)
        return settings

    def changes(self, edits: Edits) -> list[Change]:
        """Kernels come before casts, which the kernel that they replace might refuse."""
        changes = []
        for group in reversed(self._groups(edits)):
            blocks, (_, what, value) = selector_for(edit.unit for edit in group), group[0]
            if what == _DTYPE:
                changes.append(Change(blocks=blocks, dtype=value))
            elif what in (_QUANTIZE, _CACHE):
                changes.append(Change(blocks=blocks, undoes=what))
            else:
                changes.append(Change(blocks=blocks, op=what, backend=value))
        return changes

    def extra_bytes(self, edits: Edits) -> int:
        dtypes = self.settings(edits).with_kernels(registry.AUTO)
        return self._bytes(Program(self._engine.spec, dtypes)) - self._base_bytes

    def _candidates(self) -> Iterator[Edits]:
        """Cheapest first: no change, one op's kernel, all kernels, then the rest by bytes."""
        yield frozenset()
        # PyTorch's own kernels come first, so that a repair reads the same on every machine.
        plain = self.base.with_kernels("eager")
        targets = (plain.with_kernels("sdpa"), plain, self.base.with_kernels(registry.AUTO))
        swaps = [self._swaps(target) for target in targets]
        for edits in swaps:
            yield from map(frozenset, self._groups(edits))
        yield from swaps
        # Casts are tried on top of sound kernels. Pruning takes back the swaps that do not matter.
        kernels = min(swaps, key=lambda edits: (len(self.faults_in(edits)), self.kl(edits)))
        casts = self._casts()
        yield from (kernels | edits for edits in casts)
        undone = frozenset(self._undo(_QUANTIZE, self._units) + self._undo(_CACHE, self._units))
        yield from [kernels | undone] * bool(undone)
        everything = undone.union(self._cast("float32", self._units))
        yield from (edits | everything for edits in swaps)

    def _swaps(self, target: Settings) -> Edits:
        """The edits that give every op the kernel that it has in `target`."""
        spec = self._engine.spec
        now = Program(spec, self.base)
        try:
            then = Program(spec, target)
        except UnsupportedError:
            return frozenset()
        edits = set()
        for unit in self._units:
            ours, theirs = now.units[unit].bindings, then.units[unit].bindings
            for op in ops_of_unit(spec, unit):
                # An op that does not run yet may start to: a cast brings a copy.
                current = ours[op].kernel.backend if op in ours else self.base.kernels[op][unit]
                wanted = theirs[op].kernel.backend if op in theirs else "eager"
                if current not in (wanted, registry.AUTO):
                    edits.add(Edit(unit, op, wanted))
        return frozenset(edits)

    def _cast(self, dtype: str, units: Iterable[Unit]) -> list[Edit]:
        return [Edit(u, _DTYPE, dtype) for u in units if self.base.dtypes[u] in _WIDER[dtype]]

    def _undo(self, call: str, units: Iterable[Unit]) -> list[Edit]:
        formats = self.base.formats if call == _QUANTIZE else self.base.caches
        return [Edit(unit, call, "") for unit in units if formats[unit]]

    def _casts(self) -> list[Edits]:
        """More bits for each unit alone, and for every unit from it onward."""
        costs: dict[Edits, tuple[int, int]] = {}
        ways = [partial(self._cast, dtype) for dtype in _WIDER]
        for widened in (*ways, partial(self._undo, _CACHE), partial(self._undo, _QUANTIZE)):
            for index, unit in enumerate(self._units):
                for units in ([unit], self._units[index:]):
                    if edits := frozenset(widened(units)):
                        try:
                            costs[edits] = self.extra_bytes(edits), len(edits)
                        except UnsupportedError as error:
                            self.obstacle = error.with_traceback(None)
        return sorted(costs, key=costs.__getitem__)

    def _pruned(self, edits: Edits) -> Edits:
        """Drops whole changes, then halves of them, down to single edits, until none can go."""
        while True:
            before = edits
            pending = self._groups(edits)
            while pending:
                part = pending.pop(0)
                if self._works(edits.difference(part)):
                    edits = edits.difference(part)
                elif len(part) > 1:  # the later half first: the head costs the most
                    pending[:0] = [part[len(part) // 2 :], part[: len(part) // 2]]
            if edits == before:
                return edits

    def _groups(self, edits: Edits) -> list[list[Edit]]:
        """The edits that one call makes, in model order. Kernels come last."""
        order = [_QUANTIZE, _CACHE, _DTYPE, *KERNEL_OPS]
        groups: dict[tuple[int, str], list[Edit]] = {}
        for edit in sorted(edits, key=lambda edit: self._units.index(edit.unit)):
            groups.setdefault((order.index(edit.what), edit.value), []).append(edit)
        return [groups[key] for key in sorted(groups)]

    def _works(self, edits: Edits) -> bool:
        return not self.faults_in(edits) and self.kl(edits) <= self._max_kl

    def _try(self, settings: Settings) -> float:
        """Infinite if the settings cannot be applied, or do not run."""
        engine = self._engine
        with engine.locked():
            try:
                program = Program(engine.spec, settings)
                engine.check_room(program)
                for hook in engine.hooks:
                    hook.selection.require(program)
            except LlmlabError as error:
                if isinstance(error, NodeError) and not isinstance(error, OutOfMemoryError):
                    raise  # it says nothing of these settings
                self.obstacle = error.with_traceback(None)
                return math.inf
            try:
                kl = self._trials[0].kl(settings)
                more = (each.kl(settings) for each in self._trials[1:] if kl <= self._max_kl)
                return math.inf if math.inf in more else kl
            except (KernelError, OutOfMemoryError, UnsupportedError) as error:
                if isinstance(error, OutOfMemoryError) and settings == self.base:
                    raise  # an infinite KL would say that the model is broken
                self.obstacle = LlmlabError(str(error))
                return math.inf

    def _bytes(self, program: Program) -> int:
        return sum(key.nbytes for key in self._engine.residency.keys_anywhere(program))
