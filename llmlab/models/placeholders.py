"""What a clone or a download leaves in the place of a file."""

import os
from pathlib import Path

from llmlab.errors import CheckpointError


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
