"""JSON as editors save it."""

import json
from pathlib import Path
from typing import Any

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.models.placeholders import refuse_placeholder

_LARGEST_FILE = 100_000_000


def parse_json(
    data: bytes | str, source: object, failure: type[LlmlabError] = CheckpointError
) -> dict[str, Any]:
    """A JSON object. Bytes may be in any Unicode encoding, with or without a byte order mark."""
    if isinstance(data, str):  # the second is the mark as Windows' default encoding reads it
        data = data.removeprefix("\ufeff").removeprefix("\xef\xbb\xbf")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise failure(f"{source} is not valid JSON: {error}. Restore the file.") from None
    if not isinstance(value, dict):
        raise failure(f"{source} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        if (size := path.stat().st_size) > _LARGEST_FILE:
            raise CheckpointError(
                f"{path} has {size:,} bytes, and JSON may have {_LARGEST_FILE:,}. Restore the file."
            )
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    refuse_placeholder(path, data)
    return parse_json(data, path)
