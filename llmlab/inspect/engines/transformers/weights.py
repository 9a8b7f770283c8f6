"""The weights that a live model computes with: adapters merged, dequantised, offloads fetched."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from llmlab.dtypes import DTYPES
from llmlab.inspect.engines.arithmetic import Mismatch, Stored
from llmlab.inspect.engines.transformers import adapters, bitsandbytes
from llmlab.inspect.engines.transformers.adapters import Unreadable
from llmlab.inspect.engines.transformers.structure import Part, Structure
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.spec import Spec
from llmlab.placement.units import Unit

_FORMATS = {dtype: name for name, dtype in DTYPES.items()} | {torch.float64: "float32"}
_KNOWN_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Conv1d)


class ModuleParameters:
    """Reads one parameter at a time. One that has changed since the run is no longer known."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._as_run = {key: self._state(part) for key, part in structure.parts.items()}

    def mismatches(self, reference: Spec) -> Sequence[Mismatch]:
        """None: a module need not follow its config, so only its activations are evidence."""
        return ()

    def get(self, unit: Unit, role: str) -> Stored | None:
        local, _, kind = role.rpartition(".")
        part = self._structure.parts.get((unit, local))
        if part is None or kind not in part.params:
            return None
        module = self._structure.find(part.path)
        if module is None or self._state(part) != self._as_run[unit, local]:
            return None
        try:
            return self._read(module, part.params[kind])
        except Unreadable:
            return None

    def _state(self, part: Part) -> object:
        """What changes when a module is edited, cast, replaced, or has its adapters switched."""
        if (module := self._structure.find(part.path)) is None:
            return None
        tensors = [
            (x.data_ptr(), x.dtype, 0 if x.is_inference() else x._version)
            for x in (*module.parameters(part.is_layer), *module.buffers(False))
            if type(x) in (nn.Parameter, Tensor) and not x.is_meta
        ]
        return id(module), tensors, adapters.switches(module)

    def _read(self, module: nn.Module, param: Param) -> Stored:
        layer, kind = adapters.base_layer(module), param.name.rpartition(".")[2]
        if layer is not module and kind not in ("weight", "bias"):
            raise Unreadable  # an adapter of a bare tensor, such as the stacked experts
        if not isinstance(layer, _KNOWN_LAYERS) and not _is_transformers_own(layer):
            raise Unreadable  # what another class's `weight` means is up to that class
        if kind == "weight" and (format := bitsandbytes.format_of(layer)):
            base = bitsandbytes.dequantised(layer)
        else:
            base = self._fetch(layer, kind)
            format = _FORMATS[_own(layer)[kind].dtype]
        if (
            param.transposed and not param.routed
        ):  # quantisation replaces GPT-2's Conv1D by a Linear
            base = base if isinstance(layer, nn.Linear) else base.T
            param = replace(param, stored_shape=param.stored_shape[::-1], transposed=False)
        if isinstance(layer, nn.RMSNorm):
            base = base - self._structure.spec.norm.offset
        if base.shape != param.stored_shape:
            raise Unreadable
        tensor = adapters.merged(module, kind, base, self._fetch)
        update = None if tensor is base else param.view(tensor - base).reshape(param.shape)
        return Stored(param.view(tensor).reshape(param.shape), param.name, format, update)

    def _fetch(self, layer: nn.Module, name: str) -> Tensor:
        """A copy of a plain floating-point parameter, in float32 on the CPU."""
        tensor = _own(layer).get(name)
        if tensor is None or type(tensor) not in (nn.Parameter, Tensor):
            raise Unreadable
        found = self._offloaded(f"{self._paths[layer]}.{name}") if tensor.is_meta else tensor
        if found.is_meta or not {found.dtype, tensor.dtype} <= _FORMATS.keys():
            raise Unreadable
        return found.detach().to("cpu", tensor.dtype, copy=True).float()

    def _offloaded(self, path: str) -> Tensor:
        """accelerate keeps it in a hook, of its own module or of one above it."""
        names = path.split(".")
        for depth in reversed(range(len(names))):
            owner = self._structure.model.get_submodule(".".join(names[:depth]))
            hook = vars(owner).get("_hf_hook")
            for each in getattr(hook, "hooks", [hook]):
                if getattr(each, "offload", False):
                    tensor: Tensor = each.weights_map[".".join(names[depth:])]
                    return tensor
        raise Unreadable

    @cached_property
    def _paths(self) -> dict[nn.Module, str]:
        return {module: path for path, module in self._structure.model.named_modules()}


def _is_transformers_own(layer: object) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(layer).__mro__)


def _own(layer: Any) -> dict[str, Any]:
    """Its parameters and buffers. A router's selection bias is one of those."""
    return {**layer._buffers, **layer._parameters}
