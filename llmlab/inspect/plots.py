"""A trace's pictures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from llmlab import figures
from llmlab.inspect.grid import KINDS, MOST_COLUMNS, Grid, grid_of
from llmlab.inspect.onset import Onset
from llmlab.inspect.record import StepRecord, UnitBytes
from llmlab.placement.memory import Memory
from llmlab.placement.memory_plot import memory_plot
from llmlab.placement.planner import Usage
from llmlab.placement.simulated import SimulatedDevice
from llmlab.placement.units import Unit

_MARKS = {  # label, marker, the cell's colour
    "nan": ("NaN", "X", "#DDDDDD"),
    "+inf": ("+inf", "^", "#F7B48A"),
    "-inf": ("−inf", "v", "#EBC4DD"),
}
_DEVICE_COLOURS = (figures.BLUE, figures.ORANGE, figures.GREEN, figures.PINK, figures.SKY, "#999")
_MOST_LABELS = 64
_FLOAT16_MAX = 65504.0


class Spot(NamedTuple):
    """Where to mark an onset."""

    depth: int
    token: int
    kind: str
    site: str


def overview(
    name: str,
    steps: Sequence[StepRecord],
    token_texts: Mapping[int, str],
    onset: Onset | None,
    verdict: str,
    row: int,
) -> Figure:
    grid = grid_of(steps, row, MOST_COLUMNS)
    dtypes = dict.fromkeys(dtype for step in steps for dtype in step.settings.dtypes.values())
    attention = dict.fromkeys(
        str(r.backend) for step in steps for r in step.sites.values() if r.site.local == "attn.z"
    )
    title = f"{name}, {' and '.join(dtypes)}"
    title += f", {' and '.join(attention)} attention" if attention else ""
    title += f", row {row}" if len(steps[0].ids) > 1 else ""
    spot = None
    if onset is not None and onset.row == row:
        ends = 0 if "embed" in onset.site else len(grid.units) - 1
        depth = ends if onset.block is None else onset.block + 1
        spot = Spot(depth, onset.token, onset.kind, onset.site)
    devices = [device.label for device in steps[-1].settings.placement._devices.values()]
    figure, axes = heat_map(
        title, verdict, grid, "float16" in dtypes, spot, devices, _timeline(steps)
    )
    _label_tokens(axes, steps, token_texts, grid, row)
    return figure


def heat_map(
    title: str,
    verdict: str,
    grid: Grid,
    has_float16: bool,
    onset: Spot | None,
    devices: Sequence[str],
    events: Sequence[tuple[float, str]],
) -> tuple[Figure, Axes]:
    """Units × tokens, with each unit's device beside it. The caller labels the tokens."""
    map_height = float(np.clip(0.24 * len(grid.units), 2.4, 7.0))
    figure = figures.new_picture(10, map_height + 1.5, title, verdict)
    strip, axes = figure.subplots(1, 2, sharey=True, width_ratios=[1, 60])

    _draw_magnitudes(figure, axes, grid, has_float16)
    legend = _draw_non_finite(axes, grid, map_height)
    if onset is not None:
        legend.insert(0, _draw_onset(axes, grid, onset))
    legend += _draw_events(axes, events)
    legend += _draw_devices(strip, devices, grid)
    axes.set(xlim=(-0.5, grid.n_tokens - 0.5), ylim=(len(grid.units) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    figure.legend(handles=legend, loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    return figure, axes


def pooling_note(grid: Grid) -> str:
    return f" (each column is the worst of {grid.stride})" if grid.stride > 1 else ""


def depth_axis(axes: Axes, n_blocks: int) -> None:
    """Units along x: `embed` at -1, each block at its index, and `head` after them."""
    every = -(-n_blocks // 20) or 1
    blocks = range(0 if every == 1 else every, n_blocks - every + 1, every)
    axes.set_xticks([-1, *blocks, n_blocks], ["embed", *map(str, blocks), "head"])
    axes.set(xlim=(-1.5, n_blocks + 0.5), xlabel="block")
    axes.grid(axis="y", color="#EEEEEE")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def callout(axes: Axes, at: tuple[float, float], words: str, left: bool, below: bool) -> None:
    axes.annotate(
        figures.printable(words),
        at,
        (-48 if left else 48, -24 if below else 24),
        textcoords="offset points",
        ha="right" if left else "left",
        va="center",
        fontsize=9.5,
        fontweight="bold",
        color=figures.INK,
        bbox={"boxstyle": "round,pad=0.35", "fc": "white", "ec": figures.RED, "lw": 1.5},
        arrowprops={"arrowstyle": "-", "color": figures.RED, "lw": 2, "shrinkB": 12},
        zorder=6,
        parse_math=False,
    )


def memory(name: str, steps: Sequence[StepRecord], sizes: Mapping[Unit, UnitBytes]) -> Figure:
    settings = steps[-1].settings
    used: dict[Memory | None, Usage] = defaultdict(Usage)
    for unit, device in settings.placement._devices.items():
        used[device.home].weights += sizes[unit].weights
        used[device.compute].cache += sizes[unit].cache
    budgets: dict[Memory | None, int] = {
        m: m.memory for m in used if isinstance(m, SimulatedDevice)
    }
    title = f"{name}, {' and '.join(dict.fromkeys(settings.dtypes.values()))}"
    subtitle = (
        f"Held at step {len(steps) - 1}, without working memory. {settings.placement._words()}"
    )
    return memory_plot(used, budgets, title, subtitle)


def _extent(grid: Grid) -> tuple[float, float, float, float]:
    return -0.5, grid.absmax.shape[1] * grid.stride - 0.5, len(grid.units) - 0.5, -0.5


def _draw_magnitudes(figure: Figure, axes: Axes, grid: Grid, has_float16: bool) -> None:
    positive = grid.absmax[grid.absmax > 0].astype(np.float64)
    low, high = (positive.min(), positive.max()) if positive.size else (1.0, 10.0)
    show_limit = has_float16 and high > _FLOAT16_MAX / 100
    high = max(high, 10 * low, 1.3 * _FLOAT16_MAX if show_limit else 0)
    image = axes.imshow(
        np.maximum(grid.absmax.astype(np.float64), low),
        cmap="viridis",
        norm=LogNorm(low, high),
        aspect="auto",
        interpolation="nearest",
        extent=_extent(grid),
    )
    bar = figure.colorbar(image, ax=axes, pad=0.015, fraction=0.03, aspect=30)
    bar.set_label("largest magnitude at any site in the block", fontsize=9)
    bar.ax.tick_params(which="both", labelsize=8)
    if show_limit:
        bar.ax.axhline(_FLOAT16_MAX, color=figures.RED, linewidth=2)
        bar.ax.annotate(
            "float16\nlimit",
            (1, _FLOAT16_MAX),
            (4, 0),
            ("axes fraction", "data"),
            "offset points",
            color=figures.RED,
            fontsize=8,
            va="center",
        )


def _draw_non_finite(axes: Axes, grid: Grid, map_height: float) -> list[Line2D | Patch]:
    axes.imshow(
        np.ma.masked_equal(grid.kinds, 0),
        cmap=ListedColormap([_MARKS[kind][2] for kind in KINDS]),
        vmin=0.5,
        vmax=len(KINDS) + 0.5,
        aspect="auto",
        interpolation="nearest",
        extent=_extent(grid),
    )
    cell_points = 72 * min(8 / grid.kinds.shape[1], map_height / len(grid.units))
    legend: list[Line2D | Patch] = []
    for code, kind in enumerate(KINDS, 1):
        label, marker, _ = _MARKS[kind]
        units, columns = np.nonzero(grid.kinds == code)
        if len(units):
            style = {"marker": marker, "linestyle": "", "color": figures.INK, "markeredgewidth": 0}
            centres = (columns + 0.5) * grid.stride - 0.5
            axes.add_line(Line2D(centres, units, markersize=min(8, 0.7 * cell_points), **style))  # type: ignore[arg-type]
            legend.append(Line2D([], [], label=label, markersize=8, **style))  # type: ignore[arg-type]
    return legend


def _draw_onset(axes: Axes, grid: Grid, onset: Spot) -> Line2D:
    ring = Line2D(
        [onset.token],
        [onset.depth],
        linestyle="",
        marker="o",
        markersize=22,
        markerfacecolor="none",
        markeredgecolor=figures.RED,
        markeredgewidth=2.5,
        path_effects=[withStroke(linewidth=5, foreground="white")],
        clip_on=False,
        zorder=5,
        label="onset",
    )
    axes.add_line(ring)
    words = f"{_MARKS[onset.kind][0] if onset.kind in _MARKS else onset.kind} at {onset.site}"
    left, below = onset.token >= grid.n_tokens / 2, onset.depth < len(grid.units) / 4
    callout(axes, (onset.token, onset.depth), words, left, below)
    key = Line2D([], [])
    key.update_from(ring)
    key.set_markersize(10)
    return key


def _timeline(steps: Sequence[StepRecord]) -> list[tuple[float, str]]:
    events = []
    for index in range(1, len(steps)):
        before, after = steps[index - 1].settings, steps[index].settings
        changed = after is not before and after != before
        if changed or index == 1:
            label = "settings changed" if changed else "end of prompt"
            events.append((steps[0].ids.shape[1] + index - 1.5, label))
    return events


def _draw_events(axes: Axes, events: Sequence[tuple[float, str]]) -> list[Line2D | Patch]:
    lines: dict[str, Line2D | Patch] = {}
    outline = [withStroke(linewidth=3, foreground="white")]
    for x, label in events:
        style = "--" if label == "end of prompt" else ":"
        lines[label] = axes.axvline(
            x, color=figures.INK, linestyle=style, lw=1.2, label=label, path_effects=outline
        )
    return list(lines.values())


def _draw_devices(strip: Axes, labels: Sequence[str], grid: Grid) -> list[Line2D | Patch]:
    colours = dict(zip(dict.fromkeys(labels), cycle(_DEVICE_COLOURS)))
    top = -0.5
    for label, units in groupby(labels):
        strip.axhspan(top, top := top + len(list(units)), color=colours[label], linewidth=0)
    last, every = len(grid.units) - 1, -(-len(grid.units) // 36)
    shown = [0, *range(1 if every == 1 else 1 + every, last - every + 1, every), last]
    strip.set_yticks(shown, [str(grid.units[index]) for index in shown], fontsize=8.5)
    strip.set(xticks=[], ylabel="block, and its device")
    strip.tick_params(length=0)
    strip.spines[:].set_visible(False)
    return [Patch(color=c, label=figures.printable(label)) for label, c in colours.items()]


def _label_tokens(
    axes: Axes, steps: Sequence[StepRecord], texts: Mapping[int, str], grid: Grid, row: int
) -> None:
    if grid.n_tokens > _MOST_LABELS:
        axes.set_xlabel(f"token{pooling_note(grid)}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return
    labels: list[str] = []
    for step in steps:
        for column, token_id in enumerate(step.ids[row].tolist()):
            idle = step.idle is not None and step.idle[row, column]
            text = "(pad)" if idle else figures.printable(texts[token_id])
            text = text.strip() or "␣" * len(text)
            labels.append(f"{text if len(text) <= 14 else text[:13] + '…'}  {len(labels)}")
    axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8.5, parse_math=False)
    axes.set_xlabel("token")
