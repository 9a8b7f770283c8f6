"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.models.config import Config, read_json

CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Source:
    """A folder of checkpoint files."""

    def __init__(self, name: str, folder: Path, weights_file: Path | None = None) -> None:
        self.name, self.folder = name, folder
        self.weights_file = weights_file  # set if the user named one
        self.unreachable = False  # if so, `listing` has only what was downloaded before

    def config(self) -> Config:
        path = self.find(CONFIG)
        if path is None:
            raise CheckpointError(f"{self.folder} has no {CONFIG}. Give the checkpoint's folder.")
        return Config(read_json(path), str(path))

    def listing(self) -> set[str]:
        return {path.name for path in self.folder.iterdir()}

    def find(self, file: str) -> Path | None:
        path = self.folder / file
        return path if path.is_file() else None


class HubSource(Source):
    """Downloads a file when it is first asked for. All come from the same commit."""

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub as hub

        with _hub_errors(name, revision):
            config = Path(hub.hf_hub_download(name, CONFIG, revision=revision))
        super().__init__(name, config.parent)
        self._commit = self.folder.name
        self._remote: set[str] | None = None

    def listing(self) -> set[str]:
        import huggingface_hub as hub

        if self._remote is None:
            try:
                self._remote = set(hub.list_repo_files(self.name, revision=self._commit))
            except Exception:  # offline; the HTTP client's errors differ between hub versions
                self._remote, self.unreachable = set(), True
        return self._remote | super().listing()

    def find(self, file: str) -> Path | None:
        import huggingface_hub as hub

        if super().find(file) is None and file in self.listing():
            with _hub_errors(self.name, self._commit):
                hub.hf_hub_download(self.name, file, revision=self._commit)
        return super().find(file)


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


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{name} is neither a local path nor a model on the hub. Check the spelling; for a "
            "private model, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no revision {revision!r}. Check the name.") from error
    except errors.LocalEntryNotFoundError as error:
        raise CheckpointError(
            f"{name} is not a local path, and the hub did not deliver it. Check the spelling, the "
            "connection and HF_HUB_OFFLINE."
        ) from error
    except errors.EntryNotFoundError as error:
        raise CheckpointError(f"{name} has no {CONFIG}. Give a transformers model.") from error
    except OSError as error:
        raise CheckpointError(f"Downloading {name} failed: {error}") from error
