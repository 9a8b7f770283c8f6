"""Reads the files that hold a vocabulary, and says what is needed of the place that has them."""

from pathlib import Path
from typing import Protocol

import tokenizers

from llmlab.errors import CheckpointError
from llmlab.models.files import read_json, read_text


class Files(Protocol):
    """Where a tokenizer's files are found: a checkpoint's folder, on disk or on the hub."""

    name: str  # what to call the checkpoint in a message
    unreachable: bool  # the hub did not answer, so a file that is not found may still exist

    def listing(self) -> set[str]:
        """The names of the files."""

    def find(self, file: str) -> Path | None:
        """The local path of the file with this name, or `None` if there is none."""


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        inner = tokenizers.Tokenizer.from_str(text)
        inner.encode("")  # an unknown start or end token raises only at the first use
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
    # Byte-level tokens hold no white space, so it is safe to strip what an editor has added.
    lines = [line.strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line]
    return lines[1:] if lines and lines[0].startswith("#version") else lines
