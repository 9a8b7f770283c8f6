"""A bar for each site of a block: its largest magnitude, beside the dtype's limit."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from llmlab import colours, figures
from llmlab.figures.notation import label_log_axis
from llmlab.inspect.records.site_rows import SiteRow
from llmlab.inspect.records.worst import largest_value
from llmlab.inspect.wording import spell

_NEAR = 1e6  # a limit further than this factor from the values would squash them


def site_bars(title: str, subtitle: str, rows: Sequence[SiteRow], wrong: str = "") -> Figure:
    """`wrong` is the local name of a site whose values are finite, but at fault."""
    figure = figures.new_picture(10, 1.2 + 0.26 * len(rows), title, subtitle)
    axes = figure.subplots()
    values = [row.absmax for row in rows if row.absmax > 0] or [1.0]
    low, high = min(values) / 4, max(values)
    for y, row in enumerate(rows):
        end = row.absmax if row.absmax > 0 else low
        problems = non_finite_counts(row) or ["wrong"] * (row.site == wrong)
        axes.barh(y, end - low, 0.62, low, color=colours.RED if problems else colours.BLUE)
        words = [] if math.isnan(row.absmax) else [spell(row.absmax)]
        words += ["experts' numbers"] * (row.op == "top_k")
        style = {"va": "center", "fontsize": 8.5, "bbox": {"fc": "white", "ec": "none", "pad": 1}}
        axes.text(end * 1.15, y, "; ".join(words + problems), **style)  # type: ignore[arg-type]
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6), ylabel="site, and its kernel")
    keys: list[Line2D | Patch] = [Patch(color=colours.BLUE, label="all finite")]
    reds = ["has NaN or inf"] * any(map(non_finite_counts, rows)) + ["first wrong op"] * bool(wrong)
    keys += [Patch(color=colours.RED, label=", or ".join(reds))] * bool(reds)
    dtype = min((row.dtype for row in rows), key=largest_value)
    key, right = mark_limit(axes, dtype, high)
    axes.set(xlim=(low, right * (right / low) ** 0.3), xlabel="largest finite magnitude")
    label_log_axis(axes.xaxis)
    notes = [", ".join(filter(None, [r.backend, r.dtype * (r.dtype != dtype)])) for r in rows]
    labels = [
        f"{r.site}  ({note})" if note else r.site for r, note in zip(rows, notes, strict=True)
    ]
    axes.set_yticks(range(len(rows)), map(figures.printable, labels), fontsize=9, parse_math=False)
    figures.legend(figure, [*keys, key])
    return figure


def mark_limit(axes: Axes, dtype: str, high: float) -> tuple[Line2D, float]:
    """Draw the dtype's largest value. Returns its legend key, and the largest value to show."""
    limit = largest_value(dtype)
    label = f"{dtype}'s limit, {spell(limit)}"
    axes.spines[["top", "right"]].set_visible(False)
    if dtype == "float16" or limit < high * _NEAR:
        line = axes.axvline(limit, color=colours.INK, ls="--", lw=1.2, label=label, zorder=0)
        return line, max(high, limit)
    style: dict[str, Any] = {"marker": ">", "ls": "", "color": colours.INK, "clip_on": False}
    (arrow,) = axes.plot(1, 0.5, transform=axes.transAxes, label=f"{label}, far beyond", **style)
    return arrow, high


def non_finite_counts(row: SiteRow) -> list[str]:
    counts = {"NaN": row.nan, "+inf": row.posinf, "−inf": row.neginf}
    return [f"{n:,} {kind}" for kind, n in counts.items() if n]
