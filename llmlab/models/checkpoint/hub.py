"""A checkpoint on the Hugging Face hub."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.models.checkpoint.safetensors_file import stored_types
from llmlab.models.checkpoint.source import CONFIG, Source

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PREVIEW = 2**20  # bytes; enough for the header of some 8,000 tensors


class HubSource(Source):
    """Downloads a file when it is first asked for. All come from the same commit.

    When the hub does not answer, what was downloaded before stands in for it. The repository need
    not have a config.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        if revision is not None and not (isinstance(revision, str) and revision):
            raise LlmlabError(f"revision must name a branch, tag or commit, not be {revision!r}.")
        self.name, self._revision = name, revision or "main"
        self._remote: set[str] = set()
        self._failure: str | None = None
        cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        try:
            info = hub.model_info(
                name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except Exception as error:  # the HTTP client's errors differ between hub versions
            self._failure = self._explain(error)
            commit = _downloaded_commit(cache, self._revision)
            if commit is None or isinstance(error, errors.RevisionNotFoundError):
                raise CheckpointError(self._failure) from error
            if commit != revision and not isinstance(error, errors.OfflineModeIsEnabled):
                warnings.warn(
                    f"Using the downloaded copy of {name}, commit {commit[:7]}. {self._failure}",
                    stacklevel=4,
                )
        else:
            commit, self._remote = str(info.sha), {file.rfilename for file in info.siblings or ()}
            # Asking by revision has the cache note its commit, which offline mode relies on.
            with self._explaining(), suppress(errors.RemoteEntryNotFoundError):
                hub.hf_hub_download(name, CONFIG, revision=self._revision)
        super().__init__(name, cache / "snapshots" / commit)
        self.unreachable = self._failure is not None

    def listing(self) -> set[str]:
        here = (path for path in self.folder.rglob("*") if path.is_file())
        return self._remote | {path.relative_to(self.folder).as_posix() for path in here}

    def find(self, file: str) -> Path | None:
        import huggingface_hub as hub

        path = self.folder / file
        if file in self._remote and not path.is_file():
            with self._explaining(f"Downloading {file} failed. "):
                path = Path(hub.hf_hub_download(self.name, file, revision=self.folder.name))
        return path if path.is_file() else None

    def preview(self, file: str) -> dict[str, str]:
        import huggingface_hub as hub
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if not file.endswith(".safetensors") or (self.folder / file).is_file():
            return {}
        start = b""
        with (
            suppress(Exception),  # the download will meet the same trouble, and retry or report it
            hub.get_session().stream(
                "GET",
                hub.hf_hub_url(self.name, file, revision=self.folder.name),
                headers=build_hf_headers() | {"Range": f"bytes=0-{_PREVIEW - 1}"},
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            start = next(response.iter_bytes(_PREVIEW))  # a mirror may ignore the range
        return stored_types(start)

    def lacks(self, what: str, advice: str) -> CheckpointError:
        if self._failure is None:
            return super().lacks(what, advice)
        return CheckpointError(f"The downloaded copy of {self.name} has no {what}. {self._failure}")

    @contextmanager
    def _explaining(self, context: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise CheckpointError(context + self._explain(error)) from error

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import constants, errors, get_token

        name = self.name
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        access = (
            "check that your token's account has access (`hf auth whoami`)"
            if get_token()
            else "run `hf auth login` or set HF_TOKEN"
        )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return (
                f"Offline mode is on, so {name} at {self._revision!r} cannot be downloaded. Unset "
                "HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or give a folder."
            )
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, and {access}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self._revision!r}. Check the name."
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{name} is neither a local path nor a model on the hub. Check the spelling; for a "
                f"private model, {access}."
            )
        if status == 401:
            return f"The hub rejected your token for {name}. Run `hf auth login`, or fix HF_TOKEN."
        if status in (403, 404):
            return f"The hub answered {status} for {name}. Check the spelling, and {access}."
        if status is not None:
            return f"The hub is busy or down: it answered {status} for {name}. Try again later."
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return (
                f"{name} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}. Make room "
                "there, or set HF_HOME to another folder."
            )
        return (
            f"The hub at {constants.ENDPOINT} cannot be reached for {name} "
            f"({type(error).__name__}: {error!s:.200}). Check the connection, or give a folder."
        )


def _downloaded_commit(cache: Path, revision: str) -> str | None:
    commit = revision
    with suppress(OSError, ValueError):
        commit = (cache / "refs" / revision).read_text().strip()
    return commit if _COMMIT.fullmatch(commit) and (cache / "snapshots" / commit).is_dir() else None
