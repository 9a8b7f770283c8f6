"""Pickles a user's function, with the code of the user's own modules."""

import inspect
import io
import pickle
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

_CODE = FunctionType, type, ModuleType


class _CodePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """A module outside any installation goes by value: a node may lack it, or have it older."""

    def reducer_override(self, thing: Any) -> Any:
        module = inspect.getmodule(thing) if isinstance(thing, _CODE) else None
        if module is None or not _is_loose(module):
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


def _is_loose(module: ModuleType) -> bool:
    """Whether it is a Python file outside any installation, and the user has not registered it."""
    name, file = module.__name__, vars(module).get("__file__") or ""
    if sys.modules.get(name) is not module or name in cloudpickle.list_registry_pickle_by_value():
        return False
    return name.partition(".")[0] != "llmlab" and _is_loose_file(file)


@cache
def _is_loose_file(file: str) -> bool:
    path = Path(file).resolve()
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return path.suffix == ".py" and not any(
        path.is_relative_to(Path(folder).resolve()) for folder in installed
    )
