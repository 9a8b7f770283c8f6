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
    notes = [f"{op}: {why}" for op, binding in unit.bindings.items() for why in binding.passed_over]
    if "attention" in unit.bindings and "softmax" not in unit.bindings:
        notes.append("softmax is fused into attention")
    return "; ".join(notes)
