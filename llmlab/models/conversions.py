"""Placements to and from the forms that accelerate and llama.cpp take."""

import os
from collections.abc import Mapping

from torch import nn

from llmlab.errors import LlmlabError, flag, unknown
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.model import Model, engine_of, internals_of
from llmlab.models.program.settings import mixtures_of
from llmlab.placement.devices import Device, parse_device
from llmlab.placement.llama_cpp import cache_flags, llama_cpp_flags
from llmlab.placement.memory import HOST
from llmlab.placement.parts import EXPERTS
from llmlab.placement.placement import (
    Placement,
    devices_of,
    expert_devices,
    gpu_numbers,
    refuse_nodes,
)
from llmlab.placement.plan import Plan, details_of
from llmlab.placement.units import describe_unit

_TABLE_MODULES = ("rotary_emb", "drop", "emb_dropout")  # in a device_map, but without weights


def to_device_map(placed: Model | Plan) -> dict[str, int | str]:
    """A model's or plan's placement, for transformers' `from_pretrained(device_map=...)`.

    Weights rest where they do here. accelerate runs whatever rests on the CPU or disk on the first
    GPU of the map, if it has one. Simulated devices become the GPUs after the real ones.
    Experts must be with their block.
    """
    placement = _checked(placed).placement
    refuse_nodes(placement, "A device_map")
    modules = (internals_of(placed) if isinstance(placed, Model) else details_of(placed)).modules
    for block, device in expert_devices(placement).items():
        if device != devices_of(placement)[block]:
            raise LlmlabError(
                f"A device_map keeps each block whole, and the experts of block {block} are on "
                f'{device.label}, apart from it. Place them with {{"*.experts": None}}, or use '
                "to_llama_cpp, which has flags for this."
            )
    numbers = gpu_numbers(placement)
    whole = [d.compute for d in devices_of(placement).values() if not d.streamed and d.home != HOST]
    device_map: dict[str, int | str] = {}
    for unit, device in devices_of(placement).items():
        if device.streamed and device.compute not in (HOST, *whole[:1]):
            raise LlmlabError(
                f"A device_map cannot express {device.label}: accelerate streams weights only to "
                "the first GPU that holds some unit whole."
            )
        home = device.home
        where = (
            "disk" if home is None else home.name if home.name in ("cpu", "mps") else numbers[home]
        )
        device_map |= dict.fromkeys(modules[unit], where)
    return device_map


def from_device_map(
    device_map: Mapping[str, object] | nn.Module,
    source: Model | str | os.PathLike[str],
    *,
    stream: bool = False,
) -> Placement:
    """An accelerate `device_map` as a placement for `source`. Only experts may leave their block.

        model.place(llmlab.from_device_map(hf_model, model, stream=True))

    It also takes the transformers model itself, which has no map if it is on one device. Units on
    `"cpu"` and `"disk"` compute on the CPU. With `stream=True` they compute where accelerate runs
    them: on the map's first GPU.
    """
    if isinstance(device_map, nn.Module):
        device_map = _map_of(device_map)
    if not isinstance(device_map, Mapping) or not all(isinstance(key, str) for key in device_map):
        raise LlmlabError(f"A device_map maps module names to devices; this is {device_map!r:.80}.")
    if isinstance(source, Model):
        modules, spec = internals_of(source).modules, engine_of(source).spec
    else:
        files = open_source(source, outline=True)
        modules, (spec, _) = files.modules(), files.describe()
    given = {
        "lm_head" if key == "embed_out" else key: _device(value)  # GPT-NeoX in transformers 4
        for key, value in device_map.items()
        if key.rpartition(".")[2] not in _TABLE_MODULES
    }
    paths = [path for unit_paths in modules.values() for path in unit_paths]
    for key in given:
        if not any(_within(path, key) or _within(key, path) for path in paths):
            raise unknown("module", key, paths, "Is this device_map for another model?")

    cards = [d.compute for d in given.values() if d.compute.torch_device.type == "cuda"]
    if flag("stream", stream) and cards:
        given = {k: Device(d.home, cards[0]) if d.compute == HOST else d for k, d in given.items()}
    experts: dict[int, Device | None] = {}
    for block in mixtures_of(spec):
        keys = [k for k in given if _within(k, modules[block][0]) and EXPERTS in k.split(".")]
        found = {given.pop(key) for key in keys}
        experts[block] = _only(found, f"the experts of block {block}") if found else None

    devices, text_model = [], modules["embed"][0].rpartition(".")[0]
    for unit, unit_paths in modules.items():
        if unit == "embed":  # it also lists a vision tower and the like, which llmlab does not run
            unit_paths = [path for path in unit_paths if _within(path, text_model)]
        found = set()
        for path in unit_paths:
            above = [key for key in given if _within(path, key)]
            below = [key for key in given if _within(key, path)]
            if not above and not below:
                raise LlmlabError(f"The device_map has no device for {path}. Add it.")
            found.update(given[key] for key in [*sorted(above, key=len)[-1:], *below])
        devices.append(_only(found, f"{describe_unit(unit)} ({', '.join(unit_paths)})"))
    experts = {block: None if d == devices[block + 1] else d for block, d in experts.items()}
    return Placement(devices, experts=experts)


def to_llama_cpp(placed: Model | Plan, *, exact: bool = True) -> list[str]:
    """A model's or plan's placement as llama.cpp arguments: `["-ngl", "21", "-ts", "10,11"]`.

    llama.cpp always puts the first blocks on the CPU. With `exact=False` any placement converts, to
    flags that give each device as many layers as it has here. Experts that are apart from their
    block add `--n-cpu-moe` or `--override-tensor`, and a model's `cast_cache` adds `-ctk` and
    `-ctv`. With `exact=False`, a cache that llama.cpp cannot have is left out.
    """
    flags = llama_cpp_flags(_checked(placed).placement, exact=flag("exact", exact))
    if isinstance(placed, Model):
        units = engine_of(placed).program.units.values()
        caches = {(u.cache_format, shape.d_head) for u in units if (shape := u.outline.cache)}
        flags += cache_flags(caches, exact=exact)
    return flags


def _only(devices: set[Device], what: str) -> Device:
    if len(devices) > 1:
        raise LlmlabError(
            f"The device_map splits {what} over "
            f"{' and '.join(sorted(device.name for device in devices))}. Put it on one device."
        )
    return devices.pop()


def _checked(placed: Model | Plan) -> Model | Plan:
    if not isinstance(placed, Model | Plan):
        raise LlmlabError(f"Give the model or the plan itself, not a {type(placed).__name__}.")
    return placed


def _map_of(module: nn.Module) -> Mapping[str, object]:
    if (device_map := getattr(module, "hf_device_map", None)) is not None:
        return dict(device_map)
    devices = sorted({str(parameter.device) for parameter in module.parameters()})
    if len(devices) != 1:
        raise LlmlabError(
            f"This module has no hf_device_map, and its weights are on {len(devices)} devices. "
            "Give a mapping of module names to devices."
        )
    return {"": devices[0]}


def _device(value: object) -> Device:
    return parse_device(f"cuda:{value}" if str(value).isdecimal() else value)


def _within(path: str, module: str) -> bool:
    return module in ("", path) or path.startswith(module + ".")
