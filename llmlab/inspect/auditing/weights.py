"""The tensors of a model, a PyTorch module or a checkpoint, to be read one at a time."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from llmlab.dtypes import DTYPES
from llmlab.errors import CheckpointError
from llmlab.inspect.watching.tensors import FLOATS, local
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.param import Params
from llmlab.models.checkpoint.folder import CONFIG, Folder
from llmlab.models.checkpoint.formats.tensor_file import Malformed, TensorFile
from llmlab.models.checkpoint.gguf.parts import open_parts
from llmlab.models.checkpoint.matching import match
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.checkpoint.quantised.file import QuantisedFile, is_unused, presented
from llmlab.models.checkpoint.quantised.group import Stored
from llmlab.models.checkpoint.quantised.methods import read_quantisation
from llmlab.models.checkpoint.shards import open_files
from llmlab.models.checkpoint.source import Source
from llmlab.models.files import read_json
from llmlab.models.model import Model, engine_of

# Older checkpoints of transformers' models hold these buffers.
_BUFFERS = (
    *("mask", "masked_bias", "inv_freq", "position_ids", "running_mean", "num_batches_tracked"),
    *(".attn.bias", ".attention.bias"),  # causal masks, despite the name
)


class Weight(NamedTuple):
    read: Callable[[], Tensor] | None  # None if it holds no floating-point values that can be read
    dtypes: Collection[torch.dtype]  # that it is used in; a tied tensor may be used in two
    is_buffer: bool = False  # so it may be a mask, or zero
    is_stack: bool = False  # of experts' matrices


Weights = tuple[str, dict[str, Weight]]  # a title, then the tensors by name


def of_model(model: Model) -> Weights:
    store = engine_of(model).store
    dtypes: dict[str, dict[torch.dtype, None]] = {}
    for unit, params in store.params.items():
        for param in params.values():
            for name in param.names:
                dtypes.setdefault(name, {})[param.dtype_in(DTYPES[model.settings.dtypes[unit]])] = (
                    None
                )
    stacks = _stacks(store.params)
    weights = {
        name: Weight(partial(store.read, name), dtypes[name], is_stack=name in stacks)
        for name in dtypes
    }
    return model.name, _scales(store.unedited_files()) | weights


def _scales(files: Mapping[str, TensorFile]) -> dict[str, Weight]:
    """Those of quantised weights. They are used in float32, whatever the model's dtype."""
    return {
        stored.name: Weight(partial(_scale_values, stored), ())
        for name, file in files.items()
        if isinstance(file, QuantisedFile)
        for stored in file.scale_tensors(name)
    }


def _scale_values(stored: Stored) -> Tensor:
    stored.file.verify()
    values = stored.values().reshape(stored.file.entries[stored.name].shape).clone()
    stored.file.unmap()
    return values


def _stacks(params: Params) -> set[str]:
    every = (param for unit in params.values() for param in unit.values())
    return {param.name for param in every if param.routed and len(param.stored_shape) == 3}


def of_module(module: nn.Module) -> Weights:
    weights = {}
    for named, is_buffer in ((module.named_parameters(), False), (module.named_buffers(), True)):
        for name, tensor in named:
            x = local(tensor)
            if x is not None and x.dtype in FLOATS and not x.is_meta:
                weights[name] = Weight(partial(_values, x), (), is_buffer)
            else:
                weights[name] = Weight(None, (), is_buffer)
    return str(getattr(module, "name_or_path", "") or type(module).__name__), weights


def _values(x: Tensor) -> Tensor:
    return torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()


def of_checkpoint(source: object, *, find_dtype: bool) -> Weights:
    """Whatever its family. With `find_dtype`, each tensor is used in the config's dtype."""
    opened = open_source(source, gguf=_AnyGguf)
    dtypes: tuple[torch.dtype, ...] = ()
    stacks: set[str] = set()
    if isinstance(opened, _AnyGguf):
        files = opened.tensors()
    else:
        path = opened.find(CONFIG)
        config = Config(read_json(path) if path else {}, str(path))
        if path is None and opened.weights_file is None and opened.checkpoints_within():
            opened.config()  # raises, and names the checkpoints that the folder holds
        if find_dtype and (config.values.get("dtype") or config.values.get("torch_dtype")):
            dtypes = (config.dtype("auto"),)
        stored = open_files(opened, config, opened.weights_file, runnable=False)
        files = _with_weights_whole(opened, config, stored)
        stacks = _stacks(_matched(opened, files))
        files = _with_the_rest(files, stored)
    return opened.name, _scales(files) | {
        name: Weight(
            _reader(file, name),
            dtypes,
            name.endswith(_BUFFERS),
            name in stacks,
        )
        for name, file in files.items()
    }


def _with_weights_whole(
    source: Source, config: Config, stored: Mapping[str, TensorFile]
) -> Mapping[str, TensorFile]:
    """Under a quantisation that llmlab does not read, each tensor is judged as it is stored."""
    try:
        stated = read_quantisation(source, config)
    except CheckpointError:
        return stored
    return presented(stored, stated) if stated else stored


def _with_the_rest(
    files: Mapping[str, TensorFile], stored: Mapping[str, TensorFile]
) -> Mapping[str, TensorFile]:
    """With the scales of activations, and with a malformed weight's tensors as they are stored."""
    whole = {n: file for n, file in files.items() if not isinstance(file.entries[n], Malformed)}
    return {n: file for n, file in stored.items() if is_unused(n) or n in files} | whole


def _matched(source: Source, files: Mapping[str, TensorFile]) -> Params:
    """Where llmlab knows the family, a missing or misshapen tensor is an error, as in `load`."""
    try:
        spec, layout = source.describe()
    except CheckpointError:
        return {}
    entries = {name: file.entries[name] for name, file in files.items()}
    known = all(entry.dtype or name.endswith(_BUFFERS) for name, entry in entries.items())
    if known or any(isinstance(entry, Malformed) for entry in entries.values()):
        return match(files, spec, layout, source.name, source.mismatch_advice)
    return {}


def _reader(file: TensorFile, name: str) -> Callable[[], Tensor] | None:
    if file.entries[name].stored_as in ("F8_E4M3", "F8_E5M2"):
        return partial(_float8, file.path, name)
    return partial(file.read, name) if file.entries[name].dtype else None


def _float8(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


class _AnyGguf(Source):
    """The tensors of a GGUF file, of any architecture."""

    def __init__(self, name: str, folder: Folder, file: str, *, outline: bool = False) -> None:
        super().__init__(name, folder.folder)
        self._parts = open_parts(folder, file, outline=outline)

    def tensors(self, on_demand: bool = False) -> Mapping[str, TensorFile]:
        return {name: part for part in self._parts for name in part.entries}
