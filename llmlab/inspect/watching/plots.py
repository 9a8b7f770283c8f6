"""A watch's pictures, drawn as a trace's are."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from llmlab import figures
from llmlab.dtypes import dtype_name
from llmlab.inspect.onsets.onset import Onset, Phase
from llmlab.inspect.pictures.drawing import pooling_note
from llmlab.inspect.pictures.grid import Spot, pooled
from llmlab.inspect.tracing import plots
from llmlab.inspect.watching.record import Log, Place, Step
from llmlab.inspect.wording import distinct
from llmlab.placement.memory import Memory
from llmlab.placement.memory_plot import memory_plot
from llmlab.placement.planner import Usage

_MOST_TICKS = 16


def overview(log: Log, phase: Phase, onset: Onset | None, verdict: str) -> Figure:
    """Block × token, of the forward passes or of the backward passes."""
    rows_of_steps = [_rows(step) for step in log.steps]
    units = sorted({row: 0 for rows in rows_of_steps for row in rows}, key=lambda u: u == "head")
    depth = {unit: index for index, unit in enumerate(units)}
    starts = np.cumsum([0, *(step.tokens for step in log.steps)])
    # Rotary angles and the like are drawn only where there is nothing else, and so are the
    # values that have no token axis.
    layers = np.full((3, len(units), starts[-1]), np.nan)
    kinds = np.zeros(layers.shape[1:], np.int8)
    devices: dict[str, str] = {}
    has_onsets = bool(log.onsets)
    for step, rows, start in zip(log.steps, rows_of_steps, starts, strict=False):
        for record, row in zip(step.ops, rows, strict=True):
            devices[row] = str(record.device)
            if record.phase != phase:
                continue
            values, end = record.by_token, start + step.tokens
            layer = layers[2 if record.is_table else 1 if values is None else 0]
            if values is None:  # it is shown at the step's last token
                values = np.array([[record.absmax], [record.nan], [record.posinf], [record.neginf]])
            cells, bad = (depth[row], slice(end - values.shape[1], end)), values[1:] > 0
            # A norm's squares are harmless in float32, and would drown out everything else.
            if not record.place.is_norm or record.dtype.itemsize == 2:
                layer[cells] = np.fmax(layer[cells], values[0])
            if has_onsets and not record.is_table:  # else they are values that an op discards
                marks = (bad.argmax(0) + 1) * bad.any(0)
                kinds[cells] = np.where(kinds[cells], kinds[cells], marks)
    absmax = np.fmax(layers[0], layers[1]) if phase == "forward" else layers[0]
    for layer in layers[1:]:
        absmax = np.where(np.isnan(absmax), layer, absmax)
    grid = pooled(list(units), np.minimum(absmax, 3e38).astype(np.float32), kinds)

    spots = []
    if onset is not None and (onset.phase == "forward") == (phase == "forward"):
        entry = next(entry for entry in log.entries if entry.onset is onset)
        step = log.steps[onset.step]
        words = f"{step.ops[entry.record].place.label}, {onset.op}"
        words += " in the optimiser" * (onset.phase == "optimizer")
        row = rows_of_steps[onset.step][entry.record]
        spots.append(Spot(depth[row], int(starts[onset.step]) + entry.column, onset.kind, words))
    dtypes = log.dtypes or [dtype_name(r.dtype) for step in log.steps for r in step.ops]
    title = f"{log.name}, {distinct(dtypes)}" + ", gradients" * (phase == "backward")
    title += ", worst of the batch" if any(step.batch > 1 for step in log.steps) else ""
    decodes = bool(log.steps[1:] and log.steps[1].past)
    lines = [(log.steps[0].tokens - 0.5, "end of prompt")] if decodes else []
    labels = [devices[unit] for unit in units]
    figure, axes = plots.heat_map(title, verdict, grid, dtypes, spots, labels, lines)
    axis = "token" if any(step.batch for step in log.steps) else "step"
    if axis == "token" and log.steps[1:] and not decodes:
        axis = "step, and its tokens from left to right"
        every = -(-len(log.steps) // _MOST_TICKS)
        axes.set_xticks(starts[:-1:every] - 0.5, map(str, range(0, len(log.steps), every)))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel(axis + pooling_note(grid.stride))
    return figure


def memory(log: Log) -> Figure:
    used: dict[Memory | None, Usage] = {Memory(d): Usage(weights=n) for d, n in log.weights.items()}
    subtitle = "The parameters when the watch began, without cache or working memory"
    return memory_plot(used, {}, figures.printable(log.name), subtitle)


def _rows(step: Step) -> list[str]:
    """Each op's row. Ops outside the blocks go before or after them."""
    rows, outside = [], "embed"
    in_forward: dict[Place, str] = {}
    for record in step.ops:
        place = record.place
        if record.phase == "forward":
            outside = outside if place.row is None else "head"
            in_forward[place] = place.row or outside
        rows.append(place.row or in_forward.get(place, "head"))
    return rows
