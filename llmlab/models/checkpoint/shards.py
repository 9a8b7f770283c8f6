"""Chooses a folder's weights, and opens their one file or all their shards."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from llmlab.errors import CheckpointError
from llmlab.models.architecture.config import Config
from llmlab.models.checkpoint import unsupported
from llmlab.models.checkpoint.folder import Folder
from llmlab.models.checkpoint.formats import READERS
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.checkpoint.matching import some
from llmlab.models.files import read_json

_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
USUAL_NAMES = (  # in transformers' order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD = re.compile(r".*-\d+-of-\d+\..*")


def open_files(
    folder: Folder,
    config: Config,
    named: Path | None,
    *,
    runnable: bool = True,
    quantised: bool = False,
    on_demand: bool = False,
) -> dict[str, TensorFile]:
    """The file that holds each tensor, by name. `named` is the file that the user gave, if any.

    With `runnable`, adapters and unknown quantisations are refused. So is any quantisation,
    unless the configs say that the checkpoint is `quantised`. For `on_demand`, see
    `Source.tensors`.
    """

    def check(stored_as: Mapping[str, str], name: str) -> None:
        if runnable:
            unsupported.check_tensors(stored_as, name, stated=quantised)

    chosen = _choose(folder, config, named)
    shards = [chosen]
    if _INDEX.fullmatch(chosen):
        weight_map = _weight_map(folder.require(chosen))
        check(dict.fromkeys(weight_map, ""), folder.name)
        shards, listing = sorted(set(weight_map.values())), folder.listing()
        absent = [s for s in shards if s not in listing and folder.find(s) is None]
        if absent:
            raise folder.lacks(
                f"{some(absent)}, which {chosen} lists", "Download the missing shards."
            )

    files: dict[str, TensorFile] = {}
    remote = folder.open_remote(shards) if on_demand else {}
    for shard in shards:
        if (file := remote.get(shard)) is None:
            check(folder.preview(shard), folder.name)
            path = folder.require(shard)
            file = READERS[path.suffix.lower()](path)
        check({n: e.stored_as for n, e in file.entries.items()}, folder.name)
        for name in file.entries:
            if files.setdefault(name, file) is not file:
                raise CheckpointError(
                    f"{name} is in both {files[name].path} and {file.path}. They may be from "
                    "different saves: download or save the checkpoint again, into an empty folder."
                )
    return files


def _choose(folder: Folder, config: Config, named: Path | None) -> str:
    """The name of the one weights file, or of the index."""
    listing = folder.listing()
    if named is not None:
        if not _SHARD.fullmatch(named.name):
            return named.name
        for index in sorted(filter(_INDEX.fullmatch, listing)):
            same_format = named.suffix in index
            if same_format and named.name in _weight_map(folder.require(index)).values():
                return index
        raise folder.lacks(f"index that lists the shard {named.name}", "Download its *.index.json.")

    if (stated := config.values.get("transformers_weights")) is not None:
        if not isinstance(stated, str) or leaves_folder(stated) or not is_weights(stated):
            raise config.error("transformers_weights", "must name a weights file in its folder")
        return stated
    for name in USUAL_NAMES:
        if name in listing:
            return name
    others = sorted(name for name in listing if is_weights(name) or is_gguf(name))
    if any(map(_SHARD.fullmatch, others)) and not any(map(_INDEX.fullmatch, others)):
        raise folder.lacks(f"index for the shards {some(others)}", "Download its *.index.json.")
    raise folder.lacks(
        "model.safetensors or pytorch_model.bin" + (f", only {some(others)}" if others else ""),
        "Give the path of the file to load." if others else "Give a checkpoint that has weights.",
    )


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or {type(s) for s in weight_map.values()} != {str}:
        raise CheckpointError(f"{index} has no weight_map of tensor names to files. Restore it.")
    for shard in set(weight_map.values()):
        if leaves_folder(shard):
            raise CheckpointError(f"{index} points outside its folder, to {shard}. Restore it.")
        if len(shard) > 255 or Path(shard).suffix.lower() not in READERS:
            raise CheckpointError(f"{index} lists {shard!r:.80}, not a weights file. Restore it.")
    return weight_map


def is_weights(name: str) -> bool:
    return Path(name).suffix.lower() in READERS or bool(_INDEX.fullmatch(name))


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def leaves_folder(name: str) -> bool:
    path = PureWindowsPath(name)  # parses both kinds of slash, and drive letters
    return bool(path.anchor) or ".." in path.parts
