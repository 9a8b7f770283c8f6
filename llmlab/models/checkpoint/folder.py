"""The files of a checkpoint, by name, whatever their format."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.files import refuse_broken_link

CONFIG = "config.json"


class Folder:
    """A folder on disk. `HubSource` overrides these methods to download files on demand."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name  # as the user gave it, for messages
        self.folder = folder
        self.unreachable = False  # the hub did not answer, so only earlier downloads are listed
        self.commit: str | None = None  # set if it was named by a hub id

    def listing(self) -> set[str]:
        """The names of its files."""
        try:
            return {path.name for path in self.folder.iterdir()}
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.folder}: {error.strerror}.") from None

    def checkpoints_within(self) -> list[str]:
        """The subfolders that have a config, such as a training run's steps or cached snapshots."""
        found = (
            path for sub in ("*", "snapshots/*") for path in self.folder.glob(f"{sub}/{CONFIG}")
        )
        return sorted(path.parent.relative_to(self.folder).as_posix() for path in found)

    def find(self, file: str) -> Path | None:
        """The local path of the file with this name, or `None` if there is none."""
        path = self.folder / file
        refuse_broken_link(path)
        return path if os.path.isfile(path) else None

    def require(self, file: str) -> Path:
        """Like `find`, but a missing file is an error."""
        path = self.find(file)
        if path is None:
            raise self.lacks(f"file {file}", "Download it.")
        return path

    def preview(self, file: str) -> Mapping[str, str]:
        """Each tensor's type in a file that is not downloaded yet. Empty for a local file."""
        return {}

    def peek(self, file: str, n_bytes: int) -> bytes:
        """The start of a file that is not downloaded yet. Empty for a local file."""
        return b""

    def open_remote(self, files: Iterable[str]) -> Mapping[str, TensorFile]:
        """Those of these weights files whose download can wait for their first read, by name."""
        return {}

    def lacks(self, what: str, advice: str) -> CheckpointError:
        """The error for something that is missing from the folder."""
        return CheckpointError(f"{self.name} has no {what}. {advice}")
