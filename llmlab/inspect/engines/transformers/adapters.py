"""Sees through PEFT's wrappers of a layer, and merges LoRA's updates without changing the layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# A module's parameter by name, in float32 on the CPU. It raises `Unreadable` if it has no values.
Read = Callable[[nn.Module, str], Tensor]


class Unreadable(Exception):
    """What a layer computes with cannot be known from outside."""


def base_layer(module: Any) -> Any:
    """The layer that does the work."""
    while True:
        if "modules_to_save" in module._modules:
            copies = module.modules_to_save
            active = [] if module.disable_adapters else module.active_adapters
            module = next((copies[n] for n in active if n in copies), module.original_module)
        elif "base_layer" in module._modules:
            module = module.base_layer
        else:
            return module


def switches(module: nn.Module) -> list[str]:
    """The settings that decide which updates a wrapper applies."""
    names = ("disable_adapters", "merged", "active_adapters", "scaling")
    return [repr(getattr(module, name, None)) for name in names]


def merged(module: Any, kind: str, base: Tensor, read: Read) -> Tensor:
    """The `"weight"` or `"bias"` of the base layer, with the active adapters' updates."""
    if "base_layer" not in module._modules or module.disable_adapters or module.merged:
        return base
    if "lora_A" not in module._modules or "base_layer" in module.base_layer._modules:
        raise Unreadable
    tensor = base
    for name in module.active_adapters:
        if (update := _update(module, name, kind, read)) is None:
            continue
        tensor = tensor + update * module.scaling[name]
        if name in module.lora_variant:
            is_dora = type(module.lora_variant[name]).__name__ == "DoraLinearVariant"
            if not is_dora or len(module.active_adapters) > 1 or kind == "bias":
                raise Unreadable
            lengths = read(module.lora_magnitude_vector[name], "weight")  # one for each row
            tensor = tensor * (lengths / tensor.norm(dim=1))[:, None]
    return tensor


def _update(module: Any, name: str, kind: str, read: Read) -> Tensor | None:
    with torch.autocast("cpu", enabled=False):
        if name in module.lora_embedding_A:
            return (read(module.lora_embedding_B, name) @ read(module.lora_embedding_A, name)).T
        if name not in module.lora_A:
            return None
        if kind == "weight":
            return read(module.lora_B[name], kind) @ read(module.lora_A[name], kind)
        return None if module.lora_B[name].bias is None else read(module.lora_B[name], kind)
