"""A zoom's pictures."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm, LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from llmlab import colours, figures
from llmlab.figures.notation import label_log_axis, tick_labels
from llmlab.inspect.pictures.drawing import cell_image, draw_non_finite, label_tokens, pooling_note
from llmlab.inspect.records.worst import largest_value
from llmlab.inspect.wording import spell
from llmlab.inspect.zooming.result import PATTERN, RECOMPUTED
from llmlab.inspect.zooming.rows import SiteRow
from llmlab.inspect.zooming.summary import SiteSummary, kinds_of, signed_scale
from llmlab.placement.units import describe_unit

if TYPE_CHECKING:
    from llmlab.inspect.zooming.result import Zoom

_SIGNED = LinearSegmentedColormap.from_list("signed", colours.SIGNED)
_NEAR = 1e6  # a limit further than this factor from the values would squash them


def sites(zoom: "Zoom") -> Figure:
    return site_bars(*_headings(zoom, describe_unit(zoom.block)), list(zoom._rows.values()))


def site_bars(title: str, subtitle: str, rows: Sequence[SiteRow], wrong: str = "") -> Figure:
    """`wrong` is the local name of a site whose values are finite, but at fault."""
    figure = figures.new_picture(10, 1.2 + 0.26 * len(rows), title, subtitle)
    axes = figure.subplots()
    values = [row.absmax for row in rows if row.absmax > 0] or [1.0]
    low, high = min(values) / 4, max(values)
    for y, row in enumerate(rows):
        end = row.absmax if row.absmax > 0 else low
        problems = _counts(row) or ["wrong"] * (row.site == wrong)
        axes.barh(y, end - low, 0.62, low, color=colours.RED if problems else colours.BLUE)
        words = [] if math.isnan(row.absmax) else [spell(row.absmax)]
        style = {"va": "center", "fontsize": 8.5, "bbox": {"fc": "white", "ec": "none", "pad": 1}}
        axes.text(end * 1.15, y, "; ".join(words + problems), **style)  # type: ignore[arg-type]
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6), ylabel="site, and its kernel")
    keys: list[Line2D | Patch] = [Patch(color=colours.BLUE, label="all finite")]
    reds = ["has NaN or inf"] * any(map(_counts, rows)) + ["first wrong op"] * bool(wrong)
    keys += [Patch(color=colours.RED, label=", or ".join(reds))] * bool(reds)
    dtype = min((row.dtype for row in rows), key=largest_value)
    key, right = _limit(axes, dtype, high)
    axes.set(xlim=(low, right * (right / low) ** 0.3), xlabel="largest finite magnitude")
    label_log_axis(axes.xaxis)
    notes = [", ".join(filter(None, [r.backend, r.dtype * (r.dtype != dtype)])) for r in rows]
    labels = [
        f"{r.site}  ({note})" if note else r.site for r, note in zip(rows, notes, strict=True)
    ]
    axes.set_yticks(range(len(rows)), map(figures.printable, labels), fontsize=9, parse_math=False)
    figures.legend(figure, [*keys, key])
    return figure


def histogram(zoom: "Zoom", name: str) -> Figure:
    summary, row = zoom._summaries[name], zoom._rows[name]
    first, counts = summary.histogram()
    figure = _figure(zoom, summary.site.name, 3.6)
    axes = figure.subplots()
    edges = 2.0 ** np.arange(first, first + len(counts) + 1)
    bars = axes.stairs(counts, edges, fill=True, color=colours.BLUE, label="finite values")
    axes.set(xscale="log", ylim=(0.6, 3 * max(counts, default=1)), xlabel="magnitude")
    axes.set(yscale="log", ylabel="values in each octave")
    key, right = _limit(axes, row.dtype, edges[-1])
    axes.set_xlim(edges[0] / 2, right * 4)
    label_log_axis(axes.xaxis)
    label_log_axis(axes.yaxis)
    others = [f"{summary.zeros:,} zero"] * bool(summary.zeros) + _counts(row)
    keys = [bars, key, *[Line2D([], [], ls="", label=f"and {', '.join(others)}")] * bool(others)]
    figures.legend(figure, keys)
    return figure


def values(zoom: "Zoom", name: str, head: int) -> Figure:
    summary, tokens = zoom._summaries[name], zoom._run._tokens(zoom.row)
    what = summary.site.name + (f", head {head}" if summary.by_key else "")
    height = 6.0 if summary.by_key else float(np.clip(0.2 * len(tokens), 2.4, 6))
    figure = _figure(zoom, what, height + 1.2, name)
    axes = figure.subplots()
    image, keys = _plane(axes, summary, head, height)
    label = "attention weight" if name == PATTERN else "value"
    bar = figure.colorbar(image, ax=axes, pad=0.015, fraction=0.03, aspect=30, label=label)
    if name != PATTERN:
        ticks = image.norm.inverse(np.linspace(0, 1, 7))
        bar.set_ticks(ticks, labels=tick_labels((ticks * (np.arange(7) != 3)).tolist()))
        bar.minorticks_off()
    label_tokens(axes.yaxis, tokens, summary.strides[0], 36)
    if summary.by_key:
        label_tokens(axes.xaxis, tokens, summary.strides[1])
        axes.set(xlabel=f"key {axes.get_xlabel()}", ylabel=f"query {axes.get_ylabel()}")
    else:
        site = summary.site
        by_head = f", in {site.heads} heads of {site.width}" if site.axes == "heads" else ""
        axes.set_xlabel(f"channel{by_head}{pooling_note(summary.strides[1])}")
    if keys:
        figures.legend(figure, keys)
    return figure


def heads(zoom: "Zoom") -> Figure:
    summary = zoom._summaries[PATTERN]
    n_heads = summary.site.heads
    across = min(n_heads, 4 if n_heads <= 12 else 8)
    down, side = -(-n_heads // across), min(8.6 / across, 3)
    figure = _figure(zoom, summary.site.name, down * (side + 0.1) + 0.9, PATTERN)
    grid = figure.subplots(down, across, squeeze=False)
    keys = {}
    for head, axes in enumerate(grid.flat):
        axes.set_visible(head < n_heads)
        if head < n_heads:
            image, found = _plane(axes, summary, head, side / 2)
            keys.update({key.get_label(): key for key in found})
            axes.set_title(f"head {head}", fontsize=9, pad=3)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(3, integer=True))
            outer = {"labelleft": head % across == 0, "labelbottom": head + across >= n_heads}
            axes.tick_params(labelsize=8, **outer)
    figure.colorbar(image, ax=grid, pad=0.015, fraction=0.03, aspect=30, label="attention weight")
    grid[-1, 0].set(xlabel=f"key token{pooling_note(summary.strides[1])}", ylabel="query token")
    if keys:
        figures.legend(figure, list(keys.values()))
    return figure


def _figure(zoom: "Zoom", what: str, height: float, site: str = "") -> Figure:
    return figures.new_picture(10, height, *_headings(zoom, what, site))


def _headings(zoom: "Zoom", what: str, site: str = "") -> tuple[str, str]:
    run = zoom._run
    notes = [f"The pattern is {RECOMPUTED}."] * (site == PATTERN and zoom.recomputed)
    verdict = run._verdict() * bool(run.onsets)  # "All finite" would pass for "all right"
    subtitle = " ".join(filter(None, [*notes, zoom._warning(), verdict]))
    return f"{run._title()}{run._row_words(zoom.row)}: {what}", subtitle


def _plane(
    axes: Axes, summary: SiteSummary, plane: int, height: float
) -> tuple[Any, list[Line2D | Patch]]:
    cells = summary.cells[plane]
    hidden = ~np.isfinite(cells) | (~np.tri(len(cells), dtype=bool) if summary.by_key else False)
    style: dict[str, Any] = {"cmap": "viridis", "norm": PowerNorm(0.5, 0, 1)}
    if summary.site.local != PATTERN:
        linear, most = signed_scale(cells)
        style = {"cmap": _SIGNED, "norm": AsinhNorm(linear, -most, most)}
    shown = np.ma.masked_array(cells.astype(np.float64), hidden)
    image = cell_image(axes, shown, summary.strides, **style)
    keys = draw_non_finite(axes, kinds_of(cells), summary.strides, height)
    axes.set(xlim=(-0.5, summary.shape[1] - 0.5), ylim=(summary.shape[0] - 0.5, -0.5))
    return image, keys


def _limit(axes: Axes, dtype: str, high: float) -> tuple[Line2D, float]:
    """Marks the dtype's limit. Gives its key, and the furthest value to show."""
    limit = largest_value(dtype)
    label = f"{dtype}'s limit, {spell(limit)}"
    axes.spines[["top", "right"]].set_visible(False)
    if dtype == "float16" or limit < high * _NEAR:
        line = axes.axvline(limit, color=colours.INK, ls="--", lw=1.2, label=label, zorder=0)
        return line, max(high, limit)
    style: dict[str, Any] = {"marker": ">", "ls": "", "color": colours.INK, "clip_on": False}
    (arrow,) = axes.plot(1, 0.5, transform=axes.transAxes, label=f"{label}, far beyond", **style)
    return arrow, high


def _counts(row: SiteRow) -> list[str]:
    counts = {"NaN": row.nan, "+inf": row.posinf, "−inf": row.neginf}
    return [f"{n:,} {kind}" for kind, n in counts.items() if n]
