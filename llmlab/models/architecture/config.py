"""Reads `config.json` strictly: every value is checked, and every error names its key."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch

from llmlab.dtypes import is_auto, parse_dtype
from llmlab.errors import CheckpointError, LlmlabError

_REQUIRED: Any = object()
_LARGEST_SIZE = 2**31 - 1  # masks count positions in int32
_POSITIVE = "a number from 1e-30 to 1e30"  # well within float32
MOST_BLOCKS = 4096
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
}


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 <= value <= 1e30


class Config:
    """One JSON object. Where several keys are given, they are spellings of the same option."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.values, self._source, self._prefix = values, source, prefix

    def error(self, key: str, problem: str) -> CheckpointError:
        value = json.dumps(self.values.get(key))
        return CheckpointError(f"{self._source}: {self._prefix}{key} = {value:.200} {problem}.")

    def defaulting(self, **defaults: Any) -> "Config":
        """With values for the keys that are absent. A null stays, and so can mean "none"."""
        return Config({**defaults, **self.values}, self._source, self._prefix)

    def overriding(self, **values: Any) -> "Config":
        return Config({**self.values, **values}, self._source, self._prefix)

    def size(
        self, *keys: str, default: Any = _REQUIRED, least: int = 1, most: int = _LARGEST_SIZE
    ) -> int:
        key, value = self._find(keys, default)
        if key and (type(value) is not int or not least <= value <= most):
            raise self.error(key, f"must be a whole number from {least} to {most:,}")
        return int(value)

    def number(self, *keys: str, default: float) -> float:
        key, value = self._find(keys, default)
        if key and not (_is_positive(value) or (type(value) in (int, float) and value == 0)):
            raise self.error(key, f"must be zero or {_POSITIVE}")
        return float(value)

    def positive(self, *keys: str, default: Any = _REQUIRED) -> float:
        key, value = self._find(keys, default)
        if key and not _is_positive(value):
            raise self.error(key, f"must be {_POSITIVE}")
        return float(value)

    def positives(self, key: str, length: int) -> tuple[float, ...]:
        _, values = self._find((key,), _REQUIRED)
        if type(values) is not list or len(values) != length or not all(map(_is_positive, values)):
            raise self.error(key, f"must be a list of {length} entries, each {_POSITIVE}")
        return tuple(map(float, values))

    def flag(self, key: str, *, default: bool) -> bool:
        """Absent means `default`; null means false, as it does in transformers."""
        value = self.values.get(key, default)
        if value not in (True, False, None):
            raise self.error(key, "must be true or false")
        return bool(value)

    def choice(self, key: str, known: Collection[str], *, default: str) -> str:
        _, value = self._find((key,), default)
        if not isinstance(value, str) or value not in known:
            raise self.error(key, f"is not implemented. llmlab has: {', '.join(known)}")
        return value

    def activation(self, key: str, *, default: str) -> str:
        return _ACTIVATIONS[self.choice(key, _ACTIVATIONS, default=default)]

    def dtype(self, asked: object) -> torch.dtype:
        """The one asked for; for `"auto"` the config's or its text model's, else float32."""
        if not is_auto(asked):
            return parse_dtype(asked)
        key = "dtype" if self.values.get("dtype") is not None else "torch_dtype"
        if self.values.get(key) is None and isinstance(self.values.get("text_config"), dict):
            return self.section("text_config").dtype(asked)
        try:
            return parse_dtype(self.values.get(key) or "float32")
        except LlmlabError:
            raise self.error(
                key, 'is not one to run in. Pass one, such as dtype="float32"'
            ) from None

    def section(self, key: str) -> "Config":
        _, value = self._find((key,), {})
        if not isinstance(value, dict):
            raise self.error(key, "must be an object")
        return Config(value, self._source, f"{self._prefix}{key}.")

    def only(self, key: str, *implemented: object) -> None:
        """Refuse an option that changes the mathematics, unless it is absent, null or as given."""
        if self.values.get(key) not in (None, *implemented):
            raise self.error(
                key,
                "changes the model's mathematics and is not implemented, so it cannot be loaded",
            )

    def quotient(self, whole: int, parts: int, what: str) -> int:
        if whole % parts:
            raise CheckpointError(f"{self._source}: {what} ({whole} is no multiple of {parts}).")
        return whole // parts

    def _find(self, keys: tuple[str, ...], default: Any) -> tuple[str | None, Any]:
        present = [key for key in keys if self.values.get(key) is not None]
        if not present:
            if default is _REQUIRED:
                raise CheckpointError(f"{self._source} has no {self._prefix}{keys[0]}. Add it.")
            return None, default
        for other in present[1:]:
            if self.values[other] != self.values[present[0]]:
                raise self.error(other, f"contradicts {present[0]}. Remove one of them")
        return present[0], self.values[present[0]]
