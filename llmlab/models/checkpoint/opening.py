"""Turns what a user typed into a `Source`."""

import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.models.checkpoint.folder import CONFIG, Folder
from llmlab.models.checkpoint.gguf.parts import starts_as_gguf
from llmlab.models.checkpoint.gguf.source import GgufSource
from llmlab.models.checkpoint.hub.repository import Repository, commit_of
from llmlab.models.checkpoint.hub.source import HubSource
from llmlab.models.checkpoint.matching import some
from llmlab.models.checkpoint.shards import is_gguf, is_weights, leaves_folder
from llmlab.models.checkpoint.source import Source
from llmlab.models.checkpoint.unsupported import ADAPTER_CONFIG, adapter
from llmlab.models.files import as_path, read_json, refuse_broken_link

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?+)(?:/|$)(.*)", re.ASCII)
_ADDRESS = re.compile(r"https?://[^/]+/([^/]+/[^/?#]+)(?:/(?:blob|resolve|tree)/[^/]+([^?#]*))?.*")

Gguf = Callable[..., Source]  # takes what `GgufSource` takes


def open_source(
    source: object, revision: str | None = None, *, outline: bool = False, gguf: Gguf = GgufSource
) -> Source:
    """With `outline`, the caller needs only the model's shape, so no weights are downloaded.

    `gguf` opens a GGUF file.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not name or not isinstance(name, str):
        raise LlmlabError(f"{source!r:.80} is not a checkpoint. Give a hub id, a folder or a file.")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise LlmlabError(f"revision must name a branch, tag or commit, not be {revision!r:.80}.")
    path = as_path(name, CheckpointError).absolute()
    refuse_broken_link(path)
    if not os.path.exists(path):
        if isinstance(source, str) and (on_hub := _hub_id(name)):
            return _open_on_hub(name, *on_hub, revision, outline, gguf)
        if address := _ADDRESS.fullmatch(name):
            hub_id = address[1] + (address[2] or "").rstrip("/")
            raise CheckpointError(f"{name} is a web address. Give the hub id, {hub_id!r}.")
        raise CheckpointError(
            f'"{path}" does not exist. Give a folder, a file, or a hub id such as "owner/model" or '
            '"owner/model/file.gguf".'
        )
    if revision not in (None, commit_of(path)):
        raise LlmlabError(f"revision is for hub ids, but {name} is a local path. Leave it out.")
    if path.is_dir():
        return Source(name, path)
    if not path.is_file():
        raise CheckpointError(f"{path} is not an ordinary file. Give a folder or a file in one.")
    return _open_file(name, path, gguf)


def open_commit(name: str, commit: str) -> Source:
    """A checkpoint on the hub, even if the working directory has a path of the same name."""
    on_hub = _HUB_ID.fullmatch(name)
    if on_hub is None:
        raise CheckpointError(f'{name!r:.80} is not a hub id. Give one such as "owner/model".')
    return _open_on_hub(name, on_hub[1], on_hub[2].rstrip("/"), commit, False, GgufSource)


def _open_file(name: str, path: Path, gguf: Gguf) -> Source:
    if path.name == CONFIG:
        return Source(name, path.parent)
    if path.name == ADAPTER_CONFIG:
        raise adapter(name, read_json(path).get("base_model_name_or_path"))
    if is_gguf(path.name) or starts_as_gguf(path):
        return gguf(name, Folder(str(path.parent), path.parent), path.name)
    if not is_weights(path.name):
        raise _not_a_checkpoint_file(path)
    return Source(name, path.parent, path)


def _hub_id(name: str) -> tuple[str, str] | None:
    """A repository and a path within it, unless `name` looks more like a mistyped local path."""
    match = _HUB_ID.fullmatch(name)
    if match is None or leaves_folder(match[2]):
        return None
    first, slash, _ = name.partition("/")
    is_path = match[2] or is_weights(name) or is_gguf(name)
    if is_path and (not slash or os.path.isdir(first)):
        return None
    return match[1], match[2].rstrip("/")


def _open_on_hub(
    name: str, hub_id: str, inside: str, revision: str | None, outline: bool, gguf: Gguf
) -> Source:
    repository = Repository(hub_id, revision)
    listing = repository.listing()
    if not inside or any(file.startswith(f"{inside}/") for file in listing):
        return HubSource(name, repository, inside)
    if inside not in listing:
        alike = sorted(file for file in listing if Path(file).suffix == Path(inside).suffix)
        advice = f"It has {some(alike, 30)}." if alike else "Check the spelling."
        raise repository.lacks(hub_id, f"file or folder {inside}", advice)
    folder, file = posixpath.split(inside)
    if is_gguf(file):  # it holds its own config and tokenizer
        beside = HubSource(posixpath.join(hub_id, folder).rstrip("/"), repository, folder)
        source = gguf(name, beside, file, outline=True)  # from the header: fails early
        if not outline:
            source = gguf(name, beside, file)
            repository.use_offline()
        return source
    if file != CONFIG and not is_weights(file):
        raise _not_a_checkpoint_file(name)
    return HubSource(name, repository, folder, None if file == CONFIG else file)


def _not_a_checkpoint_file(file: object) -> CheckpointError:
    return CheckpointError(f"{file} is neither {CONFIG} nor a weights file. Give its folder.")
