"""What runs in each unit."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.registry import AUTO
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.program.quantising import Rules
from llmlab.models.program.settings import Settings
from llmlab.placement.placement import device_labels
from llmlab.placement.units import Unit

if TYPE_CHECKING:
    import pandas as pd


def kernel_table(program: Program) -> "pd.DataFrame":
    import pandas as pd

    units = program.units.values()
    used = {site.op for site in program.sites.values()} | {"copy"}
    columns = {
        op: [unit.bindings[op].kernel.backend if op in unit.bindings else "" for unit in units]
        for op in KERNEL_OPS
        if op in used
    }
    columns["notes"] = [_notes(unit, program.settings) for unit in units]
    return pd.DataFrame(columns, index=pd.Index(list(program.units), name="unit", dtype=object))


def running(program: Program) -> dict[str, dict[Unit, str]]:
    backends = {
        (op, name): binding.kernel.backend
        for name, unit in program.units.items()
        for op, binding in unit.bindings.items()
    }
    return by_unit(program.settings, backends)


def by_unit(
    settings: Settings, backends: Mapping[tuple[str, Unit], str]
) -> dict[str, dict[Unit, str]]:
    """Rows of devices, of dtypes, of the formats that are set, and of each op's backends.

    A cell is empty where the unit has none.
    """
    formats = {
        "weights": {unit: _rules_name(rules) for unit, rules in settings.formats.items()},
        "KV cache": {unit: name or "" for unit, name in settings.caches.items()},
    }
    ops = {
        op: {unit: backends.get((op, unit), "") for unit in settings.dtypes} for op in KERNEL_OPS
    }
    return {
        "device": device_labels(settings.placement),
        "dtype": dict(settings.dtypes),
    } | {op: row for op, row in (formats | ops).items() if any(row.values())}


def _rules_name(rules: Rules) -> str:
    if [glob for glob, _ in rules] == ["*"]:
        return str(rules[0][1])
    names = dict.fromkeys(name for _, name in rules if name)
    return f"{' and '.join(names)} by tensor" if rules else ""


def waiting(settings: Settings, unit: UnitProgram, op: str) -> str:
    """The backend chosen for an op that does not run now, unless it is one that always can."""
    choice = settings.kernels[op][unit.unit]
    return "" if op in unit.bindings or choice in (AUTO, "eager") else choice


def _notes(unit: UnitProgram, settings: Settings) -> str:
    ops_by_reason: dict[str, list[str]] = {}
    for op, binding in unit.bindings.items():
        for reason in binding.passed_over:
            ops_by_reason.setdefault(reason, []).append(op)
    notes = [f"{reason} ({', '.join(ops)})" for reason, ops in ops_by_reason.items()]
    if unit.experts_device != unit.device:
        own = [f", with {b.kernel.backend} for {op}" for op, b in unit.experts_bindings.items()]
        notes.append(f"its experts are on {unit.experts_device.label}{''.join(own)}")
    if "attention" in unit.bindings and "softmax" not in unit.bindings:
        notes.append("softmax is fused into attention")
    if unit.unit != "embed" and (backend := waiting(settings, unit, "copy")):
        notes.append(f"a transfer would use {backend}")
    return "; ".join(notes)
