"""Runs each PyTorch op that a mode intercepts, and shows its result to the tracker."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.watching import conversions, following, ops
from llmlab.inspect.watching.calls import TorchCall, one_by_one, written_part
from llmlab.inspect.watching.measuring import measure
from llmlab.inspect.watching.ops import Op, Role
from llmlab.inspect.watching.record import Log, Scene
from llmlab.inspect.watching.tensors import (
    FLOATS,
    UNREADABLE,
    dispatch_guard,
    floats,
    leaves,
    local,
    mapped,
    no_dispatch_modes,
    no_function_modes,
    unobserved,
    wait_for,
)
from llmlab.inspect.watching.tracker import Recent, Tracker

# Looking up an enum's member costs as much as the rest of an ignored op.
_EXPOSE, _MOVE, _CAST, _WRITE = Role.EXPOSE, Role.MOVE, Role.CAST, Role.WRITE
_EACH, _COLLECTIVE = Role.EACH, Role.COLLECTIVE
_LOOKBACK = 6  # calls that are kept, to trace a division by zero back to an underflow
_MOST_KEPT = 2**22  # cells of one of those, which bounds the memory that they hold

Func = Callable[..., Any]


class Observer:
    """For one thread, during one outermost call, backward pass or optimiser step."""

    def __init__(self, tracker: Tracker, log: Log, scene: Scene) -> None:
        self.scene, self.paused = scene, False
        self.checked: Tensor | None = None  # the latest output, if it was plainly finite
        self._tracker, self._log = tracker, log
        self._labelled = tracker.labels.by_storage
        lookback = {"forward": _LOOKBACK, "backward": 0, "optimizer": 2}[scene.phase]
        self._recent: Recent = deque(maxlen=lookback)

    def run(self, op: Op, func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name == "index_put" and op.in_place and kwargs.get("accumulate", any(args[3:4])):
            op = op._replace(role=Role.UPDATE)
        role, before = op.role, args
        if role is _EXPOSE or not op.builtin:
            self.scene.exposed, self.checked = True, None
            if role is _EXPOSE:
                return func(*args, **kwargs)
        if role is _COLLECTIVE:
            return self._collective(op, func, args, kwargs)
        if role is not _WRITE and (op.in_place or kwargs.get("inplace") or "out" in kwargs):
            before = self._copies(args, kwargs.get("out", args[:1]))
        out = func(*args, **kwargs)
        if before is args and role is not _WRITE and args and out is args[0]:
            return out
        is_plain = type(out) is Tensor and (
            role is not _CAST or not args or type(args[0]) is Tensor
        )
        if not is_plain:
            wait_for(out)
        with no_function_modes(), no_dispatch_modes() if is_plain else dispatch_guard((args, out)):
            try:
                if role is _MOVE and args and _is_view(args[0], out):
                    return out
                self._read(TorchCall(op, func, before, kwargs), args, out)
            except UNREADABLE:
                self._log.unread += 1
        return out

    def see(self, call: TorchCall, out: object) -> None:
        """Judge the result of something that counts as one op, such as a compiled module."""
        with no_function_modes(), dispatch_guard(out):
            try:
                self._computed(call, out)
            except UNREADABLE:
                self._log.unread += 1

    def concerns_us(self, call: TorchCall, out: Tensor) -> bool:
        """Whether to judge this output. A subclass may also set the scene for it."""
        return True

    def _read(self, call: TorchCall, args: tuple[Any, ...], out: Any) -> None:
        role = call.op.role
        if role is _MOVE or (role is _CAST and args and _widens(args[0], out)):
            self._moved(call, out)
        elif role is _CAST and isinstance(out, Tensor) and out.is_meta:
            pass  # offloading lets go of a weight
        elif role is _WRITE:
            self._written(call)
        elif role is _EACH:
            results = args[0] if call.op.in_place else out
            pairs = list(zip(one_by_one(call, len(results)), results, strict=True))
            for each, result in pairs:
                self._computed(each, result, remember=False)
            self._recent.append([(each, x) for each, result in pairs for x in floats(result)])
        else:
            self._computed(call, out)

    def _computed(self, call: TorchCall, out: object, *, remember: bool = True) -> None:
        tracker, which = self._tracker, 0
        for result in (out,) if isinstance(out, Tensor) else leaves(out):
            if not isinstance(result, Tensor):
                continue
            if result.dtype not in FLOATS:
                if call.name in conversions.BACK and result.dtype is not torch.bool:
                    rounded = (tracker.lineage.of(x).rounded for x in call.operands)
                    tracker.ledger.escape(self.scene.step, (label for label in rounded if label))
                continue
            if (x := local(result)) is None:
                self._log.unread += 1
                continue
            if call.name in ops.GROUPED_PRODUCTS:
                tracker.lineage.carry(call, x, self.scene.step)
                x = written_part(call, x)
            if not x.numel() or not self.concerns_us(call, x):
                continue
            if which:
                call = replace(call, which=which)
            which += 1
            if not self._is_ordinary(call, x):
                with torch.inference_mode():
                    labels = tracker.examine(self.scene, call, x, self._recent)
                    # A foreign op's very low values are left to be judged by their looks.
                    if labels is not None or call.op.builtin:
                        tracker.labels.put(x, labels)
            if remember and (x.numel() <= _MOST_KEPT or self.scene.phase == "optimizer"):
                self._recent.append([(call, x)])
            if call.name in conversions.CONVERTING and (x.itemsize <= 2 or not call.operands):
                tracker.check_conversion(self.scene, call, x)

    def _is_ordinary(self, call: TorchCall, x: Tensor) -> bool:
        scene, tracker = self.scene, self._tracker
        if scene.phase == "forward":
            tag = tracker.lineage.carry(call, x, scene.step)
            ordinary = measure(scene, call.name, x, tag.is_table, tag.tokens is None)
        else:
            ordinary = measure(scene, call.name, x, False, tracker.has_tokens(scene, x))
        self.checked = x if ordinary else None
        return ordinary

    def _moved(self, call: TorchCall, out: object) -> None:
        """A copy is not measured. It is read only if it may hold a mask or a weight's fault."""
        lineage, outputs, labelled = self._tracker.lineage, floats(out), self._labelled
        sources = call.operands
        if outputs and sources and outputs[0].untyped_storage() is sources[0].untyped_storage():
            return  # a view
        for x in outputs:
            self.concerns_us(call, x)
            lineage.carry(call, x, self.scene.step)
        for x in sources:
            if (labelled and x.untyped_storage() in labelled) or lineage.is_weight(x):
                with torch.inference_mode():
                    return self._tracker.move(call, outputs)

    def _written(self, call: TorchCall) -> None:
        """Only the part that was written is read, since the rest may be uninitialised."""
        tracker, self.checked = self._tracker, None
        target = local(call.args[0])
        if target is None or target.dtype not in FLOATS:
            if target is not None and call.name in ops.CASTS:
                self._computed(TorchCall(call.op, None, call.args[-1:], {}), target)
            return
        if call.name not in ops.CASTS:  # `index_put_` and `index_copy_` keep the dtype
            sources = [x for x in call.operands if x is not target]
            with torch.inference_mode():
                found = ((id(x), tracker.labels.of(x)) for x in sources)
                if held := {key: labels for key, labels in found if labels is not None}:
                    held[id(target)] = tracker.labels.writable(target)
                    following.moved(call, held, target.device)
            return
        index = call.args[1] if call.name == "setitem" else ...
        source = call.args[2 if call.name == "setitem" else 1]
        index = mapped(index, _readable)
        part = target.detach()[index]
        if isinstance(source, Tensor) and (shard := local(source)) is not None:
            source = shard.reshape(shard.shape[max(shard.ndim - part.ndim, 0) :])
        cast = TorchCall(call.op, None, (source,), {}, written=(target, index))
        if not part.numel() or not self.concerns_us(cast, target):
            return
        tracker.lineage.note_write(target, cast.operands)
        if not measure(self.scene, call.name, part, False, tracker.has_tokens(self.scene, part)):
            with torch.inference_mode():
                labels = tracker.examine(self.scene, cast, part, self._recent)
                if index is ...:
                    tracker.labels.put(target, labels)
                else:
                    tracker.labels.writable(target)[index] = 0 if labels is None else labels
        tracker.check_conversion(self.scene, cast, part)

    def _collective(self, op: Op, func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Its result is judged when it is first read, which is after it has arrived."""
        tracker, self._log.sharded = self._tracker, True
        wait_for(args)
        labels, given = None, []
        with unobserved(), suppress(*UNREADABLE):  # if so, the op that made it was counted
            given = floats((args, kwargs))
            # One that gathers or receives takes its destination first, which holds anything.
            sent = [] if "recv" in op.name else given[-1:]
            labels = tracker.before_collective(self.scene, op.name, sent)
        out = func(*args, **kwargs)
        if labels is not None:
            with unobserved(), suppress(*UNREADABLE):
                tracker.after_collective(floats(out) or floats(args[:1]) or given[:1], labels)
        return out

    def _copies(self, args: tuple[Any, ...], targets: object) -> tuple[Any, ...]:
        """The arguments, with a copy of each that the op is about to overwrite."""
        copies = {}
        wait_for(targets)
        with no_function_modes(), dispatch_guard(targets):
            try:
                for target in floats(targets):
                    copy = copies[id(target)] = target.detach().clone()
                    call = TorchCall(_CLONE, None, (target,), {})
                    self._moved(call, copy)
            except UNREADABLE:
                return tuple(args)  # it is counted when the result cannot be read either

            def kept(value: Any) -> Any:
                return copies.get(id(local(value)), value) if isinstance(value, Tensor) else value

            copied: tuple[Any, ...] = mapped(args, kept)
        return copied


_CLONE = Op("clone", Role.MOVE, builtin=True)


def _readable(index: Any) -> Any:
    if isinstance(index, Tensor) and (index := local(index)) is None:
        raise TypeError("this index cannot be read")
    return index


def _is_view(source: object, out: object) -> bool:
    """A quick test for the usual case, plain tensors."""
    if type(source) is not Tensor or type(out) is not Tensor:
        return False
    return out.untyped_storage() is source.untyped_storage()


def _widens(source: object, out: object) -> bool:
    """A cast that changes no value, and so needs no measuring."""
    return (
        isinstance(source, Tensor)
        and isinstance(out, Tensor)
        and source.dtype in (torch.float16, torch.bfloat16)
        and out.dtype in (torch.float32, torch.float64)
        and source.device == out.device
    )
