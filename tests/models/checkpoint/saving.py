"""Writes a checkpoint's tensors again in each of the forms that people have."""

import json

import torch
from safetensors.torch import load_file, save_file

FORMATS = ["safetensors", "zip", "stream"]  # torch.save wrote a bare stream before PyTorch 1.6
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def take_tensors(folder):
    """The folder's tensors. Their file is removed."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def save(folder, tensors, form, shards=1, **options):
    """The paths written, the index last."""
    stem, suffix = ("model", "safetensors") if form == "safetensors" else ("pytorch_model", "bin")
    paths, weight_map = [], {}
    for number in range(shards):
        middle = f"-{number + 1:05}-of-{shards:05}" if shards > 1 else ""
        path = folder / f"{stem}{middle}.{suffix}"
        part = tensors if shards == 1 else dict(list(tensors.items())[number::shards])
        if form == "safetensors":
            save_file({name: tensor.contiguous().clone() for name, tensor in part.items()}, path)
        else:
            torch.save(part, path, _use_new_zipfile_serialization=form == "zip", **options)
        paths.append(path)
        if shards > 1:
            weight_map |= dict.fromkeys(part, path.name)
    if shards > 1:
        paths.append(folder / f"{stem}.{suffix}.index.json")
        paths[-1].write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return paths


def convert(folder, form, shards=1):
    return save(folder, take_tensors(folder), form, shards)
