"""How much of the work each expert of each block got."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator, PercentFormatter

from llmlab import colours, figures
from llmlab.inspect.pictures.drawing import MARKS, callout, cell_image
from llmlab.inspect.records.routing import Load
from llmlab.inspect.wording import percent

_MOST_TICKS = 36
_NO_VALUE = MARKS["nan"][2]


def load_plot(
    title: str,
    subtitle: str,
    load: Load,
    failures: Sequence[tuple[int, int, str]] = (),
    ringed: tuple[Sequence[tuple[int, int]], str] = ((), ""),
) -> Figure:
    """Blocks × experts. A failure has a block, an expert and words. `ringed` has a label too."""
    (n_blocks, n_experts), shares = load.counts.shape, load.shares
    height = float(np.clip(0.24 * n_blocks, 1.8, 7.0))
    figure = figures.new_picture(10, height + 1.0 + 0.35 * len(failures), title, subtitle)
    axes = figure.subplots()
    scale = colormaps["viridis"].with_extremes(bad=_NO_VALUE, under="white")
    ends = {"vmin": 1e-12, "vmax": float(np.nan_to_num(shares).max()) or 1.0}
    image = cell_image(axes, shares, (1, 1), cmap=scale, **ends)
    bar = figure.colorbar(image, ax=axes, pad=0.015, fraction=0.03, aspect=30)
    bar.set_label("share of tokens that chose it", fontsize=9)
    bar.ax.yaxis.set_major_formatter(PercentFormatter(1))
    bar.ax.tick_params(labelsize=8)

    every = -(-n_blocks // _MOST_TICKS)
    axes.set_yticks(range(0, n_blocks, every), map(str, load.blocks[::every]), fontsize=8.5)
    axes.xaxis.set_major_locator(MaxNLocator(32, steps=[1, 2, 4, 8, 10], integer=True))
    axes.tick_params(length=0, labelsize=8.5)
    axes.set(xlabel="expert", ylabel="block", xlim=(-0.5, n_experts - 0.5))
    axes.set(ylim=(n_blocks - 0.5, -0.5))

    keys: list[Line2D | Patch] = []
    if load.tokens.any():
        even = float(np.nanmean(shares))
        words = f"an even load, {percent(even)}"
        keys.append(bar.ax.axhline(even, color=colours.RED, linewidth=2, label=words))
    if not load.tokens.all():
        keys.append(Patch(facecolor=_NO_VALUE, label="only NaN to route on"))
    if (shares == 0).any():
        keys.append(Patch(facecolor="white", edgecolor=colours.GREY, label="never chosen"))
    size = float(np.clip(0.6 * 72 * min(8 / n_experts, height / n_blocks), 4, 12))
    cells, label = ringed
    if cells:
        points = [(expert, load.blocks.index(block)) for block, expert in cells]
        keys.append(axes.add_line(_rings(points, colours.INK, size, label)))
    for line, (block, expert, words) in enumerate(failures):
        axes.add_line(_rings([at := (expert, load.blocks.index(block))], colours.RED, 20, words))
        callout(axes, at, words, line)
    figures.legend(figure, keys)
    return figure


def _rings(points: Sequence[tuple[int, int]], colour: str, size: float, label: str) -> Line2D:
    return Line2D(
        [x for x, _ in points],
        [y for _, y in points],
        linestyle="",
        marker="o",
        markersize=size,
        markerfacecolor="none",
        markeredgecolor=colour,
        markeredgewidth=size / 8,
        path_effects=[withStroke(linewidth=size / 4, foreground="white")],
        clip_on=False,
        label=label,
    )
