"""Whether each unit's device has the dtype and the ops that the unit needs."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import torch

from llmlab.dtypes import DTYPES
from llmlab.errors import UnsupportedError
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.architecture.outline import Outline, outline_of, unit_sites
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.settings import Settings
from llmlab.placement.devices import Device
from llmlab.placement.placement import devices_of, experts_device
from llmlab.placement.units import Unit, describe_unit


class Lack(NamedTuple):
    """A dtype or an op that a device does not have."""

    unit: Unit  # that is on the device
    error: UnsupportedError
    experts: bool = False  # only the unit's experts need it


def first_lack(spec: Spec, settings: Settings, fused: bool) -> Lack | None:
    """What would make `Program` refuse the placement. The devices need not be present."""
    for before, unit in zip([None, *settings.dtypes], settings.dtypes, strict=False):
        if lack := unit_lack(
            spec, settings, unit, before, running_ops(spec, settings, unit, before, fused)
        ):
            return lack
    return None


def running_ops(
    spec: Spec, settings: Settings, unit: Unit, before: Unit | None, fused: bool
) -> set[str]:
    """The ops that a unit runs after the unit `before`."""
    rows = settings.placement, settings.dtypes
    transfer = before is not None and any(row[before] != row[unit] for row in rows)
    sites = unit_sites(spec, unit, None, transfer=transfer, fused=fused)
    return {site.op for site in sites if site.op and not site.hidden}


def devices_running(spec: Spec, settings: Settings, unit: Unit, op: str) -> list[Device]:
    """Where a unit computes an op: on its own device, on that of its experts, or on both."""
    own, experts = devices_of(settings.placement)[unit], experts_device(settings.placement, unit)
    unrouted, routed = _ops_by_part(outline_of(spec, unit))
    if op not in routed or own.compute == experts.compute:
        return [own]
    return [own, experts] if op in unrouted else [experts]


def unit_lack(
    spec: Spec, settings: Settings, unit: Unit, before: Unit | None, running: Collection[str | None]
) -> Lack | None:
    dtype, name = DTYPES[settings.dtypes[unit]], describe_unit(unit)
    devices, experts = devices_of(settings.placement), experts_device(settings.placement, unit)
    unrouted, routed = _ops_by_part(outline_of(spec, unit))
    if routed and experts.node != devices[unit].node:
        words = (
            f"{name.capitalize()} is on {devices[unit].label}, and its experts on {experts.label}. "
            f'They must be on one machine. Place {{"{unit}.experts": None}} too, and they follow.'
        )
        return Lack(unit, UnsupportedError(words, None, "its experts are on another machine"), True)
    # Whose device, whether it is asked for the experts' sake, which device, and for what.
    asked: list[tuple[Unit, bool, Device, str | None, torch.dtype | None, str]]
    asked = [(unit, False, devices[unit], None, dtype, f"Cannot put {name} there")]
    asked += [
        (unit, False, devices[unit], op, dtype, f"Cannot run {name}")
        for op in KERNEL_OPS
        if op in running and op in unrouted
    ]
    if "copy" in running and before is not None:
        same = dtype if settings.dtypes[before] == settings.dtypes[unit] else None
        context = f"Cannot transfer into {name}"
        asked += [(end, False, devices[end], "copy", same, context) for end in (before, unit)]
    context = f"Cannot run the experts of {name}"
    asked += [(unit, True, experts, op, dtype, context) for op in KERNEL_OPS if op in routed]
    if routed and experts.compute != devices[unit].compute:
        context = f"Cannot transfer between {name} and its experts"
        asked += [(unit, False, end, "copy", dtype, context) for end in (devices[unit], experts)]
    for whose, for_experts, device, op, in_dtype, context in asked:
        if refusal := device.compute.refusal(op, in_dtype):
            words = f"{context}: {refusal}. Choose another device or dtype."
            return Lack(whose, UnsupportedError(words, op, refusal), for_experts)
    return None


@lru_cache(maxsize=1024)
def _ops_by_part(outline: Outline) -> tuple[frozenset[str | None], frozenset[str | None]]:
    """The ops of a unit outside its experts, and those inside."""
    sites = [node.site for node in outline.nodes.values()]
    inside = frozenset(site.op for site in sites if site.routed)
    return frozenset(site.op for site in sites if not site.routed), inside
