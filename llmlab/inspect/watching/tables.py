"""A watch's tables. Importing it loads pandas."""

import pandas as pd
import torch

from llmlab.dtypes import dtype_name
from llmlab.inspect.watching.record import Log, OpRecord

_FLOAT16_MAX = torch.finfo(torch.float16).max


def stats(log: Log) -> pd.DataFrame:
    rows = [
        (
            *(step.number, r.place.path, r.place.block, r.op, str(r.device), dtype_name(r.dtype)),
            *(r.absmax, r.rms, r.nan, r.posinf + r.neginf, r.phase),
        )
        for step in log.steps
        for r in step.ops
    ]
    columns = ["step", "site", "block", "op", "device", "dtype", "absmax", "rms", "nan", "inf"]
    return pd.DataFrame(rows, columns=[*columns, "phase"]).astype({"block": "Int64"})


def headroom(log: Log) -> pd.DataFrame:
    """For each module and phase, the op that came closest to its dtype's limit."""
    # What overflowed is left out of an op's own figures, so its true value is put back.
    overflows = {
        (entry.onset.step, entry.record): abs(entry.onset.value or torch.inf)
        for entry in log.entries
        if entry.onset.cause == "overflow" and entry.onset.kind != "changed" and not entry.hidden
    }
    closest: dict[tuple[str, str], tuple[float, float, int, OpRecord]] = {}
    for step in log.steps:
        for number, record in enumerate(step.ops):
            if record.is_table and (step.number, number) not in overflows:
                continue  # the bound of a clamp, say, which no input can raise
            absmax = max(record.absmax, overflows.get((step.number, number), 0.0))
            used, key = absmax / torch.finfo(record.dtype).max, (record.place.path, record.phase)
            if key not in closest or used > closest[key][0]:
                closest[key] = used, absmax, step.number, record
    rows = [
        (
            *(r.place.path, r.place.block, r.phase, r.op, step, dtype_name(r.dtype)),
            *(absmax, used, absmax / _FLOAT16_MAX),
        )
        for used, absmax, step, r in closest.values()
    ]
    columns = ["site", "block", "phase", "op", "step", "dtype", "absmax", "used", "of_float16"]
    return pd.DataFrame(rows, columns=columns).astype({"block": "Int64", "used": float})
