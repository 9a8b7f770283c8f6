"""Axes, marks and labels that the pictures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from llmlab import colours, figures
from llmlab.inspect.worst import KINDS

MARKS = {  # label, marker, the cell's colour
    "nan": ("NaN", "X", "#DDDDDD"),
    "+inf": ("+inf", "^", "#F7B48A"),
    "-inf": ("−inf", "v", "#EBC4DD"),
}
MOST_LABELS = 64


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
        color=colours.INK,
        bbox={"boxstyle": "round,pad=0.35", "fc": "white", "ec": colours.RED, "lw": 1.5},
        arrowprops={"arrowstyle": "-", "color": colours.RED, "lw": 2, "shrinkB": 12},
        zorder=6,
        parse_math=False,
    )


def cell_image(axes: Axes, cells: npt.NDArray[Any], strides: tuple[int, int], **style: Any) -> Any:
    """An image in which a cell stands for `strides` rows and columns."""
    bottom, right = (n * stride - 0.5 for n, stride in zip(cells.shape, strides, strict=True))
    extent = (-0.5, right, bottom, -0.5)
    return axes.imshow(cells, aspect="auto", interpolation="nearest", extent=extent, **style)


def draw_non_finite(
    axes: Axes, kinds: npt.NDArray[Any], strides: tuple[int, int], height: float
) -> list[Line2D | Patch]:
    """Gives the legend's keys. `height` is that of the axes, in inches."""
    fills = ListedColormap([MARKS[kind][2] for kind in KINDS])
    marked = np.ma.masked_equal(kinds, 0)
    cell_image(axes, marked, strides, cmap=fills, vmin=0.5, vmax=len(KINDS) + 0.5)
    cell_points = 72 * min(8 / kinds.shape[1], height / kinds.shape[0])
    legend: list[Line2D | Patch] = []
    for code, kind in enumerate(KINDS, 1):
        label, marker, _ = MARKS[kind]
        y, x = (
            (at + 0.5) * n - 0.5 for at, n in zip(np.nonzero(kinds == code), strides, strict=True)
        )
        if len(x):
            style = {"marker": marker, "linestyle": "", "color": colours.INK, "markeredgewidth": 0}
            size = min(8, max(0.7 * cell_points, 5 if len(x) < 200 else 0))  # a few must stand out
            axes.add_line(Line2D(x, y, markersize=size, rasterized=len(x) > 2000, **style))  # type: ignore[arg-type]
            legend.append(Line2D([], [], label=label, markersize=8, **style))  # type: ignore[arg-type]
    return legend


def pooling_note(stride: int) -> str:
    return f" (each cell is the worst of {stride})" if stride > 1 else ""


def label_tokens(axis: Axis, texts: Sequence[str], stride: int, most: int = MOST_LABELS) -> None:
    axis.set_label_text(f"token{pooling_note(stride)}")
    if len(texts) > most:
        axis.set_major_locator(MaxNLocator(integer=True))
        return
    labels: list[str] = []
    for text in map(figures.printable, texts):
        text = text.strip() or "␣" * len(text)
        labels.append(f"{text if len(text) <= 14 else text[:13] + '…'}  {len(labels)}")
    rotation = 90 if isinstance(axis, XAxis) else 0
    axis.set_ticks(range(len(labels)), labels, rotation=rotation, fontsize=8.5, parse_math=False)
