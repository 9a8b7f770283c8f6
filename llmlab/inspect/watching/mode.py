"""Sees every PyTorch op of one outermost call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from llmlab.inspect.watching import ops
from llmlab.inspect.watching.causes import TorchCall
from llmlab.inspect.watching.ops import Role
from llmlab.inspect.watching.record import Log, Place, Step
from llmlab.inspect.watching.tracker import Tracker

_IGNORE, _MOVE, _WRITE, _UPDATE = Role.IGNORE, Role.MOVE, Role.WRITE, Role.UPDATE


class OpMode(TorchFunctionMode):
    """A function mode, which costs less than a dispatch mode and leaves composite ops whole."""

    def __init__(
        self,
        tracker: Tracker,
        log: Log,
        step: Step,
        place: Place,
        roles: dict[Any, tuple[str, Role]],
    ) -> None:
        super().__init__()
        self.step, self.place, self.paused = step, place, False
        self._tracker, self._log, self._roles = tracker, log, roles

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        known = self._roles.get(func)
        if known is None:
            known = self._roles[func] = ops.describe(func)
        name, role = known
        kwargs = kwargs or {}
        if role is _IGNORE:
            return func(*args, **kwargs)

        before = args
        if role is _UPDATE or kwargs.get("inplace") or "out" in kwargs:
            before = self._copies(args, kwargs.get("out", args[:1]))
        out = func(*args, **kwargs)
        if role is _WRITE:
            self._written(name, args)
        elif role is _MOVE and not (args and isinstance(args[0], nn.Parameter)):
            if self._tracker.marks.by_storage:
                self._moved(args, out)
        elif before is not args or not args or out is not args[0]:
            self.see(name, func, before, kwargs, out)
        return out

    def see(
        self,
        name: str,
        func: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        out: object,
    ) -> None:
        tracker = self._tracker
        for which, x in enumerate([out] if isinstance(out, Tensor) else ops.floats(out)):
            if x.dtype not in ops.FLOATS or not x.numel():
                continue
            try:
                x = x.detach() if x.requires_grad else x
                if not tracker.measure(self.step, self.place, name, x):
                    call = TorchCall(name, func, _detached(args), kwargs)
                    tracker.examine(self.step, self.place, call, x, which)
            except RuntimeError:  # meta, sparse, nested or under vmap; the verdict says so
                self._log.unread += 1

    def _copies(self, args: tuple[Any, ...], targets: object) -> tuple[Any, ...]:
        """The arguments, with a copy of each that the op is about to overwrite."""
        marks, kept = self._tracker.marks, list(args)
        for target in ops.floats(targets):
            for index, arg in enumerate(args):
                if arg is target:
                    kept[index] = target.detach().clone()
                    if marks.by_storage:
                        self._moved(target, kept[index])
        return tuple(kept)

    def _moved(self, sources: object, out: object) -> None:
        marks = self._tracker.marks
        try:
            mark = marks.merged(ops.floats(sources))
            for x in ops.floats(out):
                marks.add(x, mark)
        except RuntimeError:  # it has no storage
            self._log.unread += 1

    def _written(self, name: str, args: tuple[Any, ...]) -> None:
        """Only the part that was written is read, since the rest may be uninitialised."""
        target, value = (
            args[0],
            args[-1] if name == "setitem" else args[1 if name == "copy" else -1],
        )
        if target.dtype not in ops.FLOATS:
            return
        if name in ("setitem", "copy"):
            part = target.detach()[args[1]] if name == "setitem" else target
            self.see(name, None, (value,), {}, part)
            value = part
        if self._tracker.marks.by_storage:
            self._moved(value, target)


def _detached(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
