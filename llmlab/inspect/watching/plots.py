"""A watch's pictures, drawn as a trace's are."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from llmlab import figures
from llmlab.dtypes import dtype_name
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.pictures.drawing import pooling_note
from llmlab.inspect.pictures.grid import Spot, pooled
from llmlab.inspect.tracing import plots
from llmlab.inspect.watching.record import Log, Step
from llmlab.inspect.wording import distinct
from llmlab.placement.memory import Memory
from llmlab.placement.memory_plot import memory_plot
from llmlab.placement.planner import Usage


def overview(log: Log, onset: Onset | None, verdict: str) -> Figure:
    rows_of_steps = [_rows(step) for step in log.steps]
    units = sorted({row: 0 for rows in rows_of_steps for row in rows}, key=lambda u: u == "head")
    depth = {unit: index for index, unit in enumerate(units)}
    starts = np.cumsum([0, *(step.tokens for step in log.steps)])
    absmax = np.full((len(units), starts[-1]), np.nan)
    kinds = np.zeros(absmax.shape, np.int8)
    devices: dict[str, str] = {}
    for step, rows, start in zip(log.steps, rows_of_steps, starts, strict=False):
        for record, row in zip(step.ops, rows, strict=True):
            values, end = record.by_token, start + step.tokens
            if values is None:  # with no token axis, it is shown at the step's last token
                values = np.array([[record.absmax], [record.nan], [record.posinf], [record.neginf]])
            cells, bad = (depth[row], slice(end - values.shape[1], end)), values[1:] > 0
            # A norm's squares are harmless in float32, and would drown out everything else.
            if not record.place.is_norm or record.dtype.itemsize == 2:
                absmax[cells] = np.fmax(absmax[cells], values[0])
            kinds[cells] = np.where(kinds[cells], kinds[cells], (bad.argmax(0) + 1) * bad.any(0))
            devices[row] = str(record.device)
    grid = pooled(list(units), np.minimum(absmax, 3e38).astype(np.float32), kinds)

    spots = []
    if onset is not None:
        number, token = log.cells[log.onsets.index(onset)]
        words = f"{log.steps[onset.step].ops[number].place.label}, {onset.op}"
        row = rows_of_steps[onset.step][number]
        spots.append(Spot(depth[row], int(starts[onset.step]) + token, onset.kind, words))
    dtypes = log.dtypes or [dtype_name(r.dtype) for r in log.steps[0].ops]
    title = f"{log.name}, {distinct(dtypes)}"
    title += ", worst of the batch" if any(step.batch > 1 for step in log.steps) else ""
    has_tokens = any(step.batch for step in log.steps)
    prompt = log.steps[0].tokens if log.steps[1:] and log.steps[1].past else None
    lines = [] if prompt is None else [(prompt - 0.5, "end of prompt")]
    labels = [devices[unit] for unit in units]
    figure, axes = plots.heat_map(title, verdict, grid, dtypes, spots, labels, lines)
    axes.set_xlabel(("token" if has_tokens else "step") + pooling_note(grid.stride))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def memory(log: Log) -> Figure:
    used: dict[Memory | None, Usage] = {Memory(d): Usage(weights=n) for d, n in log.weights.items()}
    subtitle = "The parameters when the watch began, without cache or working memory"
    return memory_plot(used, {}, figures.printable(log.name), subtitle)


def _rows(step: Step) -> list[str]:
    """Each op's row. Ops outside the blocks go before or after them."""
    rows, outside = [], "embed"
    for record in step.ops:
        outside = outside if record.place.row is None else "head"
        rows.append(record.place.row or outside)
    return rows
