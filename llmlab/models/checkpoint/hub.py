"""A checkpoint on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.source import CONFIG, Source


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
