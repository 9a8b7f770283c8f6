"""Saved traces, calls and dumps, and the atomic write that every save goes through.

Each is one safetensors file, whose metadata has a JSON document, a format version and a checksum.
"""

import json
import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.models.files import as_path as as_path

PathLike = str | os.PathLike[str]

_VERSIONS = {"trace": 2, "call": 1, "dump": 1}
_OPENERS = {
    "llmlab-trace": "llmlab.load_trace",
    "llmlab-call": "llmlab.replay",
    "llmlab-dump": "llmlab.verify",
}
_SCRATCH = re.compile(r"\.llmlab-(?P<machine>\w{8})-(?P<process>\d{1,9})-\w{12}\.partial")
_LONGEST_SAVE = 24 * 3600  # seconds; on a shared disk, another machine's process cannot be checked


def library_versions() -> dict[str, str]:
    names = ("llmlab", "torch", "numpy", "safetensors", "tokenizers")  # all imported by now
    found = {name: str(sys.modules[name].__version__) for name in names}
    return found | {"python": platform.python_version()}


def versions_with_model_libraries() -> dict[str, str]:
    """For a report on someone else's module: also the libraries that may have made it."""
    names = ("transformers", "peft", "accelerate", "bitsandbytes", "diffusers", "timm")
    loaded = {name: getattr(sys.modules.get(name), "__version__", "") for name in names}
    return library_versions() | {name: version for name, version in loaded.items() if version}


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary file to write, which replaces `path` only if the block finishes."""
    target = Path(os.path.realpath(as_path(path)))
    try:
        if target.exists() and not target.is_file():
            problem = "it is a folder" if target.is_dir() else "it is not an ordinary file"
            raise LlmlabError(f"Cannot write {path}: {problem}. Choose another path.")
        if not target.parent.is_dir():
            raise LlmlabError(
                f"Cannot write {path}: its folder does not exist. Choose another path."
            )
        with _scratch_folder(target.parent) as scratch:
            partial = scratch / "file"
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would make the file private
            # What is written is made on the CPU, whatever the user's default device is.
            is_elsewhere = torch.get_default_device().type != "cpu"
            with torch.device("cpu") if is_elsewhere else nullcontext():
                yield partial
            partial.chmod(mode)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(target)
    except (OSError, SafetensorError) as error:
        why = getattr(error, "strerror", None) or error
        raise LlmlabError(f"Cannot write {path}: {why}. Choose another path.") from None


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A folder for one save. It is a folder because safetensors adds a temporary file of its own.

    A killed process cannot remove its folder. So the name says which machine and process made it,
    and each save first removes those that have been abandoned.
    """
    machine = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
    for other in parent.glob(".llmlab-*.partial"):
        if owner := _SCRATCH.fullmatch(other.name):
            with suppress(OSError):  # its own save may be removing it
                dead = owner["machine"] == machine and not psutil.pid_exists(int(owner["process"]))
                if dead or time.time() - other.stat().st_mtime > _LONGEST_SAVE:
                    shutil.rmtree(other)
    scratch = parent / f".llmlab-{machine}-{os.getpid()}-{secrets.token_hex(6)}.partial"
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
    """The document and the tensors. An error in the block, such as a missing key, means damage."""
    file = as_path(path)
    if not os.path.isfile(file):
        problem = "is a folder" if os.path.isdir(file) else "does not exist"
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
    file = as_path(path)
    if not os.path.isfile(file):
        return False
    try:
        with safe_open(file, "pt") as opened:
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
