"""Reads a dump's arrays, from memory or from files, as CPU tensors of our own.

Pickles are never opened, so nothing in a dump can be executed.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from llmlab.errors import LlmlabError

FORMS = "a mapping of names to arrays, a .safetensors or .npz file, or a folder of .npy files"

# By their names. An array is read only when it is asked for, so one that is dropped never is.
Arrays = Mapping[str, Callable[[], Tensor]]


def in_memory(arrays: Mapping[Any, object]) -> Arrays:
    for name in arrays:
        if not isinstance(name, str):
            raise LlmlabError(
                f'The dump has the key {name!r:.80}. Give names, such as "blocks.0.resid_post".'
            )
    return {name: partial(_copied, name, value) for name, value in arrays.items()}


@contextmanager
def on_disk(path: Path) -> Iterator[Arrays]:
    with _reading(path):
        files = sorted(path.glob("[!.]*.npy")) if path.is_dir() else None
        path.stat()
    if files == []:
        raise LlmlabError(f"The folder {path} has no .npy files. A dump is {FORMS}.")
    if files:
        yield {file.stem: partial(_read, file, file.stem, _npy, file) for file in files}
    elif path.suffix.lower() == ".npz":
        with _reading(path):
            zipped = np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]
        with zipped:
            yield {name: partial(_read, path, name, zipped.get, name) for name in zipped.files}
    else:
        with _reading(path):
            opened: Any = safe_open(path, "pt")
        with opened:
            names = opened.keys()
            yield {name: partial(_read, path, name, opened.get_tensor, name) for name in names}


def _npy(file: Path) -> object:
    with file.open("rb") as opened:
        return np.lib.format.read_array(opened, allow_pickle=False)


def _read(file: Path, name: str, reader: Callable[[Any], object], key: object) -> Tensor:
    with _reading(file):
        value = reader(key)
    return _copied(name, value)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise LlmlabError(f"{file} does not exist. A dump is {FORMS}.") from None
    except Exception as error:  # zip, zlib, NumPy's header parser and safetensors each have theirs
        raise LlmlabError(
            f"Cannot read {file}: it is truncated, damaged or no dump ({error!s:.200}). A dump is "
            f"{FORMS}. Pickles, such as .pt files and arrays of objects, are never opened."
        ) from None


def _copied(name: str, value: object) -> Tensor:
    try:
        tensor = _tensor(value)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    except Exception as error:  # another library's array can raise anything
        raise LlmlabError(
            f"Cannot read {name!r} in the dump as an array of numbers: {error!s:.200}. Give a "
            f"NumPy array or a dense tensor, or leave it out with names={{{name!r}: None}}."
        ) from None


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        return torch.stack([_tensor(part).cpu() for part in value])
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return from_dlpack(value)
    array = np.asarray(value)
    if array.dtype.name == "void16":
        raise TypeError(
            "it holds raw pairs of bytes, which is how .npy files keep bfloat16; save it as "
            "float32 or in safetensors"
        )
    if array.dtype.name == "bfloat16":  # from ml_dtypes, which torch does not know
        return _tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"it is a {type(value).__name__} of dtype {array.dtype}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
