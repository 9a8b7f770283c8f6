"""The PyTorch modes through which an observer sees every op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from llmlab.inspect.watching.observer import Func, Observer
from llmlab.inspect.watching.ops import Op, Role, describe

_IGNORE = Role.IGNORE
Known = dict[Any, Op]  # what `describe` has said of each function


class FunctionMode(TorchFunctionMode):
    """For forward passes. It costs less than a dispatch mode, and leaves composite ops whole.

    `note` is told the name of each op before it runs, and `""` after it.
    """

    def __init__(
        self, observer: Observer, known: Known, note: Callable[[str], None] | None = None
    ) -> None:
        super().__init__()
        self._observer, self._known, self._note = observer, known, note

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():  # a compiled function is tracing through this mode
            return func(*args, **(kwargs or {}))
        op = self._known.get(func)
        if op is None:
            op = self._known[func] = describe(func)
        if op.role is _IGNORE:
            return func(*args, **kwargs) if kwargs else func(*args)
        if self._note is None:
            return self._observer.run(op, func, args, kwargs or {})
        self._note(op.name)
        try:
            return self._observer.run(op, func, args, kwargs or {})
        finally:
            self._note("")


class DispatchMode(TorchDispatchMode):
    """For backward passes, whose ops come from C++ and so never reach a function mode."""

    def __init__(self, observer: Callable[[], Observer], known: Known) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer, self._known = observer, known

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op = self._known.get(func)
        if op is None:
            op = self._known[func] = describe(func)
        if op.role is _IGNORE:
            return func(*args, **(kwargs or {}))
        return self._observer().run(op, func, args, kwargs or {})


def drop_function_modes(unwanted: Callable[[object], bool]) -> list[Any]:
    """Take some modes off this thread's stack, wherever they are. Returns the stack as it was."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(_function_depth())][::-1]
    for mode in stack:
        if not unwanted(mode):
            torch._C._push_on_torch_function_stack(mode)
    return stack


def drop_dispatch_modes() -> list[Any]:
    """Take our modes off the top of this thread's stack, and return them."""
    dropped = []
    while (depth := torch._C._len_torch_dispatch_stack()) and isinstance(
        torch._C._get_dispatch_stack_at(depth - 1), DispatchMode
    ):
        dropped.append(torch._C._pop_torch_dispatch_stack(None))
    return dropped


def restore_dispatch_modes(dropped: list[Any]) -> None:
    while dropped:
        torch._C._push_on_torch_dispatch_stack(dropped.pop())


@contextmanager
def without_modes(unwanted: Callable[[object], bool] | None = None) -> Iterator[None]:
    """Run as if nothing were watching. Some code takes another path when it notices a mode."""
    stack = drop_function_modes(unwanted or (lambda mode: isinstance(mode, FunctionMode)))
    dropped = drop_dispatch_modes()
    try:
        yield
    finally:
        restore_dispatch_modes(dropped)
        drop_function_modes(lambda mode: True)
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)


_function_depth = torch._C._len_torch_function_stack
