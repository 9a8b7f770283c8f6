"""Pickles a user's function, with the code of the user's own modules."""

import hashlib
import inspect
import io
import linecache
import pickle
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import metadata
from types import FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

from llmlab.nodes.imports import is_loose

_CACHED: Any = type(cache(len))
_CODE = FunctionType, type, ModuleType, _CACHED
_TRITON = "JITFunction", "InterpretedFunction"
_TRITON_OPTIONS = "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline"


class _CodePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """A module outside any installation goes by value: a node may lack it, or have it older."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing).__name__ in _TRITON and type(thing).__module__.startswith("triton."):
            return _reduce_triton(thing)
        module = inspect.getmodule(thing) if isinstance(thing, _CODE) else None
        by_value = module is None or _goes_by_value(module)
        if by_value and isinstance(thing, _CACHED):  # it would pickle itself by name
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        if module is None or not by_value or module.__name__ == "__main__":
            return super().reducer_override(thing)
        cloudpickle.register_pickle_by_value(module)
        try:
            if isinstance(thing, ModuleType):
                return self.dispatch_table[ModuleType](thing)
            return super().reducer_override(thing)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def pickled_code(fn: object) -> bytes:
    file = io.BytesIO()
    _CodePickler(file, pickle.HIGHEST_PROTOCOL).dump(fn)
    return file.getvalue()


def _goes_by_value(module: ModuleType) -> bool:
    """One that the user has registered with cloudpickle goes so anyway, and must stay so."""
    name = module.__name__
    if sys.modules.get(name) is not module or name in cloudpickle.list_registry_pickle_by_value():
        return False
    return name == "__main__" or (is_loose(module) and name.partition(".")[0] not in _packages())


@cache
def _packages() -> frozenset[str]:
    """Those that pip knows of, wherever they lie."""
    return frozenset(metadata.packages_distributions())


def _cached(fn: Callable[..., Any], options: dict[str, Any]) -> Any:
    return lru_cache(**options)(fn)


def _reduce_triton(kernel: Any) -> tuple[Any, ...]:
    """A `triton.jit` function holds a lock and compiled code, and is built from its source."""
    lines = getattr(kernel, "raw_src", None) or inspect.getsourcelines(kernel.fn)[0]
    given = getattr(kernel, "kwargs", None) or vars(kernel)  # the interpreter's has `kwargs`
    options = {name: given[name] for name in _TRITON_OPTIONS if given.get(name)}
    return _jitted, (kernel.fn, list(lines), options)


def _jitted(fn: FunctionType, lines: list[str], options: dict[str, Any]) -> Any:
    import triton

    file = f"<sent from the notebook: {hashlib.sha256(''.join(lines).encode()).hexdigest()[:12]}>"
    linecache.cache[file] = 0, None, ["\n"] * (fn.__code__.co_firstlineno - 1) + lines, file
    fn.__code__ = fn.__code__.replace(co_filename=file)
    return triton.jit(fn, **options)
