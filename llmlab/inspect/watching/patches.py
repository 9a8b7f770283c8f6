"""Intercepts calls for as long as any watch is open.

The classes are patched and not the instances, so that a module can be copied or pickled inside the
block, and so that an interrupt unwinds us as it would not unwind a pair of hooks.
"""

import copy
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper, wraps
from typing import Any

from torch.compiler import is_dynamo_compiling

# Given the function that it stands in for, then that function's arguments.
Handler = Callable[..., Any]

_ABSENT = object()
_lock = threading.Lock()


@dataclass
class _Patch:
    before: object  # what the owner itself held, if anything
    handlers: tuple[Handler, ...] = ()


_patches: dict[tuple[int, str], _Patch] = {}


@contextmanager
def intercepting(owner: Any, name: str, handler: Handler) -> Iterator[None]:
    """Send calls of a function through `handler`. Watches may open and close in any order."""
    key = id(owner), name
    with _lock:
        if key not in _patches:
            patch = _patches[key] = _Patch(vars(owner).get(name, _ABSENT))
            stand_in = _stand_in(getattr(owner, name), patch)
            is_instance = not isinstance(owner, type) and hasattr(owner, "__call__")  # noqa: B004
            _set(owner, name, _Copyable(stand_in, patch.before) if is_instance else stand_in)
        patch = _patches[key]
        patch.handlers += (handler,)
    try:
        yield
    finally:
        with _lock:
            patch.handlers = tuple(each for each in patch.handlers if each is not handler)
            if not patch.handlers:
                del _patches[key]
                if patch.before is _ABSENT:
                    delattr(owner, name)
                elif getattr(vars(owner).get(name), "patch", None) is patch:  # still ours
                    _set(owner, name, patch.before)


def _set(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value


def _stand_in(original: Callable[..., Any], patch: _Patch) -> Callable[..., Any]:
    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        run = original
        for handler in patch.handlers:
            run = partial(handler, run)
        return run(*args, **kwargs)

    call.patch = patch  # type: ignore[attr-defined]
    return call


class _Copyable:
    """Stands in for a function that an instance holds. A copy gets the function itself."""

    def __init__(self, call: Callable[..., Any], original: object) -> None:
        update_wrapper(self, call)
        self._call, self._original = call, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        return copy.deepcopy(self._original, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._original,), 0)
