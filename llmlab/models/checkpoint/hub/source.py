"""A checkpoint on the Hugging Face hub."""

import posixpath
from collections.abc import Iterable, Mapping
from pathlib import Path

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.formats.safetensors_file import stored_types
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.checkpoint.hub.remote_file import RemoteFile, concurrently
from llmlab.models.checkpoint.hub.repository import Repository
from llmlab.models.checkpoint.hub.shard import OnDemandShard
from llmlab.models.checkpoint.source import Source

_PREVIEW = 2**20  # bytes; enough for the header of some 8,000 tensors
_TEXT_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "vocab.json",
    "tokenizer.model",
    "tokenizer.json",
)


class HubSource(Source):
    """A repository, or the folder `inside` it. `weights` is the file that was named, if any."""

    def __init__(
        self, name: str, repository: Repository, inside: str = "", weights: str | None = None
    ) -> None:
        folder = repository.folder / inside
        super().__init__(name, folder, folder / weights if weights else None)
        self._repository, self._prefix = repository, posixpath.join(inside, "")
        self.unreachable = repository.failure is not None
        self.commit = repository.commit

    def tensors(self, on_demand: bool = False) -> Mapping[str, TensorFile]:
        for file in _TEXT_FILES:  # before the weights, so a copy with weights works offline
            self.find(file)
        files = super().tensors(on_demand)
        shards = {shard for file in set(files.values()) for shard in file.shards}
        if not any(isinstance(shard, OnDemandShard) for shard in shards):
            self._repository.use_offline()  # a partial copy must not hide an older, complete one
        return files

    def listing(self) -> set[str]:
        files, prefix = self._repository.listing(), self._prefix
        return {file.removeprefix(prefix) for file in files if file.startswith(prefix)}

    def checkpoints_within(self) -> list[str]:
        return sorted(f.rpartition("/")[0] for f in self.listing() if f.endswith("/config.json"))

    def find(self, file: str) -> Path | None:
        return self._repository.fetch(self._prefix + file)

    def preview(self, file: str) -> dict[str, str]:
        if not file.endswith(".safetensors"):
            return {}
        return stored_types(self.peek(file, _PREVIEW))

    def peek(self, file: str, n_bytes: int) -> bytes:
        return self._repository.peek(self._prefix + file, n_bytes)

    def open_remote(self, files: Iterable[str]) -> Mapping[str, TensorFile]:
        repository, prefix = self._repository, self._prefix
        names = [
            file
            for file in files
            if file.lower().endswith(".safetensors") and repository.is_remote(prefix + file)
        ]
        shards = concurrently(lambda n: OnDemandShard(RemoteFile(repository, prefix + n)), names)
        return dict(zip(names, shards, strict=True))

    def lacks(self, what: str, advice: str) -> CheckpointError:
        return self._repository.lacks(self.name, what, advice)
