"""Reads the files that hold a vocabulary, however an editor or Git has saved them."""

from pathlib import Path

import tokenizers

from llmlab.errors import CheckpointError
from llmlab.models.files import read_json, refuse_placeholder


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    refuse_placeholder(path, data)
    return data


def read_text(path: Path) -> str:
    data = read_bytes(path)
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{path} is not UTF-8 text, from byte {error.start:,}. Download it again."
        ) from None


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        inner = tokenizers.Tokenizer.from_str(text)
        inner.encode("")  # its start and end tokens are looked up only now
    except BaseException as error:  # the library raises a bare Exception, or a panic from Rust
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise CheckpointError(f"{path} is not a valid tokenizer: {error}. Restore it.") from None
    return inner


def read_ids(path: Path) -> dict[str, int]:
    """`vocab.json` or `added_tokens.json`."""
    ids = read_json(path)
    for token, token_id in ids.items():
        if type(token_id) is not int or not 0 <= token_id < 2**31:
            raise CheckpointError(
                f"{path} gives {token!r:.40} the id {token_id!r:.40}, which is no token id. "
                "Restore the file."
            )
    return ids


def read_merges(path: Path) -> list[str]:
    # A byte-level token has no white space in it, so any at a line's ends is an editor's.
    lines = [line.strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line]
    return lines[1:] if lines and lines[0].startswith("#version") else lines
