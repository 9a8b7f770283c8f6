"""Checks paths, reads small files, and recognises what a failed download leaves in their place."""

import errno
import json
import os
from itertools import chain
from pathlib import Path
from typing import Any

from llmlab.errors import CheckpointError, LlmlabError

_LARGEST_FILE = 100_000_000  # bytes of JSON
_DEEPEST = 64  # levels of nesting; printing or comparing a deeper value may overflow the stack


def as_path(given: object, failure: type[LlmlabError] = LlmlabError) -> Path:
    """A user's path with `~` expanded. One that no file could have raises `failure`."""
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not name or not isinstance(name, str):
        raise failure(f"{given!r:.80} is not a path. Give the name of a file.")
    try:
        name = os.path.expanduser(name)
        os.lstat(name)
    except ValueError:
        raise failure(
            f"{name!r:.80} is not a path: it has a character that no file's name can, such as a "
            "null byte. Remove that."
        ) from None
    except OSError as error:  # a file that is merely missing is the caller's business
        if error.errno == errno.ENAMETOOLONG:
            raise failure(f"{name!r:.80} is too long for a path. Give a shorter one.") from None
    return Path(name)


def read_bytes(path: Path) -> bytes:
    """A small file's contents. A placeholder that a failed download left is an error."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None
    refuse_placeholder(path, data)
    return data


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without the byte order mark that some editors write."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error, CheckpointError) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        _check_size(path.stat().st_size, path, CheckpointError)
    except OSError as error:
        raise _unreadable(path, error) from None
    return parse_json(read_bytes(path), path)


def parse_json(
    data: bytes | str, source: object, failure: type[LlmlabError] = CheckpointError
) -> dict[str, Any]:
    """A JSON object. Anything else raises `failure`, with a message that names `source`."""
    _check_size(len(data), source, failure)
    try:  # `json.loads` accepts a byte order mark only in bytes
        value = json.loads(data.encode() if isinstance(data, str) else data)
    except RecursionError:
        raise _too_deep(source, failure) from None
    except UnicodeDecodeError as error:
        raise _not_utf8(source, error, failure) from None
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


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot read {path}: {error.strerror}.")


def _not_utf8(source: object, error: UnicodeDecodeError, failure: type[LlmlabError]) -> LlmlabError:
    return failure(f"{source} is not UTF-8 text, from byte {error.start:,}. Save it as UTF-8.")


def _check_size(size: int, source: object, failure: type[LlmlabError]) -> None:
    if size > _LARGEST_FILE:
        raise failure(
            f"{source} has {size:,} bytes, and JSON may have {_LARGEST_FILE:,}. Restore it."
        )


def _too_deep(source: object, failure: type[LlmlabError]) -> LlmlabError:
    return failure(f"{source} is nested more than {_DEEPEST} levels deep. Restore it.")


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Raise if a file that begins with `start` is empty, a Git LFS pointer or a web page."""
    if not start:
        raise CheckpointError(f"{path} is empty. Download it again.")
    text = start[:100].decode("utf-8-sig", "replace").lstrip().lower()
    if text.startswith("version https://"):
        raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    if text.startswith(("<!doctype", "<html")):
        raise CheckpointError(f"{path} is a web page. Download the file itself, not its page.")


def refuse_broken_link(path: Path) -> None:
    """The hub's cache is made of relative links, which break when a folder is copied out of it."""
    if os.path.islink(path) and not os.path.exists(path):
        raise CheckpointError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Download it again, "
            "or copy the folder with its links followed (`cp -rL`)."
        )
