"""A checkpoint's configs and headers in brief, to say how a copy differs without sending them."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from llmlab.models.checkpoint.formats.tensor_file import TensorFile

_LONGEST_VALUE = 80  # characters; a longer one is cut, and given with its digest
_MOST_KEYS = 200  # in a section whose keys are listed one by one


@dataclass(frozen=True)
class Index:
    """The tensors that one file lists. `names`, `shapes` and `types` are digests."""

    names: str
    shapes: str
    types: str
    counts: str  # such as "3 BF16, 18 F32"


def brief_options(options: Mapping[str, object]) -> dict[str, str]:
    """Each value as a short text. The keys of a section, such as `text_config`, are dotted."""
    brief: dict[str, str] = {}
    for key, value in options.items():
        if isinstance(value, dict) and 0 < len(value) <= _MOST_KEYS:
            brief |= {f"{key}.{inner}": _brief(each) for inner, each in value.items()}
        else:
            brief[key] = _brief(value)
    return brief


def index_of(shard: TensorFile) -> Index:
    names = sorted(shard.entries)
    entries = [shard.entries[name] for name in names]
    shapes, types = [entry.shape for entry in entries], [entry.stored_as for entry in entries]
    counts = ", ".join(f"{n:,} {code}" for code, n in sorted(Counter(types).items()))
    return Index(_digest(repr(names)), _digest(repr(shapes)), _digest(repr(types)), counts)


def changed_options(copy: Mapping[str, str], loaded: Mapping[str, str]) -> list[str]:
    return [
        f"{key} is {copy.get(key, 'absent')}, not {loaded.get(key, 'absent')}"
        for key in {**loaded, **copy}
        if copy.get(key) != loaded.get(key)
    ]


def changed_files(copy: Mapping[str, Index], loaded: Mapping[str, Index]) -> list[str]:
    found = [f"it has {file} instead" for file in copy if file not in loaded]
    found[:0] = [f"it does not use {file}" for file in loaded if file not in copy]
    for file, ours in loaded.items():
        theirs = copy.get(file, ours)
        counts = "" if theirs.counts == ours.counts else f" ({theirs.counts}, not {ours.counts})"
        if theirs.names != ours.names:
            found.append(f"the tensors in {file} have other names{counts}")
        elif theirs.types != ours.types:
            found.append(f"the tensors in {file} have other types{counts}")
        elif theirs.shapes != ours.shapes:
            found.append(f"the tensors in {file} have other shapes")
    return found


def _brief(value: object) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:40]}... (digest {_digest(text)})"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
