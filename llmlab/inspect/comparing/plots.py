"""A comparison's pictures."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from llmlab import colours, figures
from llmlab.errors import LlmlabError, one_of, whole_number
from llmlab.figures.notation import label_log_axis
from llmlab.inspect.comparing.comparison_record import ComparisonRecord, Position, largest
from llmlab.inspect.comparing.error_map import ErrorMap, Mark, blocks_of, spot_words
from llmlab.inspect.pictures.drawing import (
    MOST_LABELS,
    callout,
    cell_image,
    depth_axis,
    label_tokens,
    token_label,
)
from llmlab.inspect.pictures.grid import MOST_COLUMNS
from llmlab.models.tokenizer.partial import in_context
from llmlab.placement.units import describe_unit

_MOST_ROWS = 6


def picture(result: ComparisonRecord, kind: str, row: int | None) -> Figure:
    """What `Comparison.plot` draws."""
    one_of("plot", kind, ["depth", "map", "position", "blame"])
    if row is not None:
        if kind != "map":
            raise LlmlabError(f'Only the "map" is of one row. Leave row out for {kind!r}.')
        row = whole_number("row", row, 0, result.spans[0][1][0] - 1)
    if kind == "map":
        return by_cell(result, row)
    if kind == "depth":
        return by_depth(result)
    if kind == "blame":
        return by_unit(result)
    if not result.positions:
        advice = "Add `logits` to the dump"
        advice = advice if result.judged else 'Trace again with keep="logits"'
        raise LlmlabError(f"No logits were recorded, so there is no KL to draw. {advice}.")
    return by_position(result.title, result.headline(), result.positions)


def by_cell(result: ComparisonRecord, row: int | None, headed: bool = True) -> Figure:
    """Units × tokens. `headed=False` leaves out the title and verdict, for a page that has them."""
    errors = ErrorMap(result)
    row = errors.worst_row() if row is None else row
    cells, units, spots = errors.cells(row, MOST_COLUMNS), errors.units, errors.spots(row)
    which = f"row {row}" * (errors.n_rows > 1)
    title = ", ".join(filter(None, [result.title * headed, which]))
    height = float(np.clip(0.24 * len(units), 2.0, 7.0))
    size = 10, height + 1.7 + 0.3 * len(spots)
    figure = figures.new_picture(*size, title, result.headline() * headed)
    axes, stride = figure.subplots(), cells.grid.stride

    shades = np.ma.masked_where(cells.marks > Mark.WRONG, cells.shades)
    palette = errors.palette()
    style = {"cmap": ListedColormap(palette), "vmin": -0.5, "vmax": len(palette) - 0.5}
    bar = figure.colorbar(cell_image(axes, shades, (1, stride), **style), pad=0.015, fraction=0.03)
    places, labels = zip(*errors.ticks, strict=True)
    bar.set_ticks([place * len(palette) - 0.5 for place in places], labels=labels, fontsize=8)
    bar.set_label(textwrap.fill(errors.metric, 24), fontsize=9)
    lost = np.ma.masked_not_equal(cells.marks, Mark.NOT_FINITE)
    cell_image(axes, lost, (1, stride), cmap=ListedColormap(["#DDDDDD"]))

    keys: list[Line2D | Patch] = []
    points = 72 * min(8 / cells.marks.shape[1], height / len(units))  # a cell's shorter side
    for mark, marker in ((Mark.WRONG, "D"), (Mark.NOT_FINITE, "X")):
        y, x = np.nonzero(cells.marks == mark)
        if len(x):
            look: dict[str, Any] = {"marker": marker, "ls": "", "c": colours.INK, "mec": "white"}
            ms = min(6 if mark == Mark.WRONG else 8, max(0.55 * points, 4 * (len(x) < 200)))
            axes.plot((x + 0.5) * stride - 0.5, y, ms=ms, mew=ms / 10, **look)
            keys.append(Line2D([], [], label=mark.label, ms=7, **look))
    if (cells.marks == Mark.NOT_JUDGED).any():
        keys.append(Patch(fc="white", ec=colours.GREY, label=Mark.NOT_JUDGED.label))
    hatched: dict[str, Any] = {"fc": "white", "ec": "#BBBBBB", "hatch": "////", "lw": 0}
    for depth in (missing := np.flatnonzero(cells.marks[:, 0] == Mark.NOT_RECORDED)):
        axes.axhspan(depth - 0.5, depth + 0.5, zorder=0.5, **hatched)
    if len(missing):
        keys.append(Patch(label=Mark.NOT_RECORDED.label, **hatched))

    axes.set(xlim=(-0.5, errors.n_tokens - 0.5), ylim=(len(units) - 0.5, -0.5), ylabel="block")
    outline = [withStroke(linewidth=4.5, foreground="white")]
    if errors.n_tokens > errors.prompt_length:
        end = errors.prompt_length - 0.5
        keys.append(axes.axvline(end, color=colours.INK, ls="--", lw=1.2, label="end of prompt"))
    ring: dict[str, Any] = {"marker": "o", "ls": "", "mfc": "none", "mec": colours.RED, "mew": 2.5}
    for line, spot in enumerate(spots):
        at = spot.token, spot.depth
        axes.plot(*at, ms=22, path_effects=outline, clip_on=False, zorder=1.5, **ring)
        callout(axes, at, spot_words(spot), line)
    last, every = len(units) - 1, -(-len(units) // 36)
    shown = [0, *range(1 if every == 1 else 1 + every, last - every + 1, every), last]
    axes.set_yticks(shown, [str(units[depth]) for depth in shown], fontsize=8.5)
    label_tokens(axes.xaxis, errors.texts(row), stride)
    if keys:
        figures.legend(figure, keys)
    return figure


def by_unit(result: ComparisonRecord, headed: bool = True) -> Figure:
    """`blame`, in the order of depth."""
    blame = result.blame
    n_blocks = max((unit + 1 for unit in blame.index if isinstance(unit, int)), default=0)
    x = np.array([{"embed": -1, "head": n_blocks}.get(unit, unit) for unit in blame.index])
    recovered = blame["recovered"].to_numpy(float)
    figure = figures.new_picture(10, 3.8, result.title * headed, result.headline() * headed)
    axes, finite = figure.subplots(), np.isfinite(recovered)
    top = 1.2 * np.abs(recovered[finite]).max(initial=0) or 1.0
    for chosen, heights, colour, label in (
        (finite & (recovered > 0), recovered, colours.BLUE, "nearer the reference"),
        (finite & (recovered < 0), recovered, colours.ORANGE, "further from it"),
        (recovered == np.inf, np.full(len(x), top), colours.GREEN, "makes the run finite"),
        (recovered == -np.inf, np.full(len(x), -top), colours.RED, "makes it not finite"),
    ):
        if chosen.any():
            axes.bar(x[chosen], heights[chosen], color=colour, label=label)
    axes.axhline(0, color=colours.INK, linewidth=0.8)
    depth_axis(axes, n_blocks)
    axes.set_ylabel("KL recovered when that unit alone\nruns as in the reference, in nats")
    if not (finite & (recovered != 0)).any():  # no bar has a height to read
        axes.set_yticks([0])
    if recovered[0] > 0:
        words = f"{describe_unit(blame.index[0])}: leaves KL {blame['kl'].iloc[0]:.2g}"
        callout(axes, (x[0], min(recovered[0], top)), words)
    _finish(figure, axes)
    return figure


def by_depth(result: ComparisonRecord, headed: bool = True) -> Figure:
    """Each site at its worst token of any step."""
    steps, first = result.steps, result.first
    names = list(dict.fromkeys(name for step in steps for name in step))
    total, own, limit, units = [], [], [], []
    for name in names:
        found = [step[name] for step in steps if name in step]
        worst = max((each.errors for each in found), key=lambda errors: errors.excess.max())
        at = worst.excess.argmax()
        own.append(float(worst.own.flatten()[at]))
        limit.append(float(worst.limit.flatten()[at]))
        furthest = np.fmax.reduce([largest(each.errors.total) for each in found])
        total.append(np.nan if found[0].site.holds == "choice" else furthest)  # a flip is no error
        units.append(found[0].site.unit)
    n_blocks = blocks_of(result)
    sizes, seen, places = Counter(units), Counter[object](), []
    for unit in units:  # a unit's sites are spread over its width
        centre = unit if isinstance(unit, int) else -1 if unit == "embed" else n_blocks
        places.append(centre - 0.5 + (seen[unit] + 0.5) / sizes[unit])
        seen[unit] += 1
    x, totals, owns, limits = map(np.array, (places, total, own, limit))

    figure = figures.new_picture(10, 4.2, result.title * headed, result.headline() * headed)
    axes = figure.subplots()
    top = _log_scale(axes, np.concatenate([totals, owns, limits[owns > 0]]), percent=True)
    known = np.isfinite(totals) & (totals > 0)
    marker = "o" if known.sum() < 60 else ""
    if known.any():
        label = "total error, against the reference"
        drawn = known | np.isinf(totals)  # the line breaks where it is infinite
        axes.plot(x[drawn], totals[drawn], color=colours.BLUE, marker=marker, ms=4, label=label)
    wrong, erred = owns > limits, owns > 0
    if erred.any():
        label = "most that rounding explains"
        axes.plot(x[erred], limits[erred], "_", color=colours.GREY, ms=4, label=label)
        fine = erred & ~wrong
        axes.plot(x[fine], owns[fine], ".", color=colours.GREEN, ms=4, label="own error")
    if wrong.any():
        y = np.minimum(owns[wrong], top)
        axes.plot(x[wrong], y, "D", color=colours.RED, ms=5, label="own error beyond it", zorder=4)
    if (lost := np.isinf(totals) | np.isinf(owns)).any():
        axes.axhspan(top / 1.6, top * 2, color="#E8E8E8", linewidth=0, zorder=0)
        axes.plot(x[lost], np.full(lost.sum(), top), "x", c=colours.INK, ms=4, label="not finite")
    depth_axis(axes, n_blocks)
    if first is not None and first.site in names:
        at_first = names.index(first.site)
        spot = (x[at_first], min(owns[at_first], top))
        words = f"{first.site}, {first.backend if first.cause == 'kernel' else first.cause}"
        callout(axes, spot, words)
    axes.set_ylabel("error at the worst token, as a share of its size")
    _finish(figure, axes)
    return figure


def by_position(title: str, verdict: str, positions: Sequence[Position]) -> Figure:
    """A panel for each row of the batch, on one scale. A large batch shows its worst rows."""
    by_row: dict[int, list[Position]] = {}
    for position in positions:
        by_row.setdefault(position.row, []).append(position)
    worst = {row: np.nan_to_num([p.kl for p in by_row[row]], nan=np.inf).max() for row in by_row}
    rows = sorted(sorted(by_row, key=lambda row: -worst[row])[:_MOST_ROWS])
    if len(rows) < len(by_row):
        title += f": the {len(rows)} of {len(by_row)} rows with the largest KL"

    figure = figures.new_picture(10, 1.0 + 2.8 * len(rows), title, verdict)
    panels = figure.subplots(len(rows), squeeze=False, sharey=True)[:, 0]
    kl, tokens = np.array([p.kl for p in positions]), [p.token for p in positions]
    top = _log_scale(panels[0], kl)
    for row, axes in zip(rows, panels, strict=True):
        axes.set_xlim(min(tokens) - 0.5, max(tokens) + 0.5)
        axes.set_title(f"row {row}" if len(by_row) > 1 else "", loc="left", fontsize=10)
        _draw_positions(axes, by_row[row], top)
    note = "\n(0 is drawn on the axis)" if (kl == 0).any() else ""
    panels[len(rows) // 2].set_ylabel(f"KL of the next prediction, in nats{note}")
    panels[-1].set_xlabel("token")
    _finish(figure, panels[0])
    return figure


def _draw_positions(axes: Axes, positions: Sequence[Position], top: float) -> None:
    """Draw one row of the batch. `top` is the height for a KL that is not finite."""
    x, kl = np.array([p.token for p in positions]), np.array([p.kl for p in positions])
    same, finite = np.array([p.top1 for p in positions]), np.isfinite(kl)
    y = np.where(finite, np.maximum(kl, axes.get_ylim()[0]), top)
    left, right = axes.get_xlim()
    few = right - left <= MOST_LABELS
    for chosen, marker, colour, label in (
        (same, "o", colours.BLUE, "same top token"),
        (finite & ~same, "D", colours.RED, "another top token"),
        (~finite, "x", colours.INK, "not finite"),
    ):
        if chosen.any():
            size = 6 if few else 3
            axes.plot(x[chosen], y[chosen], marker, c=colour, ms=size, label=label, clip_on=False)
    if decoded := [p.token for p in positions if p.step]:
        axes.axvline(min(decoded) - 0.5, color=colours.INK, ls="--", lw=1, label="end of prompt")
    if few:
        labels = map(token_label, in_context([p.text for p in positions]), x)
        axes.set_xticks(x, list(labels), rotation=90, fontsize=8.5, parse_math=False)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", color="#EEEEEE")
    axes.spines[["top", "right"]].set_visible(False)


def _log_scale(axes: Axes, values: npt.NDArray[np.float64], percent: bool = False) -> float:
    """Fit the axis to the values. Returns the height at which to draw infinite ones."""
    shown = values[np.isfinite(values) & (values > 0)]
    low, high = (shown.min(), shown.max()) if shown.size else (1e-9, 1e-3)
    low = min(max(low, high * 1e-12), high / 10)
    axes.set_yscale("log")
    axes.set_ylim(low / 2, high * 10)
    label_log_axis(axes.yaxis, percent=percent)
    return float(high * 5)


def _finish(figure: Figure, axes: Axes) -> None:
    """One legend for all panels. If there is nothing to put in it, `axes` says so."""
    keys = {
        label: key
        for panel in figure.axes
        for key, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if keys:
        figures.legend(figure, list(keys.values()))
    else:
        axes.text(0.5, 0.5, "No difference", transform=axes.transAxes, ha="center")
