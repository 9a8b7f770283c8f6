"""Finds, replaces and copies the tensors in a module's arguments and results."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Key = tuple[str | int, ...]  # the way to a tensor, such as ("position_embeddings", 0)


def leaves(value: object, key: Key = ()) -> dict[Key, Tensor]:
    """The dense tensors in tuples, lists, mappings and dataclasses. Other objects stay closed."""
    if isinstance(value, Tensor):
        dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
        return {key: value} if dense and value.numel() and not value.is_meta else {}
    parts = (leaves(item, (*key, name)) for name, item in _items(value).items())
    return {name: x for part in parts for name, x in part.items()}


def replaced(value: Any, key: Key, new: object) -> Any:
    """`value` with `new` at `key`. A mutable container keeps its identity: it may be a cache."""
    if not key:
        return new
    items, name = _items(value), key[0]
    items[name] = replaced(items[name], key[1:], new)
    if isinstance(value, tuple):
        return _tuple_like(value, list(items.values()))
    if isinstance(value, list | MutableMapping):
        value[name] = items[name]  # type: ignore[index]
        return value
    if isinstance(value, Mapping):
        return items
    object.__setattr__(value, str(name), items[name])
    return value


def copied(value: Any, convert: Callable[[Tensor], Tensor], seen: dict[int, Any]) -> Any:
    """A deep copy, such as of a KV cache, whose tensors have been through `convert`."""
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, Tensor):
        twin: Any = convert(value)
    elif isinstance(value, torch.Generator):
        twin = value.clone_state()
    elif isinstance(value, np.ndarray | set):
        twin = value.copy()
    elif isinstance(value, tuple):
        twin = _tuple_like(value, [copied(item, convert, seen) for item in value])
    elif isinstance(value, list | dict):
        twin = seen[id(value)] = copy.copy(value)
        for name, item in _items(value).items():
            twin[name] = copied(item, convert, seen)
    elif hasattr(value, "__dict__") and not (
        callable(value) or isinstance(value, Enum | ModuleType)
    ):
        twin = seen[id(value)] = copy.copy(value)
        vars(twin).update({name: copied(x, convert, seen) for name, x in vars(value).items()})
    else:
        return value
    seen[id(value)] = twin
    return twin


def named(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    """A call's arguments by name, or by position where `forward` gives them none."""
    names = _positional(inspect.getattr_static(type(module), "forward"))
    return {**{names[i] if i < len(names) else i: x for i, x in enumerate(args)}, **kwargs}


def spell_key(key: Key) -> str:
    """`position_embeddings[0]`."""
    return "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in key).lstrip(".")


@lru_cache(maxsize=256)
def _positional(forward: Any) -> list[str]:
    if not inspect.isfunction(forward):  # TorchScript's has no signature
        return []
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _items(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return {}


def _tuple_like(value: tuple[Any, ...], items: list[Any]) -> Any:
    return getattr(type(value), "_make", type(value))(items)
