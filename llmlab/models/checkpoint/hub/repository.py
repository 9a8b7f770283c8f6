"""One commit of a repository on the Hugging Face hub, and the cache's copy of its files."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.models.checkpoint.hub.errors import explain
from llmlab.progress import download_options

_COMMIT = re.compile(r"[0-9a-f]{40}")


class Repository:
    """Downloads a file when it is first asked for. A push meanwhile changes nothing.

    When the hub does not answer, what was downloaded before stands in for it, and `failure` says
    what happened.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import constants, errors, model_info

        if revision is not None and not (isinstance(revision, str) and revision):
            raise LlmlabError(f"revision must name a branch, tag or commit, not be {revision!r}.")
        self.name, self._revision = name, revision or "main"
        self.failure: str | None = None
        self._remote: set[str] = set()
        cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        self._ref = cache / "refs" / self._revision  # holds the commit to use offline
        try:
            info = model_info(name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            if not _COMMIT.fullmatch(str(info.sha)):
                raise ValueError("its answer names no commit")
        except Exception as error:  # the HTTP client's errors differ between hub versions
            self.failure = explain(error, name, self._revision)
            self._commit = self._noted_commit() or self._revision
            self.folder = cache / "snapshots" / self._commit
            downloaded = _COMMIT.fullmatch(self._commit) and self.folder.is_dir()
            if not downloaded or isinstance(error, errors.RevisionNotFoundError):
                raise CheckpointError(self.failure) from error
            if self._commit != revision and not isinstance(error, errors.OfflineModeIsEnabled):
                warnings.warn(
                    f"Using the downloaded copy of {name}, commit {self._commit[:7]}. "
                    f"{self.failure}",
                    stacklevel=5,
                )
        else:
            self._commit = str(info.sha)
            self.folder = cache / "snapshots" / self._commit
            self._remote = {file.rfilename for file in info.siblings or ()}

    def listing(self) -> set[str]:
        """The files in all its folders."""
        here = (path for path in self.folder.rglob("*") if path.is_file())
        return self._remote | {path.relative_to(self.folder).as_posix() for path in here}

    def fetch(self, file: str) -> Path | None:
        """The local copy of a file, or `None` if there is no such file."""
        from huggingface_hub import hf_hub_download

        path = self.folder / file
        if file in self._remote and not path.is_file():
            try:
                hf_hub_download(self.name, file, revision=self._commit, **download_options())
            except Exception as error:
                reason = explain(error, self.name, self._revision)
                raise CheckpointError(f"Downloading {file} failed. {reason}") from error
        if not path.is_file():
            return None
        if self._noted_commit() is None:
            self.note_commit()
        return path

    def peek(self, file: str, n_bytes: int) -> bytes:
        """The start of a file that has yet to be downloaded; else, or on any trouble, nothing."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if file not in self._remote or (self.folder / file).is_file():
            return b""
        with (
            suppress(Exception),  # the download will meet the same trouble, and retry or report it
            get_session().stream(
                "GET",
                hf_hub_url(self.name, file, revision=self._commit),
                headers=build_hf_headers() | {"Range": f"bytes=0-{n_bytes - 1}"},
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            return next(response.iter_bytes(n_bytes))  # a mirror may ignore the range
        return b""

    def note_commit(self) -> None:
        """Have offline mode use this commit. Until then, it keeps to an older, complete copy."""
        if self._commit not in (self._revision, self._noted_commit()):
            with suppress(OSError):  # a shared cache may be read-only
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                self._ref.write_text(self._commit)

    def lacks(self, name: str, what: str, advice: str) -> CheckpointError:
        if self.failure is None:
            return CheckpointError(f"{name} has no {what}. {advice}")
        return CheckpointError(f"The downloaded copy of {name} has no {what}. {self.failure}")

    def _noted_commit(self) -> str | None:
        try:
            return self._ref.read_text().strip() or None
        except (OSError, ValueError):
            return None


def commit_of(path: Path) -> str | None:
    """The commit, if `path` is in the hub's cache."""
    above = (each for each in (path, *path.parents) if each.parent.name == "snapshots")
    return next((each.name for each in above if _COMMIT.fullmatch(each.name)), None)
