"""Follows the calls of a module and its parts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from inspect import getattr_static, isfunction
from typing import Any

import torch
from torch import Tensor, nn

from llmlab.inspect.onsets.onset import Onset, first_unabsorbed
from llmlab.inspect.watching import modes
from llmlab.inspect.watching.backward import Backward
from llmlab.inspect.watching.calls import TorchCall
from llmlab.inspect.watching.compiled import COMPILED, CompiledCall, is_compiled
from llmlab.inspect.watching.graph import in_backward_pass
from llmlab.inspect.watching.labels import ONSET
from llmlab.inspect.watching.observer import Func, Observer
from llmlab.inspect.watching.ops import Op, Role
from llmlab.inspect.watching.patches import intercepting
from llmlab.inspect.watching.places import places
from llmlab.inspect.watching.record import Log, Place, Scene, Step
from llmlab.inspect.watching.tensors import (
    UNREADABLE,
    floats,
    is_finite,
    leaves,
    no_function_modes,
    unobserved,
    wait_for,
)
from llmlab.inspect.watching.tracker import Tracker
from llmlab.inspect.watching.updates import Updates

# These leave their fused path, and give other bits, when they notice that they are watched.
_SHY = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Watcher:
    """`prefix` is the module's own path, where it is part of a larger one."""

    def __init__(self, module: nn.Module, log: Log, prefix: str = "") -> None:
        self._module, self._log = module, log
        self._parts = places(module, prefix)  # it keeps them alive, so their ids stay theirs
        self._places = {id(part): place for part, place in self._parts.items()}
        self._known: modes.Known = {}
        with no_function_modes():
            self._tracker = Tracker(module, log, prefix)
        self._backward = Backward(self._parts, self._tracker, log, self._known)
        self._updates = Updates(self._parts, self._tracker, log, self._known)
        self._observers: dict[int, Observer] = {}  # by thread, while it is inside a call
        self._left_blocks: dict[int, set[int]] = {}  # labels, by thread

    @contextmanager
    def attached(self) -> Iterator[None]:
        module, kind = self._module, type(self._module)
        with ExitStack() as stack:
            # `__call__` is `forward` with the user's hooks around it. The top module's `forward`
            # is often called directly.
            stack.enter_context(intercepting(nn.Module, "__call__", self._call))
            if not is_compiled(module):
                if "forward" in vars(module):
                    stack.enter_context(intercepting(module, "forward", self._own_forward))
                elif isfunction(getattr_static(kind, "forward")):
                    stack.enter_context(intercepting(kind, "forward", self._forward))
            stack.enter_context(self._backward.attached())
            stack.enter_context(self._updates.attached())
            yield

    def _call(self, run: Func, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        place = self._places.get(id(part))
        if place is None:
            return run(part, *args, **kwargs)
        observer = self._observers.get(threading.get_ident())
        if observer is None:
            return self._outermost(partial(run, part), part, place, (args, kwargs))
        if observer.paused:
            return run(part, *args, **kwargs)
        return self._inside(observer, partial(run, part), part, place, (args, kwargs))

    def _forward(self, run: Func, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if part is self._module and threading.get_ident() not in self._observers:
            return self._call(run, part, *args, **kwargs)
        return run(part, *args, **kwargs)

    def _own_forward(self, run: Func, /, *args: Any, **kwargs: Any) -> Any:
        """For a `forward` that the instance holds, as under accelerate's hooks."""
        return self._forward(lambda _, /, *a, **k: run(*a, **k), self._module, *args, **kwargs)

    def _outermost(self, run: Func, part: nn.Module, place: Place, given: Arguments) -> Any:
        log, tracker, thread = self._log, self._tracker, threading.get_ident()
        if in_backward_pass():  # gradient checkpointing is computing part of a step again
            if not log.backward:
                return run(*given[0], **given[1])
            scene = Scene(self._backward.current_step(), place, is_repeat=True)
        else:
            scene = Scene(Step.of(len(log.steps), *given), place)
            log.steps.append(scene.step)
            log.calls += 1
            wait_for(given)
            with self._reading(given):
                inputs = floats(given)
                first = next((x for x in leaves(given) if isinstance(x, Tensor)), None)
                tracker.admit(scene, floats(first), inputs)

        observer, recorded = Observer(tracker, log, scene), len(scene.step.ops)
        note = partial(self._backward.note, scene) if log.backward else None
        left_blocks = self._left_blocks[thread] = set()
        try:
            self._observers[thread] = observer
            with (
                modes.without_modes(self._updates.is_updating),  # an optimiser's closure
                modes.FunctionMode(observer, self._known, note),
            ):
                out = self._inside(observer, run, part, place, given)
        except BaseException:
            if not scene.is_repeat:  # the error may well be about a NaN
                self._finish(scene, None, left_blocks)
            raise
        finally:
            self._observers.pop(thread, None)
            if log.backward:
                self._backward.note(None)
            if scene.is_repeat:
                del scene.step.ops[recorded:]
        if not scene.is_repeat:
            self._finish(scene, out, left_blocks)
        return out

    def _finish(self, scene: Scene, out: object, left_blocks: set[int]) -> None:
        """Settle which of the step's onsets were absorbed."""
        ledger = self._tracker.ledger
        with self._reading(out):
            outputs = floats(out)
            labels = {n for x in outputs for n in self._tracker.account_for(scene, "forward", x)}
            self._log.returned_mask |= any(label < ONSET for label in labels)
            ledger.escape(scene.step, labels)
            if ledger.loose(scene.step) is None:
                # A finite output proves little once a block has passed on such a value, except
                # for the -inf of log(0), which serves as a mask.
                ledger.escape(scene.step, (n for n in left_blocks if not ledger.is_log_of_zero(n)))
            if not outputs and ledger.loose(scene.step) is None:
                # A class label, say, cannot show that anything was absorbed.
                seen = (n for n in ledger.labels(scene.step) if not ledger[n].hidden)
                ledger.escape(scene.step, (n for n in seen if not ledger.is_log_of_zero(n)))

    def _inside(
        self, observer: Observer, run: Func, part: nn.Module, place: Place, given: Arguments
    ) -> Any:
        scene, backward = observer.scene, self._log.backward
        outer, scene.place = scene.place, place
        try:
            if backward:
                self._backward.note(scene)
            if is_compiled(part):
                out = self._compiled(observer, run, part, given)
            elif isinstance(part, _SHY) and not part.training:
                out = self._shy(observer, run, part, given)
            else:
                out = run(*given[0], **given[1])
            if out is not observer.checked:
                self._leaving(observer, out)
            return out
        finally:
            scene.place = outer
            if backward:
                self._backward.note(scene)

    def _leaving(self, observer: Observer, out: object) -> None:
        """Look for what no op has shown: the work of a foreign kernel, or a copy of a weight."""
        scene = observer.scene
        wait_for(out)
        with no_function_modes():
            self._log.sharded |= isinstance(out, Tensor) and hasattr(out, "_local_tensor")
            outputs = [x for x in floats(out) if x is not observer.checked]
        if not outputs:
            return
        with self._reading(outputs):
            for x in outputs:
                labels = self._tracker.account_for(scene, "forward", x)
                if scene.place.is_block:
                    self._left_blocks[threading.get_ident()] |= {n for n in labels if n >= ONSET}

    def _unwatched(self, observer: Observer, run: Func, given: Arguments, name: str) -> Any:
        self._log.whole[observer.scene.place.label] = None
        if self._log.backward:
            self._backward.note(observer.scene, name)
        try:
            observer.paused = True
            with modes.without_modes():
                out = run(*given[0], **given[1])
                wait_for(out)
                return out
        finally:
            observer.paused = False

    def _compiled(self, observer: Observer, run: Func, part: nn.Module, given: Arguments) -> Any:
        out = self._unwatched(observer, run, given, COMPILED.name)
        path = observer.scene.place.path + "._orig_mod" * ("_orig_mod" in part._modules)
        call = CompiledCall(COMPILED, part, *given, watched=partial(_watched, path.lstrip(".")))
        with modes.without_modes():
            observer.see(call, out)
        return out

    def _shy(self, observer: Observer, run: Func, part: nn.Module, given: Arguments) -> Any:
        """Run it unwatched. Only if that is not finite, run it again to see why."""
        name = type(part).__name__
        out, finite = self._unwatched(observer, run, given, name), True
        with self._reading(out):
            finite = all(map(is_finite, floats(out)))
        again: object = ()
        if not finite:
            with torch.no_grad():
                again = run(*given[0], **given[1])
        op = Op(name, Role.COMPUTE, pointwise=not finite)
        with no_function_modes():
            twins = floats(again)
        for n, x in enumerate(x for x in leaves(out) if isinstance(x, Tensor)):
            observer.see(TorchCall(op, None, tuple(twins[n : n + 1]) or given[0], {}), x)
        return out

    @contextmanager
    def _reading(self, value: object) -> Iterator[None]:
        """For looking at tensors between ops. One that cannot be read was counted at its op."""
        with unobserved(value), suppress(*UNREADABLE):
            yield


def _watched(prefix: str, module: nn.Module, run: Callable[[], object]) -> Onset | None:
    log = Log("")
    with Watcher(module, log, prefix).attached():
        run()
    return first_unabsorbed(log.onsets)
