"""One commit of a repository on the Hugging Face hub, and the cache's copy of its files."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.hub.errors import explain
from llmlab.progress import download_options

_COMMIT = re.compile(r"[0-9a-f]{40}")


class Repository:
    """A repository, pinned to one commit so that a push during a load cannot mix two versions.

    Each file is downloaded when it is first asked for. If the hub does not answer, the copy in the
    cache is used, and `failure` says what went wrong.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import constants, errors, model_info
        from huggingface_hub.file_download import repo_folder_name

        self.name, self._revision = name, revision or "main"
        self.failure: str | None = None
        self._remote: set[str] = set()
        self._offline_copy = _cached_snapshot(name, self._revision)
        try:
            info = model_info(name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            if not _COMMIT.fullmatch(str(info.sha)):
                raise ValueError("its answer names no commit")
        except Exception as error:  # the HTTP client's errors differ between hub versions
            self.failure = explain(error, name, self._revision)
            if self._offline_copy is None or isinstance(error, errors.RevisionNotFoundError):
                raise CheckpointError(self.failure) from error
            self.folder, self.commit = self._offline_copy, self._offline_copy.name
            if self.commit != revision and not isinstance(error, errors.OfflineModeIsEnabled):
                warnings.warn(
                    f"Using the downloaded copy of {name}, commit {self.commit[:7]}. "
                    f"{self.failure}",
                    stacklevel=5,
                )
        else:
            cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
            self.commit = str(info.sha)
            self.folder = cache / "snapshots" / self.commit
            self._remote = {file.rfilename for file in info.siblings or ()}

    def listing(self) -> set[str]:
        """The paths of all its files, including those in subfolders."""
        here = (path for path in self.folder.rglob("*") if path.is_file())
        return self._remote | {path.relative_to(self.folder).as_posix() for path in here}

    def is_remote(self, file: str) -> bool:
        """Whether the file is on the hub, and not in the cache."""
        return file in self._remote and not (self.folder / file).is_file()

    def fetch(self, file: str) -> Path | None:
        """The local copy of a file, or `None` if there is no such file."""
        from huggingface_hub import hf_hub_download

        path = self.folder / file
        if file in self._remote:
            try:  # given a commit, it makes no request for a file that is in the cache
                hf_hub_download(self.name, file, revision=self.commit, **download_options())
            except Exception as error:
                reason = explain(error, self.name, self._revision)
                raise CheckpointError(f"Downloading {file} failed. {reason}") from error
        if not os.path.isfile(path):
            return None
        if self._offline_copy is None:
            self.use_offline()
        return path

    def peek(self, file: str, n_bytes: int) -> bytes:
        """The start of a file, by a range request. Empty if it is cached or the request fails."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if not self.is_remote(file):
            return b""
        with (
            suppress(Exception),  # the download that follows will retry, or report the failure
            get_session().stream(
                "GET",
                hf_hub_url(self.name, file, revision=self.commit),
                headers=build_hf_headers() | {"Range": f"bytes=0-{n_bytes - 1}"},
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            return next(response.iter_bytes(n_bytes))  # a mirror may ignore the range
        return b""

    def use_offline(self) -> None:
        """Make this commit the one that the branch means in offline mode.

        `huggingface_hub.resolve_revision` does that as soon as it learns of a commit, so a plan or
        a failed download would hide an older, complete copy. Call this once the weights are here.
        """
        known = self._offline_copy.name if self._offline_copy else None
        if self.commit not in (self._revision, known):
            ref = self.folder.parents[1] / "refs" / self._revision
            with suppress(OSError):  # a shared cache may be read-only
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self.commit)
        self._offline_copy = self.folder

    def lacks(self, name: str, what: str, advice: str) -> CheckpointError:
        if self.failure is None:
            return CheckpointError(f"{name} has no {what}. {advice}")
        return CheckpointError(f"The downloaded copy of {name} has no {what}. {self.failure}")


def _cached_snapshot(name: str, revision: str) -> Path | None:
    """The cache's folder for a branch, tag or commit, found without a request."""
    from huggingface_hub import snapshot_download

    try:  # with no patterns, it does not insist that the whole repository is there
        found = snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
    except (OSError, ValueError):  # nothing is cached, or the name is not valid
        return None
    return Path(found) if _COMMIT.fullmatch(Path(found).name) else None


def commit_of(path: Path) -> str | None:
    """The commit, if `path` is in the hub's cache."""
    above = (each for each in (path, *path.parents) if each.parent.name == "snapshots")
    return next((each.name for each in above if _COMMIT.fullmatch(each.name)), None)
