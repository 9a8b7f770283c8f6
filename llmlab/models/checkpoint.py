"""Opens a checkpoint's weight files, and matches their tensors strictly to a model's parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath

import torch

from llmlab.errors import CheckpointError
from llmlab.models.config import read_json
from llmlab.models.layout import Layout, Params, parameters
from llmlab.models.source import Source
from llmlab.models.spec import Spec
from llmlab.models.tensor_file import TensorFile

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def open_files(source: Source) -> dict[str, TensorFile]:
    """The file that holds each tensor, by name."""
    path = source.weights_file or source.find(_SINGLE) or source.find(_INDEX)
    if path is None and source.unreachable:
        raise _not_downloaded(source, "The weights")
    if path is None:
        others = sorted(
            f for f in source.listing() if f.endswith((".safetensors", ".bin", ".gguf"))
        )
        found = f", only {_some(others)}" if others else ""
        raise CheckpointError(
            f"{source.name} has no {_SINGLE} or {_INDEX}{found}. llmlab reads safetensors: name "
            "the file, or convert the checkpoint with transformers' save_pretrained."
        )
    if path.suffix != ".json":
        file = TensorFile(path)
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
        file = TensorFile(shard_path)
        for name in file.entries:
            if files.setdefault(name, file) is not file:
                raise CheckpointError(f"{name} is in both {files[name].path} and {shard_path}.")
    return files


def match(files: Mapping[str, TensorFile], spec: Spec, layout: Layout, name: str) -> Params:
    """The model's parameters under this checkpoint's names. Any mismatch is an error."""
    if not any(tensor.startswith(layout.prefix) for tensor in files):
        layout = replace(layout, prefix="")
    params = parameters(spec, layout)
    ignored = {
        layout.prefix + layout.block.format(block) + junk
        for block in range(spec.n_blocks)
        for junk in layout.junk
    }

    embed = params["embed"]["embed.weight"]
    head = replace(embed, name=f"{layout.head}.weight")
    if spec.tied and head.name in files:
        if embed.name not in files:  # the head supplies both
            params["embed"]["embed.weight"] = params["head"]["logits.weight"] = head
        elif _same(files, embed.name, head.name):
            ignored.add(head.name)
        else:  # as in transformers, a stored head that differs wins over the flag
            params["head"]["logits.weight"] = head

    expected = {p.name: p.stored_shape for unit in params.values() for p in unit.values()}
    entries = {tensor: files[tensor].entries[tensor] for tensor in expected if tensor in files}
    problems = {
        "Missing": [tensor for tensor in expected if tensor not in files],
        "Unexpected": sorted(files.keys() - expected.keys() - ignored),
        "Wrong shape": [
            f"{tensor} is {list(entry.shape)}, not {list(expected[tensor])}"
            for tensor, entry in entries.items()
            if entry.shape != expected[tensor]
        ],
        "Quantised or integer": [
            f"{tensor} is {entry.dtype_code}"
            for tensor, entry in entries.items()
            if not entry.dtype
        ],
    }
    if any(problems.values()):
        found = " ".join(f"{kind}: {_some(items)}." for kind, items in problems.items() if items)
        raise CheckpointError(
            f"The tensors of {name} do not match its config. {found} Check that config.json "
            "belongs to these weights."
        )
    return params


def _not_downloaded(source: Source, what: str) -> CheckpointError:
    return CheckpointError(
        f"{what} of {source.name} have not been downloaded, and the hub cannot be reached. Check "
        "the connection and HF_HUB_OFFLINE."
    )


def _same(files: Mapping[str, TensorFile], a: str, b: str) -> bool:
    first, second = files[a].entries[a], files[b].entries[b]
    if not first.dtype or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(*(files[n].read(n).view(-1).view(torch.uint8) for n in (a, b)))


def _some(items: Iterable[str], most: int = 6) -> str:
    listed = list(items)
    return "; ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")
