"""A zoom's pictures."""

from typing import Any

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm, LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from llmlab import colours, figures
from llmlab.errors import LlmlabError, one_of, whole_number
from llmlab.figures.notation import label_log_axis, tick_labels
from llmlab.inspect.pictures.drawing import cell_image, draw_non_finite, label_tokens, pooling_note
from llmlab.inspect.pictures.site_bars import mark_limit, non_finite_counts, site_bars
from llmlab.inspect.zooming.summary import SiteSummary, kinds_of, signed_scale
from llmlab.inspect.zooming.zoom_record import PATTERN, RECOMPUTED, ZoomRecord
from llmlab.placement.units import describe_unit

_KINDS = ("sites", "histogram", "values", "attention")
_MOST_NAMED = 36  # tokens whose rows have room for their experts' numbers
_SIGNED = LinearSegmentedColormap.from_list("signed", colours.SIGNED)


def picture(
    zoom: ZoomRecord, kind: str = "sites", *, site: str | None = None, head: int | None = None
) -> Figure:
    """What `Zoom.plot` draws."""
    one_of("plot", kind, _KINDS)
    if site is not None and kind in ("sites", "attention"):
        raise LlmlabError(f"The plot {kind!r} takes no site.")
    if kind == "attention" and PATTERN not in zoom.summaries:
        raise LlmlabError(f"There is no attention in {describe_unit(zoom.block)}.")
    name = PATTERN if kind == "attention" else zoom.chosen_site(site)
    summary = zoom.summaries[name]
    if head is not None:
        if kind not in ("values", "attention") or not summary.by_key:
            raise LlmlabError("Only attention and the values of its inner sites take a head.")
        head = whole_number("head", head, 0, summary.site.heads - 1)
    if kind == "sites":
        return _sites(zoom)
    if kind == "histogram":
        return _histogram(zoom, name)
    if kind == "attention" and head is None:
        return _heads(zoom)
    return _values(zoom, name, zoom.first_head(name) if head is None else head)


def _sites(zoom: ZoomRecord) -> Figure:
    return site_bars(*_headings(zoom, describe_unit(zoom.block)), list(zoom.rows.values()))


def _histogram(zoom: ZoomRecord, name: str) -> Figure:
    summary, row = zoom.summaries[name], zoom.rows[name]
    first, counts = summary.histogram()
    figure = _figure(zoom, summary.site.name, 3.6)
    axes = figure.subplots()
    edges = 2.0 ** np.arange(first, first + len(counts) + 1)
    bars = axes.stairs(counts, edges, fill=True, color=colours.BLUE, label="finite values")
    axes.set(xscale="log", ylim=(0.6, 3 * max(counts, default=1)), xlabel="magnitude")
    axes.set(yscale="log", ylabel="values in each octave")
    key, right = mark_limit(axes, row.dtype, edges[-1])
    axes.set_xlim(edges[0] / 2, right * 4)
    label_log_axis(axes.xaxis)
    label_log_axis(axes.yaxis)
    others = [f"{summary.zeros:,} zero"] * bool(summary.zeros) + non_finite_counts(row)
    keys = [bars, key, *[Line2D([], [], ls="", label=f"and {', '.join(others)}")] * bool(others)]
    figures.legend(figure, keys)
    return figure


def _values(zoom: ZoomRecord, name: str, head: int) -> Figure:
    summary, tokens = zoom.summaries[name], zoom.run.token_labels(zoom.row)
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
        by_head = f", in {site.heads} heads of {site.width:,}" if site.heads > 1 else ""
        if site.routed:
            by_head = f", {site.width:,} for each of the token's {site.heads} experts"
        if site.axes == "state":
            axes.set_ylabel("the state after each pass, at its last token")
        if site.routed and zoom.chosen is not None:
            _name_experts(axes, zoom.chosen, site.width)
        axes.set_xlabel(f"channel{by_head}{pooling_note(summary.strides[1])}")
    if keys:
        figures.legend(figure, keys)
    return figure


def _name_experts(axes: Axes, chosen: npt.NDArray[np.int64], width: int) -> None:
    """Each token has other experts, so their numbers are written into the picture if they fit."""
    tokens, k = chosen.shape
    for place in range(1, k):
        axes.axvline(place * width - 0.5, color=colours.INK, lw=0.8)
    box = {"fc": "white", "ec": "none", "alpha": 0.8, "pad": 0.8}
    for (token, place), expert in np.ndenumerate(chosen) if tokens <= _MOST_NAMED else ():
        axes.text((place + 0.03) * width, token, str(expert), va="center", fontsize=7, bbox=box)


def _heads(zoom: ZoomRecord) -> Figure:
    summary = zoom.summaries[PATTERN]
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


def _figure(zoom: ZoomRecord, what: str, height: float, site: str = "") -> Figure:
    return figures.new_picture(10, height, *_headings(zoom, what, site))


def _headings(zoom: ZoomRecord, what: str, site: str = "") -> tuple[str, str]:
    run = zoom.run
    notes = [f"The pattern is {RECOMPUTED}."] * (site == PATTERN and zoom.recomputed)
    verdict = run.verdict() * bool(run.onsets)  # "All finite" would pass for "all right"
    subtitle = " ".join(filter(None, [*notes, zoom.warning(), verdict]))
    return f"{run.title()}{run.row_words(zoom.row)}: {what}", subtitle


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
