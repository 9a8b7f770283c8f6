"""JSON as editors save it."""

import json
from pathlib import Path
from typing import Any

from llmlab.errors import CheckpointError, LlmlabError


def parse_json(
    data: bytes | str, source: object, failure: type[LlmlabError] = CheckpointError
) -> dict[str, Any]:
    """A JSON object. Bytes may be in any Unicode encoding, with or without a byte order mark."""
    try:
        value = json.loads(data.removeprefix("\ufeff") if isinstance(data, str) else data)
    except (ValueError, RecursionError) as error:
        raise failure(f"{source} is not valid JSON: {error}. Restore the file.") from None
    if not isinstance(value, dict):
        raise failure(f"{source} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
