"""Axes, marks and labels that the pictures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.offsetbox import AnnotationBbox, TextArea
from matplotlib.patches import ConnectionPatch, Patch
from matplotlib.ticker import MaxNLocator

from llmlab import colours, figures
from llmlab.inspect.records.worst import KINDS

MARKS = {  # label, marker, the cell's colour
    "nan": ("NaN", "X", "#DDDDDD"),
    "+inf": ("+inf", "^", "#F7B48A"),
    "-inf": ("−inf", "v", "#EBC4DD"),
}
MOST_LABELS = 64
_LONGEST = 16  # characters of a token's label: an escaped emoji and its part still fit
_CALLOUT = {"fontsize": 9.5, "fontweight": "bold", "color": colours.INK, "parse_math": False}


def depth_axis(axes: Axes, n_blocks: int) -> None:
    """Units along x: `embed` at -1, each block at its index, and `head` after them."""
    every = -(-n_blocks // 20) or 1
    blocks = range(0 if every == 1 else every, n_blocks - every + 1, every)
    axes.set_xticks([-1, *blocks, n_blocks], ["embed", *map(str, blocks), "head"])
    axes.set(xlim=(-1.5, n_blocks + 0.5), xlabel="block")
    axes.grid(axis="y", color="#EEEEEE")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def callout(axes: Axes, at: tuple[float, float], words: str, line: int = 0) -> None:
    """Names a point from above the axes, where it hides no mark. x must have its limits by now.

    A second label takes the next `line`.
    """
    left, right = axes.get_xlim()
    across = (at[0] - left) / (right - left)
    top = axes.get_xaxis_transform()
    # The box slides along with the point, and so stays within the width of the axes.
    anchor = TextArea(figures.printable(words), textprops=_CALLOUT)
    box = AnnotationBbox(
        anchor,
        (at[0], 1),
        (0, 8 + 24 * line),
        xycoords=top,
        boxcoords="offset points",
        box_alignment=(across, 0),
        bboxprops={"boxstyle": "round,pad=0.35", "fc": "white", "ec": colours.RED, "lw": 1.5},
        annotation_clip=False,
    )
    axes.add_artist(box)
    leader = ConnectionPatch(at, (at[0], 1), axes.transData, top, shrinkA=9, shrinkB=0)
    leader.set(color=colours.RED, linewidth=1.5, zorder=1, in_layout=False)  # under the marks
    axes.add_artist(leader)


def cell_image(axes: Axes, cells: npt.NDArray[Any], strides: tuple[int, int], **style: Any) -> Any:
    """An image in which a cell stands for `strides` rows and columns."""
    bottom, right = (n * stride - 0.5 for n, stride in zip(cells.shape, strides, strict=True))
    extent = (-0.5, right, bottom, -0.5)
    return axes.imshow(cells, aspect="auto", interpolation="nearest", extent=extent, **style)


def draw_non_finite(
    axes: Axes, kinds: npt.NDArray[Any], strides: tuple[int, int], height: float, fill: bool = True
) -> list[Line2D | Patch]:
    """Gives the legend's keys. `height` is that of the axes, in inches.

    Without `fill`, the marked cells keep their colour, for a value that is true of them as well.
    """
    if fill:
        fills = ListedColormap([MARKS[kind][2] for kind in KINDS])
        marked = np.ma.masked_equal(kinds, 0)
        cell_image(axes, marked, strides, cmap=fills, vmin=0.5, vmax=len(KINDS) + 0.5)
    cell_points = 72 * min(8 / kinds.shape[1], height / kinds.shape[0])
    edge = 0 if fill else 0.7  # a white outline, for cells that may be dark
    legend: list[Line2D | Patch] = []
    for code, kind in enumerate(KINDS, 1):
        label, marker, _ = MARKS[kind]
        y, x = (
            (at + 0.5) * n - 0.5 for at, n in zip(np.nonzero(kinds == code), strides, strict=True)
        )
        if len(x):
            style = {"marker": marker, "ls": "", "color": colours.INK, "mec": "white", "mew": edge}
            size = min(8, max(0.7 * cell_points, 5 if len(x) < 200 else 0))  # a few must stand out
            axes.add_line(Line2D(x, y, markersize=size, rasterized=len(x) > 2000, **style))  # type: ignore[arg-type]
            legend.append(Line2D([], [], label=label, markersize=8, **style))  # type: ignore[arg-type]
    return legend


def pooling_note(stride: int) -> str:
    return f" (each cell is the worst of {stride})" if stride > 1 else ""


def token_label(text: str, position: int) -> str:
    text = figures.printable(text)
    text = text.strip() or "␣" * len(text)
    return f"{text if len(text) <= _LONGEST else text[: _LONGEST - 1] + '…'}  {position}"


def label_tokens(axis: Axis, texts: Sequence[str], stride: int, most: int = MOST_LABELS) -> None:
    axis.set_label_text(f"token{pooling_note(stride)}")
    if len(texts) > most:
        axis.set_major_locator(MaxNLocator(integer=True))
        return
    labels = [token_label(text, position) for position, text in enumerate(texts)]
    rotation = 90 if isinstance(axis, XAxis) else 0
    axis.set_ticks(range(len(labels)), labels, rotation=rotation, fontsize=8.5, parse_math=False)
