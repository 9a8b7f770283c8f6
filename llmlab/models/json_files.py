"""JSON as editors save it."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.models.placeholders import refuse_placeholder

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
