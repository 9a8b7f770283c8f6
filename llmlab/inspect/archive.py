"""A JSON document and tensors in one safetensors file, with a format version and a checksum."""

import json
import os
import platform
import secrets
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from llmlab.errors import LlmlabError

PathLike = str | os.PathLike[str]

_VERSIONS = {"trace": 1, "call": 1, "dump": 1}
_OPENERS = {
    "llmlab-trace": "llmlab.load_trace",
    "llmlab-call": "llmlab.replay",
    "llmlab-dump": "llmlab.verify",
}


def library_versions() -> dict[str, str]:
    names = ("llmlab", "torch", "numpy", "safetensors", "tokenizers")  # all imported by now
    found = {name: str(sys.modules[name].__version__) for name in names}
    return found | {"python": platform.python_version()}


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise LlmlabError(f"{path!r:.80} is not a path. Give the name of a file.")
    return Path(os.path.expanduser(path))


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary file that takes the place of `path` once it is whole."""
    target = Path(os.path.realpath(as_path(path)))
    if target.is_dir() or not target.parent.is_dir():
        problem = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise LlmlabError(f"Cannot write {path}: {problem}. Choose another path.")
    partial = target.with_name(f".llmlab-{secrets.token_hex(6)}.partial")
    try:
        partial.touch(exist_ok=False)
        try:
            mode = partial.stat().st_mode  # safetensors would make the file private
            yield partial
            partial.chmod(mode)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        why = getattr(error, "strerror", None) or error
        raise LlmlabError(f"Cannot write {path}: {why}. Choose another path.") from None


def write(
    path: PathLike, kind: str, document: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    text = json.dumps(document, separators=(",", ":"))
    packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
    header = {
        "format": f"llmlab-{kind}",
        "version": str(_VERSIONS[kind]),
        "document": text,
        "crc32": _checksum(text, packed),
    }
    with replacing(path) as partial:
        save_file(packed, partial, header)


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """The document and tensors. Whatever is missing from them, in the block, counts as damage."""
    file = as_path(path)
    if not file.is_file():
        problem = "is a folder" if file.is_dir() else "does not exist"
        raise LlmlabError(f"{file} {problem}. Give the file of a saved {kind}.")
    advice = f"Copy it again, or save the {kind} again."
    try:
        with safe_open(file, "pt") as opened:
            header = opened.metadata() or {}
            _check_format(file, header, kind)
            names = opened.keys()
            tensors = {name: opened.get_tensor(name).clone() for name in names}
    except OSError as error:
        raise LlmlabError(f"Cannot read {file}: {error}. Check its permissions.") from None
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise LlmlabError(
            f"{file} is truncated, damaged or not a saved {kind} ({error}). {advice}"
        ) from None
    text = header.get("document", "")
    if header.get("crc32") != _checksum(text, tensors):
        raise LlmlabError(f"{file} is damaged: its checksum does not match. {advice}")
    try:
        yield json.loads(text), tensors
    except (LlmlabError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise LlmlabError(f"{file} is damaged: {error!r}. {advice}") from None


def is_ours(path: PathLike) -> bool:
    """Whether this is a file that `write` made, as opposed to a checkpoint."""
    try:
        with safe_open(as_path(path), "pt") as opened:
            return (opened.metadata() or {}).get("format") in _OPENERS
    except (OSError, SafetensorError):
        return False


def _check_format(file: Path, header: Mapping[str, str], kind: str) -> None:
    found, version = header.get("format", ""), header.get("version", "")
    if found != f"llmlab-{kind}":
        opener = _OPENERS.get(found, "llmlab.load, if it is a checkpoint")
        raise LlmlabError(f"{file} is not a saved {kind}. Open it with {opener}.")
    if int(version) < 1:
        raise ValueError(f"its format version is {version}")
    if int(version) > _VERSIONS[kind]:
        raise LlmlabError(
            f"{file} was written by a newer llmlab: its format version is {version}, and this one "
            f"reads up to {_VERSIONS[kind]}. Upgrade llmlab."
        )


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
