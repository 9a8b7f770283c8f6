"""Turns what a user typed into a `Source`."""

import os
import re
from pathlib import Path

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.models.checkpoint.hub import HubSource
from llmlab.models.checkpoint.shards import is_weights
from llmlab.models.checkpoint.source import CONFIG, Source
from llmlab.models.checkpoint.unsupported import ADAPTER_CONFIG, adapter
from llmlab.models.json_files import read_json
from llmlab.models.placeholders import refuse_broken_link

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def open_source(source: object, revision: str | None = None) -> Source:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise LlmlabError(f"{source!r} is not a checkpoint. Give a hub id, a folder or a file.")
    name = os.fspath(source)
    path = Path(os.path.expanduser(name)).absolute()
    refuse_broken_link(path)
    if not os.path.exists(path):
        if not isinstance(source, str) or not _HUB_ID.fullmatch(name):
            raise CheckpointError(f"{path} does not exist. Give a hub id, a folder or a file.")
        return HubSource(name, revision)
    if revision is not None:
        raise LlmlabError(f"revision is for hub ids, but {name} is a local path. Leave it out.")
    if path.is_dir():
        return Source(name, path)
    if not path.is_file():
        raise CheckpointError(f"{path} is not an ordinary file. Give a folder or a file in one.")
    if path.name == CONFIG:
        return Source(name, path.parent)
    if path.name == ADAPTER_CONFIG:
        raise adapter(name, read_json(path).get("base_model_name_or_path"))
    if not is_weights(path.name):
        raise CheckpointError(f"{path} is neither {CONFIG} nor a weights file. Give its folder.")
    return Source(name, path.parent, path)
