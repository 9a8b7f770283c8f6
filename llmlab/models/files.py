"""Reads a checkpoint's small files, and recognises what a failed download leaves in their place."""

import json
import os
from itertools import chain
from pathlib import Path
from typing import Any

from llmlab.errors import CheckpointError, LlmlabError

_LARGEST_FILE = 100_000_000
_DEEPEST = 64  # levels; whatever prints or compares a deeper value may overflow the stack


def parse_json(
    data: bytes | str, source: object, failure: type[LlmlabError] = CheckpointError
) -> dict[str, Any]:
    """A JSON object. Bytes may be in any Unicode encoding, with or without a byte order mark."""
    _check_size(len(data), source, failure)
    if isinstance(data, str):  # the second is the mark as Windows' default encoding reads it
        data = data.removeprefix("\ufeff").removeprefix("\xef\xbb\xbf")
    try:
        value = json.loads(data)
    except RecursionError:
        raise _too_deep(source, failure) from None
    except UnicodeDecodeError as error:
        raise failure(
            f"{source} is not UTF-8 text, from byte {error.start:,}. Save it as UTF-8."
        ) from None
    except ValueError as error:
        at = ""
        if isinstance(error, json.JSONDecodeError):
            at = f", near {error.doc[max(error.pos - 20, 0) : error.pos + 20]!r}"
        raise failure(f"{source} is not valid JSON: {error}{at}. Correct or restore it.") from None
    if not isinstance(value, dict):
        raise failure(f"{source} must hold a JSON object, not a {type(value).__name__}.")
    level: list[Any] = [value]
    for _ in range(_DEEPEST):
        members = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise _too_deep(source, failure)
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        _check_size(path.stat().st_size, path, CheckpointError)
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    refuse_placeholder(path, data)
    return parse_json(data, path)


def _check_size(size: int, source: object, failure: type[LlmlabError]) -> None:
    if size > _LARGEST_FILE:
        raise failure(
            f"{source} has {size:,} bytes, and JSON may have {_LARGEST_FILE:,}. Restore it."
        )


def _too_deep(source: object, failure: type[LlmlabError]) -> LlmlabError:
    return failure(f"{source} is nested more than {_DEEPEST} levels deep. Restore it.")


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Raise if the file, of which `start` is the first bytes, is not the real thing."""
    if not start:
        raise CheckpointError(f"{path} is empty. Download it again.")
    text = start[:100].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://"):
        raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    if text.startswith((b"<!doctype", b"<html")):
        raise CheckpointError(f"{path} is a web page. Download the file itself, not its page.")


def refuse_broken_link(path: Path) -> None:
    """A folder that is copied out of the hub's cache can be all links to nothing."""
    if os.path.islink(path) and not os.path.exists(path):
        raise CheckpointError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Download it again, "
            "or copy the folder with its links followed (`cp -rL`)."
        )
