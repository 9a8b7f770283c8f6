"""A live model's state. Passes and changes take one lock, so a change lands between two passes."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.kernels import registry
from llmlab.models.architecture.spec import Spec
from llmlab.models.engine.relay import Relay
from llmlab.models.engine.remote_stages import RemoteStages
from llmlab.models.engine.stage import Job, Stage
from llmlab.models.forward.state import State, new_states
from llmlab.models.program.events import Batch, Observer
from llmlab.models.program.hooks import Hook, Selection
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.program.settings import Settings, mixtures_of
from llmlab.models.weights.packing import stored_formats
from llmlab.models.weights.store import WeightStore
from llmlab.nodes.travel import recall
from llmlab.placement.memory import Memory
from llmlab.placement.parts import experts_name, selector_with_parts
from llmlab.placement.placement import nodes_of, with_mixtures
from llmlab.placement.units import Unit
from llmlab.sizes import format_size


@dataclass(frozen=True, repr=False)
class Move:
    """The units that changed device, the bytes of their weights and caches, and the time taken.

    Experts that did not just go along with their block are in `units` too, as `"5.experts"`.
    """

    units: list[Unit]
    bytes: int
    seconds: float

    def __repr__(self) -> str:
        if not self.units:
            return "Nothing moved"
        what = selector_with_parts(self.units)
        return f"Moved {what}: {format_size(self.bytes)} in {self.seconds:.2f} s"


class Engine:
    def __init__(self, spec: Spec, store: WeightStore, settings: Settings) -> None:
        spec = replace(spec, stored_formats=stored_formats(store.params))
        self.spec, self.store = spec, store
        self.hooks: list[Hook] = []
        self.stage = Stage(spec, store)
        self.residency, self.locked = self.stage.residency, self.stage.locked
        self.remote = RemoteStages(self.stage)
        self.listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._states: weakref.WeakKeyDictionary[State, Unit] = weakref.WeakKeyDictionary()
        self._passes = 0  # more than one when a hook runs the model
        try:
            program = self._program_for(settings)
            with self.locked(), self.remote.changing(None, program, store.overlay):
                self.stage.adopt(program, {})
        except BaseException:
            self.remote.tenancy.end()  # a notebook holds on to the traceback
            raise

    @property
    def settings(self) -> Settings:
        return self.last_program.settings

    @property
    def program(self) -> Program:
        if self.last_program.revision != registry.revision() and not self.remote.tenancy.ended:
            with self.locked():
                self.stage.program = Program(self.spec, self.settings)
                self.stage.forget_weights()
        return self.last_program

    @property
    def last_program(self) -> Program:
        """The program as it was last built, even if a kernel has been registered again since."""
        assert self.stage.program is not None
        return self.stage.program

    @property
    def used_nodes(self) -> bool:
        """Whether any unit is, or has been, on a Ray node."""
        return bool(self.remote.tenancy.names)

    def require_open(self) -> None:
        self.remote.tenancy.require_open()

    def close(self) -> None:
        with self.locked():
            self.remote.close()
            self.stage.empty()

    def new_states(self, limit: int) -> dict[Unit, State]:
        """A run's caches. They follow their blocks for as long as the run keeps them."""
        states = new_states(self.spec, limit)
        with self.locked():
            self._states.update({state: block for block, state in states.items()})
        return states

    def cache_bytes(self) -> Counter[Unit]:
        total: Counter[Unit] = Counter()
        with self.locked():
            for state, block in list(self._states.items()):
                total[block] += state.nbytes
        return total

    def weight_bytes(self, units: Iterable[UnitProgram]) -> dict[Unit, int]:
        """A tensor that several of the units share counts for the first."""
        seen: set[object] = set()
        sizes = {}
        for unit in units:
            params = self.store.held(unit).values()
            own = {(p, unit.device_of(p).home, p.held_dtype(unit.dtype)) for p in params}
            sizes[unit.unit] = sum(p.nbytes(dtype) for p, _, dtype in own - seen)
            seen |= own
        return sizes

    def expert_bytes(self, unit: UnitProgram) -> int:
        """The share of its `weight_bytes` that is on its experts' device."""
        routed = (param for param in self.store.held(unit).values() if param.routed)
        return sum(param.nbytes(unit.dtype) for param in routed)

    def held(self) -> Counter[Memory]:
        """The bytes of weights in each memory."""
        total: Counter[Memory] = Counter()
        program = self.last_program
        elsewhere = self.residency.keys_anywhere(program) if program.nodes else []
        for key in (*self.residency.tensors, *(key for key in elsewhere if key.memory.node)):
            total[key.memory] += key.nbytes
        return total

    def check_room(self, program: Program) -> None:
        """Raise unless the weights would fit under this program."""
        self.stage.check_room(program)
        self.remote.check_room(program)

    def forward(
        self,
        batch: Batch,
        states: Mapping[Unit, State],
        observer: Observer | None = None,
        selection: Selection | None = None,
        *,
        last_only: bool = False,
    ) -> Tensor:
        """One pass. `selection` holds the sites that the observer counts on.

        With `last_only`, the logits of all tokens but the last may be left out.
        """
        with self.locked():
            self.require_open()
            program, hooks = self.program, list(self.hooks)
            selections = [hook.selection for hook in hooks] + ([selection] if selection else [])
            named = frozenset(name for each in selections for name in each.named)
            job = Job(program, self.store.overlay, batch, hooks, named, last_only)

            def begin() -> None:
                if observer is not None:
                    observer.begin(program, batch)

            self._passes += 1
            try:
                with self.stage.running(job) as run:
                    if not program.nodes:
                        for state in states.values() if self.used_nodes else ():
                            recall(state)
                        return run(list(program.units), None, states, observer, begin)
                    begin()
                    relay = Relay(
                        *(program, batch, states, observer),
                        run_here=lambda units, x: run(units, x, states, observer, None),
                        prepare=partial(self.remote.prepare, job),
                    )
                    return relay.run({name: u.device.node for name, u in program.units.items()})
            finally:
                self._passes -= 1

    def change(self, update: Callable[[Settings], Settings]) -> Move:
        """Go to the settings that `update` makes of the current ones, all or nothing."""
        with self.locked():
            self.require_open()
            start, old = time.perf_counter(), self.last_program
            new = self._program_for(update(old.settings))
            for hook in self.hooks:
                try:
                    hook.selection.require(new)
                except LlmlabError as error:
                    raise LlmlabError(
                        f"A hook needs a site that this change would take away. Leave the hook's "
                        f"`with` block first. After the change: {error}"
                    ) from None
            moved, n_bytes = self._moving(old, new)
            # A hook's change takes effect at the next pass, and the caches follow then.
            states = {} if self._passes else dict(self._states)
            self.remote.withdraw(states, new)
            with self.remote.changing(old, new, self.store.overlay):
                self.stage.adopt(
                    new, {s: u for s, u in states.items() if new.units[u].device.is_here}
                )
            self.remote.deliver(states, new)
            move = Move(moved, n_bytes, time.perf_counter() - start)
        self._notify()
        return move

    def set_weight(self, name: str, tensor: Tensor | None) -> None:
        """Overlay a checkpoint tensor, or with `None` go back to the checkpoint's."""
        with self.locked():
            self.require_open()
            program, overlay = self.last_program, self.store.overlay.edited(name, tensor)
            with self.remote.changing(program, program, overlay):
                self.stage.set_overlay(overlay)
        self._notify()

    def _program_for(self, settings: Settings) -> Program:
        """Settings that were made elsewhere may not know which of the blocks have experts."""
        if len(settings.dtypes) == self.spec.n_blocks + 2:  # or `Program` refuses them
            placement = with_mixtures(settings.placement, mixtures_of(self.spec))
            if placement is not settings.placement:
                settings = replace(settings, placement=placement)
            self.remote.tenancy.include(nodes_of(placement))
        return Program(self.spec, settings)

    def _moving(self, old: Program, new: Program) -> tuple[list[Unit], int]:
        """The units and parts whose device differs, and their bytes."""
        units = [now for name, now in new.units.items() if now.device != old.units[name].device]
        moved, caches = [unit.unit for unit in units], self.cache_bytes()
        n_bytes = sum(self.weight_bytes(units).values()) + sum(caches[unit] for unit in moved)
        n_bytes -= sum(map(self.expert_bytes, units))
        for block in mixtures_of(self.spec):
            before, after = old.units[block], new.units[block]
            if after.experts_device != before.experts_device:
                n_bytes += self.expert_bytes(after)
                if any(unit.experts_device != unit.device for unit in (before, after)):
                    moved.append(experts_name(block))
        return moved, n_bytes

    def _notify(self) -> None:
        self.listeners = [listener for listener in self.listeners if listener() is not None]
        for listener in self.listeners:
            if (method := listener()) is not None:
                method()
