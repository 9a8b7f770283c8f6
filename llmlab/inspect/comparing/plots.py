"""A comparison's pictures."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from llmlab import colours, figures
from llmlab.figures.notation import label_log_axis
from llmlab.inspect.comparing.comparison import Position, largest
from llmlab.inspect.comparing.fault import Fault, SiteErrors
from llmlab.inspect.drawing import MOST_LABELS, callout, depth_axis, token_label
from llmlab.models.tokenizer.partial import in_context

_MOST_ROWS = 6


def by_depth(
    title: str, verdict: str, steps: Sequence[Mapping[str, SiteErrors]], first: Fault | None
) -> Figure:
    """Each site at its worst token of any step."""
    names = list(dict.fromkeys(name for step in steps for name in step))
    total, own, limit, units = [], [], [], []
    for name in names:
        found = [step[name] for step in steps if name in step]
        worst = max((each.errors for each in found), key=lambda errors: errors.excess.max())
        at = worst.excess.argmax()
        own.append(float(worst.own.flatten()[at]))
        limit.append(float(worst.limit.flatten()[at]))
        total.append(np.fmax.reduce([largest(each.errors.total) for each in found]))
        units.append(found[0].site.unit)
    n_blocks = max((unit + 1 for unit in units if isinstance(unit, int)), default=0)
    sizes, seen, places = Counter(units), Counter[object](), []
    for unit in units:  # a unit's sites are spread over its width
        centre = unit if isinstance(unit, int) else -1 if unit == "embed" else n_blocks
        places.append(centre - 0.5 + (seen[unit] + 0.5) / sizes[unit])
        seen[unit] += 1
    x, totals, owns, limits = map(np.array, (places, total, own, limit))

    figure = figures.new_picture(10, 4.2, title, verdict)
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
    if first is not None:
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
    """Of one row. `top` is the height for a KL that is not finite."""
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
    """Fits the axis to the values. Gives the height at which to show infinite ones."""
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
