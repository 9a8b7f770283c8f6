"""Whether each unit's device has the dtype and the ops that the unit needs."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from llmlab.dtypes import DTYPES
from llmlab.errors import UnsupportedError
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.architecture.outline import unit_sites
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.settings import Settings
from llmlab.placement.placement import devices_of
from llmlab.placement.units import Unit, describe_unit


class Lack(NamedTuple):
    """A dtype or an op that a device does not have."""

    unit: Unit  # that is on the device
    error: UnsupportedError


def first_lack(spec: Spec, settings: Settings, fused: bool) -> Lack | None:
    """What would make `Program` refuse the placement. The devices need not be present."""
    for before, unit in zip([None, *settings.dtypes], settings.dtypes, strict=False):
        if lack := unit_lack(
            settings, unit, before, running_ops(spec, settings, unit, before, fused)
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


def unit_lack(
    settings: Settings, unit: Unit, before: Unit | None, running: Collection[str | None]
) -> Lack | None:
    dtype, name = DTYPES[settings.dtypes[unit]], describe_unit(unit)
    asked: list[tuple[Unit, str | None, torch.dtype | None, str]]
    asked = [(unit, None, dtype, f"Cannot put {name} there")]
    asked += [
        (unit, op, dtype, f"Cannot run {name}")
        for op in KERNEL_OPS
        if op in running and op != "copy"
    ]
    if "copy" in running and before is not None:
        same = dtype if settings.dtypes[before] == settings.dtypes[unit] else None
        asked += [(end, "copy", same, f"Cannot transfer into {name}") for end in (before, unit)]
    for whose, op, in_dtype, context in asked:
        if refusal := devices_of(settings.placement)[whose].compute.refusal(op, in_dtype):
            words = f"{context}: {refusal}. Choose another device or dtype."
            return Lack(whose, UnsupportedError(words, op, refusal))
    return None
