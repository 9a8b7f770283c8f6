"""A GGUF file and the options that llama.cpp is to run it with."""

import math
import numbers
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llmlab.errors import CheckpointError, LlmlabError, is_number, unknown, whole_number
from llmlab.models.checkpoint.gguf.parts import starts_as_gguf

# With ggml's number for each.
CACHE_TYPES = {
    **{"f32": 0, "f16": 1, "bf16": 30, "f8_e4m3": 43},
    **{"q8_0": 8, "q5_1": 7, "q5_0": 6, "q4_1": 3, "q4_0": 2, "iq4_nl": 20},
}
_LONGEST_TEXT = 127  # bytes in an override's key or value
_MOST = 2**31 - 1


class LlamaCpp:
    """A GGUF file in llama.cpp, for `verify` and `capture`. It needs the `llamacpp` extra.

        theirs = llmlab.LlamaCpp("model-Q4_K_M.gguf", type_k="q8_0", flash_attn=True)

    The options have llama-cpp-python's names: `rope_freq_base`, `rope_freq_scale`, `type_k`,
    `type_v`, `flash_attn`, `n_gpu_layers`, `n_ubatch`, `n_ctx`, `n_threads` and `kv_overrides`.
    One that is left out is llama.cpp's choice, except that the run stays on the CPU, and the
    context is as long as the run. Nothing is loaded until then.
    """

    path: Path
    options: Mapping[str, Any]

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self.path = _gguf_file(path)
        for name in options.keys() - _OPTIONS.keys():
            raise unknown("llama.cpp option", name, _OPTIONS)
        given = {name: value for name, value in options.items() if value is not None}
        checked = {name: _OPTIONS[name](name, value) for name, value in given.items()}
        if "q" in str(checked.get("type_v")) and checked.get("flash_attn") is False:
            raise LlmlabError(
                f"llama.cpp needs flash attention for a V cache in {checked['type_v']}. Pass "
                "flash_attn=True, or leave type_v out."
            )
        self.options = MappingProxyType(checked)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"LlamaCpp({str(self.path)!r}{options})"


def _gguf_file(given: object) -> Path:
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not name or not isinstance(name, str):
        raise LlmlabError(f"{given!r:.80} is not a path. Give that of a GGUF file.")
    path = Path(os.path.expanduser(name)).absolute()
    if not os.path.isfile(path):
        raise CheckpointError(f'There is no file "{path}". Give the path of a GGUF file.')
    if not starts_as_gguf(path):
        raise CheckpointError(
            f"{path} cannot be read as a GGUF file, and llama.cpp runs no other kind. Convert the "
            "checkpoint with llama.cpp's convert_hf_to_gguf.py."
        )
    return path


def _positive(name: str, value: object) -> float:
    if not is_number(value) or not 1e-30 < value < 1e30:
        raise LlmlabError(
            f"{name} must be a number above zero, not {value!r:.80}. Leave it out for the file's."
        )
    return float(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise LlmlabError(f"{name} must be True or False, not {value!r:.80}.")
    return value


def _cache_type(name: str, value: object) -> str:
    for kind, number in CACHE_TYPES.items():
        if str(value).lower() in (kind, str(number)):
            return kind
    raise unknown(name, value, CACHE_TYPES)


def _overrides(name: str, value: object) -> dict[str, bool | int | float | str]:
    if not isinstance(value, Mapping):
        raise LlmlabError(
            f'{name} maps metadata keys to values, as in {{"llama.rope.freq_base": 1e4}}. '
            f"It cannot be {value!r:.80}."
        )
    checked: dict[str, bool | int | float | str] = {}
    for key, each in value.items():
        if not key or not _fits(key):
            raise LlmlabError(f"{name} has the key {key!r:.80}. Give text of 1 to 127 bytes.")
        if isinstance(each, bool) or _fits(each):
            checked[key] = each
        elif isinstance(each, numbers.Integral):
            checked[key] = whole_number(f"{name}[{key!r}]", each, -(2**63))
        elif is_number(each) and math.isfinite(each):
            checked[key] = float(each)
        else:
            raise LlmlabError(
                f"{name}[{key!r}] is {each!r:.80}. Give a finite number, True or False, or text of "
                "at most 127 bytes."
            )
    return checked


def _fits(text: object) -> bool:
    return isinstance(text, str) and text.isprintable() and len(text.encode()) <= _LONGEST_TEXT


_OPTIONS: dict[str, Callable[[str, object], object]] = {
    "rope_freq_base": _positive,
    "rope_freq_scale": _positive,
    "type_k": _cache_type,
    "type_v": _cache_type,
    "flash_attn": _flag,
    "n_gpu_layers": partial(whole_number, minimum=-1, maximum=_MOST),  # -1 is all of them
    "n_ubatch": partial(whole_number, minimum=1, maximum=_MOST),
    "n_ctx": partial(whole_number, minimum=1, maximum=_MOST),
    "n_threads": partial(whole_number, minimum=1, maximum=512),
    "kv_overrides": _overrides,
}
