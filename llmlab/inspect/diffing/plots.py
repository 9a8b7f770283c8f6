"""A diff's picture."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llmlab import colours, figures
from llmlab.figures.notation import label_log_axis
from llmlab.inspect.diffing.findings import ModuleFault, Row
from llmlab.inspect.pictures.drawing import callout

_MOST_LABELS = 40
_LAYER = re.compile(r"(?:[^.]+\.)*?((?:[^.]+\.)?\d+)(?:\.|$)")  # as in model.layers.5.mlp


def by_call(title: str, verdict: str, rows: Sequence[Row], first: ModuleFault | None) -> Figure:
    """Errors of 0 lie on the floor, and those that are not finite under the ceiling."""
    own, limit, total = (np.array([row[at] for row in rows]) for at in (4, 5, 6))
    wrong, x = np.array([row.wrong for row in rows], bool), np.arange(len(rows))
    values = np.concatenate([own, limit, total])
    shown = values[np.isfinite(values) & (values > 0)]
    low, high = (shown.min(), shown.max()) if shown.size else (1e-9, 1e-3)
    floor, top = min(max(low, high * 1e-12), high / 10) / 3, high * 5

    figure = figures.new_picture(10, 4.8, title, verdict)
    axes = figure.subplots()
    axes.set(yscale="log", ylim=(floor / 1.5, top * 2), xlim=(-1, len(rows)))
    label_log_axis(axes.yaxis, percent=True)
    size, y = (7 if len(rows) <= 100 else 4), own.clip(floor, top)
    known = ~np.isnan(total)
    label = "total error"
    axes.plot(x[known], total[known].clip(floor, top), c=colours.BLUE, lw=1.2, label=label)
    for chosen, heights, marker, colour, label in (
        (limit > 0, limit, "_", colours.GREY, "most that rounding explains"),
        (~wrong & (own > 0), y, ".", colours.GREEN, "own error"),
        (~wrong & (own == 0), y, "|", colours.GREEN, "no own error"),
        (np.isinf(own) | np.isinf(total), np.full(len(x), top), "x", colours.INK, "not finite"),
        (wrong, y, "D", colours.RED, "wrong"),
    ):
        if chosen.any():
            axes.plot(x[chosen], heights[chosen], marker, c=colour, ms=size, label=label)
    _label_calls(axes, [row.site for row in rows])
    if first is not None:
        at = [row[:2] for row in rows].index((first.site, first.call))
        callout(axes, (at, y[at]), f"{first.site or 'the top module'}, {first.cause}")
    axes.set(xlabel="submodules, in the order in which they returned")
    axes.set(ylabel="relative error, at the worst token or row")
    axes.grid(axis="y", color="#EEEEEE")
    axes.spines[["top", "right"]].set_visible(False)
    figures.legend(figure, axes.get_legend_handles_labels()[0])
    return figure


def _label_calls(axes: Axes, sites: Sequence[str]) -> None:
    """Every call if there is room, and otherwise each numbered layer, on a band of its own."""
    names = [site or "output" for site in sites]
    if len(names) > _MOST_LABELS:
        names = [match[1] if (match := _LAYER.match(name)) else name for name in names]
    ticks: dict[float, str] = {}
    start = 0
    for number, (name, calls) in enumerate(groupby(names)):
        end = start + len(list(calls))
        if number % 2 and len(names) > _MOST_LABELS:
            axes.axvspan(start - 0.5, end - 0.5, color="#F4F4F4", linewidth=0, zorder=0)
        middle, start = (start + end - 1) / 2, end
        if not ticks or middle - max(ticks) >= len(names) / (1.5 * _MOST_LABELS):
            ticks[middle] = figures.printable(name if len(name) < 24 else f"…{name[-22:]}")
    style: dict[str, Any] = {
        "rotation": 45,
        "ha": "right",
        "rotation_mode": "anchor",
        "fontsize": 8,
    }
    axes.set_xticks(list(ticks), ticks.values(), parse_math=False, **style)
