"""Watches optimiser steps."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from llmlab.inspect.watching import modes
from llmlab.inspect.watching.calls import TorchCall
from llmlab.inspect.watching.observer import Func, Observer
from llmlab.inspect.watching.patches import intercepting
from llmlab.inspect.watching.places import NO_MODULE, parameter_places
from llmlab.inspect.watching.record import Log, Place, Scene
from llmlab.inspect.watching.tensors import UNREADABLE, floats, unobserved
from llmlab.inspect.watching.tracker import Tracker


class Updates:
    """Without `log.backward`, it only counts the steps that go unwatched."""

    def __init__(
        self, places: dict[nn.Module, Place], tracker: Tracker, log: Log, known: modes.Known
    ) -> None:
        self._places, self._tracker, self._log, self._known = places, tracker, log, known
        self._updating: dict[int, modes.FunctionMode] = {}  # by thread

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            stack.enter_context(register_optimizer_step_post_hook(self._after_update))
            stack.callback(self._stop_updating)  # if a step was interrupted
            if self._log.backward:
                stack.enter_context(intercepting(torch.amp.GradScaler, "step", self._scaled_step))
            yield

    def is_updating(self, mode: object) -> bool:
        return mode is self._updating.get(threading.get_ident())

    def _owned(self, optimizer: Optimizer) -> list[tuple[str, Place, Tensor]]:
        """The module's parameters that this optimiser updates."""
        ours = parameter_places(self._places)
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        return [(*ours[id(weight)], weight) for weight in weights if id(weight) in ours]

    def _before_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if is_dynamo_compiling() or not self._log.backward or not (owned := self._owned(optimizer)):
            return
        self._stop_updating()
        scene = Scene(self._log.last_step(), NO_MODULE, "optimizer")
        observer = _UpdateObserver(self._tracker, self._log, scene)
        with unobserved():
            for name, place, weight in owned:
                observer.own(name, place, [weight, weight.grad, optimizer.state.get(weight)])
        mode = self._updating[threading.get_ident()] = modes.FunctionMode(observer, self._known)
        torch._C._push_on_torch_function_stack(mode)

    def _after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if is_dynamo_compiling() or not (owned := self._owned(optimizer)):
            return
        self._stop_updating()
        self._log.passes["optimizer"] += 1
        for name, place, weight in owned if self._log.backward else ():
            scene = Scene(self._log.last_step(), place, "optimizer", parameter=name)
            with unobserved(), suppress(*UNREADABLE):
                for x in floats([weight, optimizer.state.get(weight)]):
                    labels = self._tracker.account_for(scene, "step", x)
                    self._tracker.ledger.escape(scene.step, labels)

    def _stop_updating(self) -> None:
        if (mode := self._updating.pop(threading.get_ident(), None)) is not None:
            modes.drop_function_modes(lambda each: each is mode)

    def _scaled_step(self, run: Func, scaler: Any, optimizer: Optimizer, *a: Any, **k: Any) -> Any:
        """A GradScaler finds its scale by letting gradients overflow, and skips those steps."""
        out = run(scaler, optimizer, *a, **k)
        log, ledger = self._log, self._tracker.ledger
        if not scaler.is_enabled() or not log.bad_gradients or not self._owned(optimizer):
            return out
        log.skipped += log.last_step().number in log.bad_gradients
        for number in list(log.bad_gradients):
            entries = [ledger[label] for label in ledger.labels(log.steps[number])]
            loose = [entry for entry in entries if not entry.onset.absorbed]
            # Once the scale is down to 1, it is not what makes the gradients overflow.
            if scaler.get_scale() > 1 and all(
                (entry.onset.phase, entry.onset.cause) == ("backward", "overflow")
                for entry in loose
            ):
                del log.bad_gradients[number]
                for entry in loose:
                    entry.mark(absorbed=True)
        return out


class _UpdateObserver(Observer):
    """Knows which parameter each of an optimiser's ops is for, and skips those of other modules."""

    def __init__(self, tracker: Tracker, log: Log, scene: Scene) -> None:
        super().__init__(tracker, log, scene)
        self._owners: weakref.WeakKeyDictionary[Any, tuple[str, Place]]
        self._owners = weakref.WeakKeyDictionary()

    def own(self, name: str, place: Place, tensors: object) -> None:
        for x in floats(tensors):
            self._owners[x.untyped_storage()] = name, place

    def concerns_us(self, call: TorchCall, out: Tensor) -> bool:
        for x in (out, *call.operands):
            if owner := self._owners.get(x.untyped_storage()):
                self.own(*owner, out)
                self.scene = replace(self.scene, parameter=owner[0], place=owner[1])
                return True
        return False
