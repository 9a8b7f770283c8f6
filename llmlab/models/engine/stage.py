"""One process's share of a live model. The notebook has one, and each Ray node in use its twin."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from torch import Tensor

from llmlab.errors import OutOfMemoryError
from llmlab.kernels.modes import plain_torch
from llmlab.models.architecture.spec import Spec
from llmlab.models.engine.migration import migrate
from llmlab.models.engine.relay import arrived
from llmlab.models.forward.cache_formats import cache_format
from llmlab.models.forward.dispatch import Pass
from llmlab.models.forward.stage import run_stage
from llmlab.models.forward.state import State
from llmlab.models.program.events import Batch, Observer, RunAgain, Summariser
from llmlab.models.program.hooks import Hook, hooks_by_site
from llmlab.models.program.program import Program
from llmlab.models.weights.feed import WeightFeed
from llmlab.models.weights.residency import Key, Residency
from llmlab.models.weights.sharing import Overlay
from llmlab.models.weights.store import WeightStore
from llmlab.models.weights.uploader import Uploader
from llmlab.nodes import here
from llmlab.nodes.travel import Contents, Twinned
from llmlab.placement.memory import HOST, is_out_of_memory, reporting_no_memory
from llmlab.placement.units import Unit


class Job(NamedTuple):
    """One pass, with the settings, edits and hooks that held when it began."""

    program: Program
    overlay: Overlay
    batch: Batch
    hooks: Sequence[Hook]
    named: frozenset[str]  # sites that someone asked for by name, and so must occur
    last_only: bool  # the caller reads only the last token's logits


# Takes the units, their input, their states, the observer, and what starts the observer on them.
Runner = Callable[
    [
        Sequence[Unit],
        Tensor | None,
        Mapping[Unit, State],
        Observer | None,
        Callable[[], None] | None,
    ],
    Tensor,
]


class Stage(Twinned):
    """It holds the weights of those units of its `program` that are in this process."""

    def __init__(self, spec: Spec, store: WeightStore) -> None:
        self.spec, self.store = spec, store
        self.residency = Residency(store)
        self.program: Program | None = None
        self._lock = threading.RLock()
        self._tapes: dict[Unit, object] = {}  # they hold weights, so any change drops them
        self._uploader: Uploader | None = None  # made by the first pass after any change

    def twin_contents(self) -> Contents:
        return {"spec": self.spec, "checkpoint": self.store.checkpoint}

    def become_twin(self, contents: Contents) -> None:
        Stage.__init__(self, contents["spec"], WeightStore(contents["checkpoint"]))
        here.holders.add(self)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock, plain_torch():
            yield

    def ram_bytes(self) -> int:
        return sum(key.nbytes for key in self.residency.tensors if key.memory == HOST)

    def check_room(self, program: Program) -> None:
        self.residency.check_room(self.residency.keys(program), Counter())

    def adopt(self, program: Program, states: Mapping[State, Unit]) -> None:
        """Move the weights and these states to where `program` has them, or change nothing."""
        self.forget_weights()
        if self.program is not None:
            migrate(self.residency, self.program, program, states, self._take)
        else:
            self.check_room(program)
            try:
                self.residency.settle(self.residency.keys(program))
            except BaseException:
                self.residency.tensors.clear()  # a notebook holds on to the traceback
                raise
            self.program = program
        held = (self.store.held(unit).values() for unit in program.units.values())
        self.store.spool.keep_only({param for own in held for param in own})

    def _take(self, program: Program) -> None:
        self.program = program

    def set_overlay(self, overlay: Overlay) -> None:
        """Read again the weights in which it differs from the present one, or change nothing."""
        before = self.store.overlay
        names = overlay.differences(before)

        def stale(keys: list[Key]) -> list[Key]:
            return [key for key in keys if not names.isdisjoint(key.param.names)]

        if not names <= overlay.keys():
            self.store.verify()
        self.forget_weights()
        dropped = stale(list(self.residency.tensors))
        try:
            self.store.overlay = overlay
            self.residency.drop(dropped)
            # A packed tensor that is set is not kept packed, so the keys may have changed.
            keys = self.residency.keys(self.program) if self.program else []
            dropped += stale(keys)
            self.residency.settle(keys)
        except BaseException:
            self.store.overlay = before
            self.residency.drop(dropped)  # the next pass reads them again
            raise

    def follow(self, program: Program, overlay: Overlay) -> None:
        """On a node: catch up with the notebook. It does nothing if it has already."""
        if program is self.program and overlay is self.store.overlay:
            return
        with self.locked():
            if overlay is not self.store.overlay:
                self.set_overlay(overlay)
            if program is not self.program:
                own = (unit for unit in program.units.values() if unit.device.is_here)
                for code in (code for unit in own for code in unit.users_code):
                    code.load()
                self.adopt(program, {})

    def take_state(self, state: State, unit: Unit) -> int:
        """On a node: put a block's state on its device and in its format. Gives its bytes."""
        assert self.program is not None
        bound = self.program.units[unit]
        with self.locked(), reporting_no_memory("a cache", "Use fewer tokens."):
            state.move(bound.device.compute, cache_format(bound.cache_format, bound.dtype))
        return state.nbytes

    def run(
        self,
        job: Job,
        units: Sequence[Unit],
        x: Tensor | None,
        states: Mapping[Unit, State],
        observer: Observer | None,
        start: Callable[[], None] | None,
    ) -> Tensor:
        """On a node: some units' part of a pass."""
        self.follow(job.program, job.overlay)
        with self.locked(), self.running(job) as run:
            x = run(units, arrived(x, job.program, units[0]), states, observer, start)
        return x[:, -1:] if job.last_only and units[-1] == "head" else x

    @contextmanager
    def running(self, job: Job) -> Iterator[Runner]:
        """Gives what runs this process's parts of one pass, on the weights as they lie now.

        Units may be run twice only if the runner is given a function that starts the observer.
        """
        program, batch = job.program, job.batch
        by_site = hooks_by_site(job.hooks, program, strict=True)
        if program.reads_disk:
            self.store.verify()
        if not self.residency.settled:  # after a failure that could not be fully undone
            self.residency.settle(self.residency.keys(program))
        if self._uploader is None:
            self.residency.pin(program)
            self._uploader = Uploader()
        resident, tapes = dict(self.residency.tensors), self._tapes
        store, uploader = self.store.with_overlay(job.overlay), self._uploader

        def run(
            units: Sequence[Unit],
            x: Tensor | None,
            states: Mapping[Unit, State],
            observer: Observer | None,
            start: Callable[[], None] | None,
        ) -> Tensor:
            fused = observer is None or isinstance(observer, Summariser)
            # A tape runs on to the next transfer, which is too far for a single unit of several.
            fused = fused and not (observer and observer.unit_by_unit and program.nodes)

            def attempt(repeatable: bool) -> Tensor:
                if start is not None:
                    start()
                if repeatable and isinstance(observer, Summariser):
                    observer.allow_repeat()
                own = (program.units[unit] for unit in units)
                with closing(WeightFeed(own, store, resident, uploader, observer)) as feed:
                    watching = by_site, job.named, observer, tapes if fused else None
                    whole = Pass(self.spec, program, batch, feed, states, *watching)
                    return run_stage(whole, units, x, last_only=job.last_only)

            try:
                with suppress(RunAgain):
                    return attempt(repeatable=start is not None and not by_site)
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

        try:
            yield run
        finally:
            resident.clear()  # a traceback would hold on to the weights

    def discard_altered_weights(self) -> None:
        """A kernel may have written to a weight. The next pass reads such a weight again."""
        self.forget_weights()
        self.store.unmap()
        self.residency.drop(self.residency.altered())

    def forget_weights(self) -> None:
        """Drop what passes have prepared for the weights as they lie now."""
        self._tapes, self._uploader = {}, None

    def empty(self) -> None:
        self.forget_weights()
        self.residency.drop(self.residency.tensors)
        self.store.spool.keep_only(())
        self.store.unmap()
