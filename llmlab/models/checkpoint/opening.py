"""Turns what a user typed into a `Source`."""

import os
import re
from pathlib import Path

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.models.checkpoint.hub import HubSource
from llmlab.models.checkpoint.source import CONFIG, Source

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def open_source(source: object, revision: str | None = None) -> Source:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise LlmlabError(f"{source!r} is not a checkpoint. Give a hub id, a folder or a file.")
    name = os.fspath(source)
    path = Path(os.path.expanduser(name)).absolute()
    if not os.path.exists(path):
        if not isinstance(source, str) or not _HUB_ID.fullmatch(name):
            raise CheckpointError(f"{path} does not exist. Give a hub id, a folder or a file.")
        return HubSource(name, revision)
    if revision is not None:
        raise LlmlabError(f"revision is for hub ids, but {name} is a local path. Leave it out.")
    if path.is_dir():
        return Source(name, path)
    if path.name == CONFIG or path.name.endswith(".safetensors.index.json"):
        return Source(name, path.parent, None if path.name == CONFIG else path)
    if path.suffix != ".safetensors":
        raise CheckpointError(f"{path} is neither {CONFIG} nor safetensors. Give its folder.")
    is_shard = re.search(r"-\d+-of-\d+$", path.stem)
    return Source(name, path.parent, None if is_shard else path)
