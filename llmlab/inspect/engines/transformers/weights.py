"""The weights that a live model computes with: adapters merged, dequantised, offloads fetched."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from llmlab.dtypes import dtype_name
from llmlab.inspect.engines.arithmetic import Mismatch, Stored
from llmlab.inspect.engines.transformers import bitsandbytes
from llmlab.inspect.engines.transformers.structure import Structure
from llmlab.models.spec import Spec
from llmlab.placement.units import Unit

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_KNOWN_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm)


def base_layer(module: Any) -> Any:
    """The layer that does the work, under PEFT's wrappers."""
    while True:
        if "modules_to_save" in module._modules:
            copies = module.modules_to_save
            active = [] if module.disable_adapters else module.active_adapters
            module = next((copies[n] for n in active if n in copies), module.original_module)
        elif "base_layer" in module._modules:
            module = module.base_layer
        else:
            return module


class ModuleParameters:
    """Reads one parameter at a time. One that has changed since the run is no longer known."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._as_run = {p.path: _state(structure.find(p.path)) for p in structure.parts.values()}

    def mismatches(self, reference: Spec) -> Sequence[Mismatch]:
        """None: a module need not follow its config, so only its activations are evidence."""
        return ()

    def get(self, unit: Unit, role: str) -> Stored | None:
        local, _, kind = role.rpartition(".")
        part = self._structure.parts.get((unit, local))
        if part is None or kind not in part.params:
            return None
        module = self._structure.find(part.path)
        if module is None or _state(module) != self._as_run[part.path]:
            return None
        layer, param = base_layer(module), part.params[kind]
        if not isinstance(layer, _KNOWN_LAYERS) and not _from_package(layer, "transformers"):
            return None  # what another class's `weight` means is up to that class
        format = bitsandbytes.format_of(layer) if kind == "weight" else None
        tensor = bitsandbytes.dequantised(layer) if format else self._fetch(layer, kind)
        if tensor is None:
            return None
        format, tensor = format or dtype_name(tensor.dtype), tensor.float()
        if param.transposed:  # quantisation replaces GPT-2's Conv1D by a Linear
            tensor = tensor if isinstance(layer, nn.Linear) else tensor.T
            param = replace(param, stored_shape=param.stored_shape[::-1], transposed=False)
        if isinstance(layer, nn.RMSNorm):
            tensor = tensor - self._structure.spec.norm_offset
        if tensor.shape != param.stored_shape:
            return None
        merged = self._adapted(module, kind, tensor)
        if merged is None:
            return None
        return Stored(param.view(merged).reshape(param.shape), param.name, format)

    def _adapted(self, module: Any, kind: str, tensor: Tensor) -> Tensor | None:
        """With LoRA's updates added. `None` under any other kind of active adapter."""
        if "base_layer" not in module._modules or module.disable_adapters or module.merged:
            return tensor
        if "lora_A" not in module._modules or "base_layer" in module.base_layer._modules:
            return None
        for name in module.active_adapters:
            if name in module.lora_variant:
                return None
            if name in module.lora_A:
                layers = [module.lora_B[name], module.lora_A[name]]
                if kind == "bias" and layers[0].bias is None:
                    continue
                factors = [self._fetch(x, kind) for x in layers[: 2 if kind == "weight" else 1]]
            elif name in module.lora_embedding_A:
                tables = (module.lora_embedding_B, module.lora_embedding_A)
                factors = [self._fetch(table, name) for table in tables]
            else:
                continue
            known = [factor.float() for factor in factors if factor is not None]
            if len(known) < len(factors):
                return None
            with torch.autocast("cpu", enabled=False):
                update = known[0] @ known[1] if kind == "weight" else known[0]
            update = update if name in module.lora_A else update.T
            tensor = tensor + update * module.scaling[name]
        return tensor

    def _fetch(self, layer: nn.Module, name: str) -> Tensor | None:
        """A copy of a plain floating-point parameter, on the CPU."""
        tensor = layer._parameters.get(name)
        if tensor is None or type(tensor) not in (nn.Parameter, Tensor):
            return None
        found = self._offloaded(f"{self._paths[layer]}.{name}") if tensor.is_meta else tensor
        if found is None or found.is_meta or found.dtype not in _FLOATS:
            return None
        return found.detach().to("cpu", tensor.dtype, copy=True)

    def _offloaded(self, path: str) -> Tensor | None:
        """accelerate keeps it in a hook, of its own module or of one above it."""
        names = path.split(".")
        for depth in reversed(range(len(names))):
            owner = self._structure.model.get_submodule(".".join(names[:depth]))
            hook = vars(owner).get("_hf_hook")
            for each in getattr(hook, "hooks", [hook]):
                if getattr(each, "offload", False):
                    tensor: Tensor = each.weights_map[".".join(names[depth:])]
                    return tensor
        return None

    @cached_property
    def _paths(self) -> dict[nn.Module, str]:
        return {module: path for path, module in self._structure.model.named_modules()}


def _from_package(layer: object, package: str) -> bool:
    return any(kind.__module__.startswith(f"{package}.") for kind in type(layer).__mro__)


def _state(module: Any) -> object:
    """What changes when a module is edited, cast, replaced, or has its adapters switched."""
    if module is None:
        return None
    tensors = [
        (x.data_ptr(), x.dtype, 0 if x.is_inference() else x._version)
        for x in module.parameters()
        if type(x) is nn.Parameter and not x.is_meta
    ]
    switches = ("disable_adapters", "merged", "active_adapters", "scaling")
    return id(module), tensors, [repr(getattr(module, name, None)) for name in switches]
