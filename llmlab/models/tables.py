"""`model.kernels`."""

from typing import TYPE_CHECKING

from llmlab.kernels.ops import OPS
from llmlab.models.program import Program, UnitProgram

if TYPE_CHECKING:
    import pandas as pd


def kernel_table(program: Program) -> "pd.DataFrame":
    import pandas as pd

    units = program.units.values()
    used = {site.op for site in program.sites.values()} | {"copy"}
    columns = {
        op: [unit.bindings[op].kernel.backend if op in unit.bindings else "" for unit in units]
        for op in OPS
        if op in used
    }
    columns["notes"] = [_notes(unit) for unit in units]
    return pd.DataFrame(columns, index=pd.Index(list(program.units), name="unit", dtype=object))


def _notes(unit: UnitProgram) -> str:
    ops_by_reason: dict[str, list[str]] = {}
    for op, binding in unit.bindings.items():
        for reason in binding.passed_over:
            ops_by_reason.setdefault(reason, []).append(op)
    notes = [f"{reason} ({', '.join(ops)})" for reason, ops in ops_by_reason.items()]
    if "attention" in unit.bindings and "softmax" not in unit.bindings:
        notes.append("softmax is fused into attention")
    return "; ".join(notes)
