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

# Looking up an enum's member costs as much as the rest of an ignored op.
_IGNORE, _MOVE, _CAST, _WRITE, _UPDATE = Role.IGNORE, Role.MOVE, Role.CAST, Role.WRITE, Role.UPDATE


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
        self._marked = tracker.marks.by_storage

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
        if role is _IGNORE:
            return func(*args, **kwargs) if kwargs else func(*args)

        kwargs, before = kwargs or {}, args
        if role is _UPDATE or (kwargs and (kwargs.get("inplace") or "out" in kwargs)):
            before = self._copies(args, kwargs.get("out", args[:1]))
        out = func(*args, **kwargs)
        source = args[0] if args else None
        if role is _WRITE:
            self._written(name, args, kwargs)
        elif out is source and before is args:
            pass
        elif (role is _MOVE or (role is _CAST and _widens(source, out))) and not isinstance(
            source, nn.Parameter
        ):
            if self._marked:
                self._moved((args, kwargs), out)
        else:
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
            except (RuntimeError, TypeError):  # meta, sparse, nested or under vmap
                self._log.unread += 1

    def _copies(self, args: tuple[Any, ...], targets: object) -> tuple[Any, ...]:
        """The arguments, with a copy of each that the op is about to overwrite."""
        kept = list(args)
        for target in ops.floats(targets):
            for index, arg in enumerate(args):
                if arg is target:
                    kept[index] = target.detach().clone()
                    if self._marked:
                        self._moved(target, kept[index])
        return tuple(kept)

    def _moved(self, sources: object, out: object) -> None:
        marks = self._tracker.marks
        try:
            marked = [x for x in ops.floats(sources) if x.untyped_storage() in self._marked]
            for x in ops.floats(out) if marked else ():
                marks.add(x, marks.merged(marked))
        except RuntimeError:  # it has no storage
            self._log.unread += 1

    def _written(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Only the part that was written is read, since the rest may be uninitialised."""
        target, sources = args[0], (args[1:], kwargs)
        if target.dtype not in ops.FLOATS:
            return
        if name == "setitem":
            part = target.detach()[args[1]]
            self.see(name, None, args[2:], {}, part)
            sources = ((part,), {})
        elif name == "copy":
            self.see(name, None, tuple(ops.floats(sources)), {}, target)
        if self._marked:
            self._moved(sources, target)


def _widens(source: object, out: object) -> bool:
    """A cast that changes no value, and so needs no measuring."""
    return (
        isinstance(source, Tensor)
        and isinstance(out, Tensor)
        and source.itemsize == 2
        and out.itemsize > 2
        and source.device == out.device
    )


def _detached(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
