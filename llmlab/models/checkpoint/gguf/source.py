"""A model whose config, tokenizer and tensors are all in GGUF files."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from llmlab.errors import CheckpointError
from llmlab.kernels.formats.packed import Format
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import Layout, module_paths, parameters
from llmlab.models.architecture.param import Params, with_stored_formats
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.folder import Folder
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.checkpoint.gguf import names, rotary, vocabulary
from llmlab.models.checkpoint.gguf.architectures import (
    ARCHITECTURES,
    HARMLESS,
    NOT_IMPLEMENTED,
    completed,
    config_values,
)
from llmlab.models.checkpoint.gguf.architectures.stated import Stated
from llmlab.models.checkpoint.gguf.file import Quantised
from llmlab.models.checkpoint.gguf.parts import open_parts
from llmlab.models.checkpoint.gguf.restoring import restore
from llmlab.models.checkpoint.source import Source
from llmlab.models.tokenizer import Tokenizer
from llmlab.placement.units import Unit


class GgufSource(Source):
    """`file` is in `folder`, which may be on the hub. Only GGUF files there are read.

    An `outline` downloads only headers. It serves for a plan, and cannot be loaded.
    """

    mismatch_advice = "Download or convert the file again."

    def __init__(self, name: str, folder: Folder, file: str, *, outline: bool = False) -> None:
        parts = open_parts(folder, file, outline=outline)
        super().__init__(name, folder.folder, parts[0].path)
        self.commit = folder.commit
        self._path = path = str(parts[0].path)
        self._metadata = Config(parts[0].metadata, path)
        self._tensors = {tensor: part for part in parts for tensor in part.entries}

        architecture = _architecture(self._metadata, path)
        section = _Section(parts[0].metadata, f"{architecture}.")
        options = Config(section, path, f"{architecture}.")
        stated = Stated(architecture, options, dict(self._tensors), path)
        self._from_metadata = Config(config_values(stated), path)
        spec, self._original = families.describe(self._from_metadata)
        self._spec = spec = completed(spec, stated)
        for key in section.unread.intersection(NOT_IMPLEMENTED):
            options.only(key, 0, [0] * (stated.n_blocks + stated.n_drafts))
        for table in rotary.TENSORS if spec.rotaries else ():
            self._tensors.pop(table, None)
        quantised = any(isinstance(f.entries[n], Quantised) for n, f in self._tensors.items())
        self._layout = names.converted(stated, spec, self._original, quantised=quantised)
        self.tiled = ARCHITECTURES[architecture].tiled
        restore(self._tensors, spec, parameters(spec, self._layout), tiled=self.tiled)
        self._unread = [f"{architecture}.{key}" for key in sorted(section.unread - HARMLESS)]

    def config(self) -> Config:
        return self._from_metadata

    def options(self) -> Mapping[str, object]:
        return self._metadata.values

    def describe(self) -> tuple[Spec, Layout]:
        return self._spec, self._layout

    def parameters(self) -> Params:
        def format_of(name: str) -> Format | None:
            return self._tensors[name].format_of(name) if name in self._tensors else None

        return with_stored_formats(parameters(self._spec, self._layout), format_of)

    def modules(self) -> dict[Unit, list[str]]:
        return module_paths(self._spec, self._original)

    def bare_tensors(self, on_demand: bool = False) -> Mapping[str, TensorFile]:
        return self._tensors

    def tensors(self, on_demand: bool = False) -> Mapping[str, TensorFile]:
        if self._unread:
            warnings.warn(
                f"{self._path} has options that llmlab does not apply, so its numbers may not be "
                f"those that were meant: {', '.join(self._unread)}.",
                stacklevel=3,
            )
        return self._tensors

    def generation_config(self) -> Mapping[str, object]:
        return {}  # a file beside this one may be another model's

    def vocabulary(self) -> tuple[Tokenizer | None, frozenset[int]]:
        return vocabulary.read(self._metadata, self._path)


def _architecture(metadata: Config, path: str) -> str:
    kind, architecture = (metadata.values.get(f"general.{key}") for key in ("type", "architecture"))
    if kind == "adapter":
        raise CheckpointError(
            f"{path} is a LoRA adapter, not a model. Merge it into its base with "
            "llama-export-lora, and load the result."
        )
    if kind not in (None, "model") or architecture == "clip":
        what = "projector" if architecture == "clip" else kind
        raise CheckpointError(
            f"{path} is no language model: its kind is {what!r:.80}. Give the model."
        )
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise metadata.error(
            "general.architecture",
            f"is not implemented. llmlab has: {', '.join(ARCHITECTURES)}. Load any other "
            "model in PyTorch yourself: llmlab.diff(module, reference, inputs) finds where two "
            "versions of it differ, and llmlab.watch finds a NaN",
        )
    for key in metadata.values:
        if key.startswith("prism.hadamard."):  # its matrices expect rotated activations
            metadata.only(key)
    return architecture


class _Section(Mapping[str, Any]):
    """The metadata under a prefix. `unread` has the keys never looked up, for a warning."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self._values = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }
        self.unread = set(self._values)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
