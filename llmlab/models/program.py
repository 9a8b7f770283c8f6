"""Settings, resolved against a model: the kernels that each unit runs and the sites that it has.

Building a `Program` is what validates settings. It touches no weights.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from llmlab.dtypes import DTYPES, dtype_name
from llmlab.errors import LlmlabError, UnsupportedError
from llmlab.kernels import registry
from llmlab.kernels.conformance.checking import distrust
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import Kernel
from llmlab.models.settings import Settings
from llmlab.models.sites import Site, unit_sites
from llmlab.models.spec import Spec
from llmlab.placement.devices import Device
from llmlab.placement.units import Unit, describe_unit


@dataclass(frozen=True)
class Binding:
    kernel: Kernel
    options: Mapping[str, Any]  # all that are known before a pass
    passed_over: tuple[str, ...]  # why each faster backend was not taken


@dataclass(frozen=True)
class UnitProgram:
    unit: Unit
    device: Device
    dtype: torch.dtype
    bindings: Mapping[str, Binding]  # by op, for the ops that it runs
    sites: dict[str, Site]  # by local name


class Program:
    def __init__(self, spec: Spec, settings: Settings) -> None:
        if len(settings.dtypes) != spec.n_blocks + 2:
            raise LlmlabError(
                f"These settings are for {len(settings.dtypes) - 2} blocks, and the model has "
                f"{spec.n_blocks}. Start from model.settings."
            )
        self.settings = settings
        self.revision = registry.revision()
        self.units: dict[Unit, UnitProgram] = {}
        previous = None
        for unit in settings.dtypes:
            previous = self.units[unit] = _bind_unit(spec, settings, unit, previous)
        self.sites = {s.name: s for unit in self.units.values() for s in unit.sites.values()}
        self.reads_disk = any(unit.device.home is None for unit in self.units.values())


def ops_of_unit(spec: Spec, unit: Unit) -> set[str]:
    """The ops that a unit runs under some settings."""
    sites = unit_sites(spec, unit, None, transfer=unit != "embed", fused=False)
    return {op for op in OPS if any(site.op == op for site in sites)}


def _bind_unit(
    spec: Spec, settings: Settings, unit: Unit, previous: UnitProgram | None
) -> UnitProgram:
    device, dtype = settings.placement._devices[unit], DTYPES[settings.dtypes[unit]]
    device.compute.check_present()
    _require(device.compute.refusal(None, dtype), None, f"Cannot put {describe_unit(unit)} there")
    transfer = previous is not None and (previous.device, previous.dtype) != (device, dtype)

    def bind(op: str) -> Binding:
        return _bind(spec, unit, op, settings.kernels[op][unit], device, dtype)

    fused = isinstance(unit, int) and bind("attention").kernel.fused
    last = list(previous.sites.values())[-1].name if previous else None
    sites = unit_sites(spec, unit, last, transfer=transfer, fused=fused)
    running = {site.op for site in sites if not site.hidden}
    for op in OPS:
        if op not in running:  # still refuse a backend that does not exist
            registry.candidates(op, settings.kernels[op][unit])
        elif op != "copy":
            _require(device.compute.refusal(op, dtype), op, f"Cannot run {describe_unit(unit)}")
        elif previous is not None:
            same = dtype if previous.dtype == dtype else None
            for memory in (previous.device.compute, device.compute):
                _require(
                    memory.refusal(op, same), op, f"Cannot transfer into {describe_unit(unit)}"
                )
    bindings = {op: bind(op) for op in OPS if op in running}
    return UnitProgram(unit, device, dtype, bindings, {site.local: site for site in sites})


def _require(refusal: str | None, op: str | None, context: str) -> None:
    if refusal is not None:
        raise UnsupportedError(
            f"{context}: {refusal}. Choose another device or dtype.", op, refusal
        )


def _bind(
    spec: Spec, unit: Unit, op: str, choice: str, device: Device, dtype: torch.dtype
) -> Binding:
    needed = _needed_options(spec, unit, op, dtype)
    options = OPS[op].defaults | needed
    if op == "attention":
        options["scale"] = spec.attention_scale(int(unit))
    passed_over: list[str] = []
    for kernel in registry.candidates(op, choice):
        refusal = choice_refusal(kernel, choice, device.compute.torch_device, dtype, needed)
        if refusal is None:
            return Binding(kernel, options, tuple(passed_over))
        passed_over.append(f"{kernel.backend} {refusal}")
    raise UnsupportedError(
        f"Cannot run {op} for {describe_unit(unit)} in {dtype_name(dtype)} on {device.label}: "
        f"{'; '.join(passed_over)}. Choose another kernel there, such as with "
        f'use_kernels("auto", op="{op}", blocks="{unit}").',
        op,
        "; ".join(passed_over),
    )


def choice_refusal(
    kernel: Kernel, choice: str, device: torch.device, dtype: torch.dtype, needed: Collection[str]
) -> str | None:
    if choice != registry.AUTO or kernel.backend not in registry.GPU_BACKENDS:
        return kernel.refusal(device, dtype, needed)
    if device.type != "cuda":
        return "needs a CUDA GPU"
    return kernel.refusal(device, dtype, needed) or distrust(kernel, device, dtype)


def _needed_options(spec: Spec, unit: Unit, op: str, dtype: torch.dtype) -> dict[str, Any]:
    """The options without which a kernel would compute something else."""
    if op == "rope" and spec.rotary and spec.rotary.interleaved:
        return {"interleaved": True}
    if op == "activation" and spec.activation != OPS[op].options["kind"]:
        return {"kind": spec.activation}
    if op == "rms_norm":
        given = {"offset": spec.norm_offset, "cast_first": spec.norm_cast_first}
        if dtype == torch.float32:  # where there is no cast
            del given["cast_first"]
        return {name: value for name, value in given.items() if value != OPS[op].options[name]}
    needed: dict[str, Any] = {}
    if op == "attention":
        if window := spec.window_of(int(unit)):
            needed["window"] = window
        if spec.softcap:
            needed["softcap"] = spec.softcap
        if spec.attention_scale(int(unit)) != spec.d_head**-0.5:
            needed["scale"] = spec.attention_scale(int(unit))
        if spec.alibi:
            needed["slopes"] = None  # a tensor, which each pass makes on the block's device
        if spec.upcast and dtype != torch.float32:
            needed["upcast"] = spec.upcast
    return needed
