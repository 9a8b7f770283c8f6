"""A live model's state. Passes and changes take one lock, so a change lands between two passes."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

from torch import Tensor

from llmlab.errors import LlmlabError, OutOfMemoryError
from llmlab.kernels import registry
from llmlab.kernels.modes import plain_torch
from llmlab.models.architecture.spec import Spec
from llmlab.models.engine.migration import migrate
from llmlab.models.forward.dispatch import Pass
from llmlab.models.forward.stage import run_stage
from llmlab.models.forward.state import State, new_states
from llmlab.models.program.events import Batch, Observer, RunAgain, Summariser
from llmlab.models.program.hooks import Hook, Selection, hooks_by_site
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.program.settings import Settings, mixtures_of
from llmlab.models.weights.feed import WeightFeed
from llmlab.models.weights.packing import stored_formats
from llmlab.models.weights.residency import Residency
from llmlab.models.weights.store import WeightStore
from llmlab.models.weights.uploader import Uploader
from llmlab.placement.memory import Memory, is_out_of_memory
from llmlab.placement.parts import experts_name, selector_with_parts
from llmlab.placement.placement import with_mixtures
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
        self.residency = Residency(store)
        self.listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._lock = threading.RLock()
        self._states: weakref.WeakKeyDictionary[State, Unit] = weakref.WeakKeyDictionary()
        self._program = _program_for(spec, settings)
        self._tapes: dict[Unit, object] = {}  # they hold weights, so any change drops them
        self._uploader: Uploader | None = None  # made by the first pass after any change
        self._passes = 0  # more than one when a hook runs the model
        with self.locked():
            keys = self.residency.keys(self._program)
            self.residency.check_room(keys, Counter())
            try:
                self.residency.settle(keys)
            except BaseException:
                self.residency.tensors.clear()  # a notebook holds on to the traceback
                raise

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock, plain_torch():
            yield

    @property
    def settings(self) -> Settings:
        return self._program.settings

    @property
    def program(self) -> Program:
        if self._program.revision != registry.revision():
            with self._lock:
                self._program, self._tapes = Program(self.spec, self.settings), {}
        return self._program

    @property
    def last_program(self) -> Program:
        """The program as it was last built, even if a kernel has been registered again since."""
        return self._program

    def new_states(self, limit: int) -> dict[Unit, State]:
        """A run's caches. They follow their blocks for as long as the run keeps them."""
        states = new_states(self.spec, limit)
        with self._lock:
            self._states.update({state: block for block, state in states.items()})
        return states

    def cache_bytes(self) -> Counter[Unit]:
        total: Counter[Unit] = Counter()
        with self._lock:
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
        for key in self.residency.tensors:
            total[key.memory] += key.nbytes
        return total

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
            program, hooks = self.program, list(self.hooks)
            by_site = hooks_by_site(hooks, program, strict=True)
            selections = [hook.selection for hook in hooks] + ([selection] if selection else [])
            named = frozenset(name for each in selections for name in each.named)
            if program.reads_disk:
                self.store.verify()
            if not self.residency.settled:  # after a failure that could not be fully undone
                self.residency.settle(self.residency.keys(program))
            if self._uploader is None:
                self.residency.pin(program)
                self._uploader = Uploader()
            resident = dict(self.residency.tensors)
            weights = program, self.store, resident, self._uploader
            replays = observer is None or isinstance(observer, Summariser)
            tapes = self._tapes if replays else None

            def attempt(repeatable: bool) -> Tensor:
                if observer is not None:
                    observer.begin(program, batch)
                if repeatable and isinstance(observer, Summariser):
                    observer.allow_repeat()
                with closing(WeightFeed(*weights, observer)) as feed:
                    watching = by_site, named, observer
                    whole = Pass(self.spec, program, batch, feed, states, *watching, tapes)
                    return run_stage(whole, list(program.units), last_only=last_only)

            self._passes += 1
            try:
                with suppress(RunAgain):
                    return attempt(repeatable=not by_site)
                return attempt(repeatable=False)
            except BaseException as error:
                self.discard_altered_weights()
                if not is_out_of_memory(error):
                    raise
                error.__traceback__ = None  # a notebook would keep it, and every activation in it
                if isinstance(error, OutOfMemoryError):
                    raise
                raise OutOfMemoryError(
                    f"A device ran out of memory at step {batch.step}. Use a shorter prompt, or "
                    f"let `llmlab.plan` leave room for it. PyTorch said: {error}"
                ) from error
            finally:
                self._passes -= 1
                resident.clear()  # a traceback would hold on to the weights

    def change(self, update: Callable[[Settings], Settings]) -> Move:
        """Go to the settings that `update` makes of the current ones, all or nothing."""
        with self.locked():
            start, old = time.perf_counter(), self._program
            new = _program_for(self.spec, update(old.settings))
            for hook in self.hooks:
                try:
                    hook.selection.require(new)
                except LlmlabError as error:
                    raise LlmlabError(
                        f"A hook needs a site that this change would take away. Leave the hook's "
                        f"`with` block first. After the change: {error}"
                    ) from None
            moved, n_bytes = self._moving(old, new)
            self._forget_weights()
            # A hook's change takes effect at the next pass, and the caches follow then.
            states = {} if self._passes else dict(self._states)
            migrate(self.residency, old, new, states, self._adopt)
            self.store.spool.keep_only(
                {p for unit in new.units.values() for p in self.store.held(unit).values()}
            )
            move = Move(moved, n_bytes, time.perf_counter() - start)
        self._notify()
        return move

    def set_weight(self, name: str, tensor: Tensor | None) -> None:
        """Overlay a checkpoint tensor, or with `None` go back to the checkpoint's."""
        with self.locked():
            if tensor is None:
                self.store.verify()
            self._forget_weights()
            before = self.store.overlay
            overlay = {other: t for other, t in before.items() if other != name}
            stale = [key for key in self.residency.tensors if name in key.param.names]
            try:
                self.store.overlay = overlay if tensor is None else {**overlay, name: tensor}
                self.residency.drop(stale)
                keys = self.residency.keys(self._program)  # a packed tensor that is set is not kept
                stale += [key for key in keys if name in key.param.names]
                self.residency.settle(keys)
            except BaseException:
                self.store.overlay = before
                self.residency.drop(stale)  # the next pass reads them again
                raise
        self._notify()

    def discard_altered_weights(self) -> None:
        """A kernel may have written to a weight. The next pass reads such a weight again."""
        self._forget_weights()
        self.store.unmap()
        self.residency.drop(self.residency.altered())

    def _adopt(self, program: Program) -> None:
        self._program = program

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

    def _forget_weights(self) -> None:
        """Drop what passes have prepared for the weights as they lie now."""
        self._tapes, self._uploader = {}, None

    def _notify(self) -> None:
        self.listeners = [listener for listener in self.listeners if listener() is not None]
        for listener in self.listeners:
            if (method := listener()) is not None:
                method()


def _program_for(spec: Spec, settings: Settings) -> Program:
    """Settings that were made elsewhere may not know which of this model's blocks have experts."""
    if len(settings.dtypes) == spec.n_blocks + 2:  # or `Program` refuses them
        placement = with_mixtures(settings.placement, mixtures_of(spec))
        if placement is not settings.placement:
            settings = replace(settings, placement=placement)
    return Program(spec, settings)
