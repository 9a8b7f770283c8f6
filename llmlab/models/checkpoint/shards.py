"""Chooses a folder's weights, and opens their one file or all their shards."""

from pathlib import PurePath
from typing import TYPE_CHECKING

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.matching import some
from llmlab.models.checkpoint.safetensors_file import SafetensorsFile
from llmlab.models.checkpoint.tensor_file import TensorFile
from llmlab.models.json_files import read_json

if TYPE_CHECKING:
    from llmlab.models.checkpoint.source import Source

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def open_files(source: "Source") -> dict[str, TensorFile]:
    """The file that holds each tensor, by name."""
    path = source.weights_file or source.find(_SINGLE) or source.find(_INDEX)
    if path is None and source.unreachable:
        raise _not_downloaded(source, "The weights")
    if path is None:
        others = sorted(
            f for f in source.listing() if f.endswith((".safetensors", ".bin", ".gguf"))
        )
        found = f", only {some(others)}" if others else ""
        raise CheckpointError(
            f"{source.name} has no {_SINGLE} or {_INDEX}{found}. llmlab reads safetensors: name "
            "the file, or convert the checkpoint with transformers' save_pretrained."
        )
    if path.suffix != ".json":
        file = SafetensorsFile(path)
        return dict.fromkeys(file.entries, file)

    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(s) is str for s in weight_map.values()):
        raise CheckpointError(f"{path} has no weight_map of tensor names to files. Restore it.")
    files: dict[str, TensorFile] = {}
    for shard in sorted(set(weight_map.values())):
        if PurePath(shard).is_absolute() or ".." in PurePath(shard).parts:
            raise CheckpointError(f"{path} points outside its folder, to {shard}. Restore it.")
        shard_path = source.find(shard)
        if shard_path is None and source.unreachable:
            raise _not_downloaded(source, f"The tensors in {shard}")
        if shard_path is None:
            raise CheckpointError(f"{path} lists the shard {shard}, which is missing. Download it.")
        file = SafetensorsFile(shard_path)
        for name in file.entries:
            if files.setdefault(name, file) is not file:
                raise CheckpointError(f"{name} is in both {files[name].path} and {shard_path}.")
    return files


def _not_downloaded(source: "Source", what: str) -> CheckpointError:
    return CheckpointError(
        f"{what} of {source.name} have not been downloaded, and the hub cannot be reached. Check "
        "the connection and HF_HUB_OFFLINE."
    )
