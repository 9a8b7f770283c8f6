"""Where a model's config, tensors and tokenizer come from."""

from collections.abc import Mapping
from pathlib import Path

from llmlab.errors import CheckpointError
from llmlab.models import families
from llmlab.models.checkpoint.shards import open_files
from llmlab.models.checkpoint.tensor_file import TensorFile
from llmlab.models.config import Config
from llmlab.models.json_files import read_json
from llmlab.models.layout import Layout
from llmlab.models.spec import Spec

CONFIG = "config.json"


class Source:
    """A folder of checkpoint files.

    A format that keeps everything in one file overrides `config` and `tensors`, and `describe` if
    it has tensor names of its own.
    """

    def __init__(self, name: str, folder: Path, weights_file: Path | None = None) -> None:
        self.name, self.folder = name, folder
        self.weights_file = weights_file  # set if the user named one
        self.unreachable = False  # if so, `listing` has only what was downloaded before

    def config(self) -> Config:
        path = self.find(CONFIG)
        if path is None:
            raise CheckpointError(f"{self.folder} has no {CONFIG}. Give the checkpoint's folder.")
        return Config(read_json(path), str(path))

    def describe(self) -> tuple[Spec, Layout]:
        """The model's features, and the names under which `tensors` has its parameters."""
        return families.describe(self.config())

    def tensors(self) -> Mapping[str, TensorFile]:
        """The file that holds each tensor, by name. This is where weights are downloaded."""
        return open_files(self)

    def listing(self) -> set[str]:
        return {path.name for path in self.folder.iterdir()}

    def find(self, file: str) -> Path | None:
        """One of the checkpoint's files, such as its tokenizer, or `None` if it has no such."""
        path = self.folder / file
        return path if path.is_file() else None
