"""A comparison's pictures."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from llmlab import colours, figures
from llmlab.inspect.comparing.comparison import Position, largest
from llmlab.inspect.comparing.fault import Fault, SiteErrors
from llmlab.inspect.drawing import MOST_LABELS, callout, depth_axis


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
    top = _log_scale(axes, np.concatenate([totals, owns, limits[owns > 0]]))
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
    if first is not None:
        at_first = names.index(first.site)
        spot = (x[at_first], min(owns[at_first], top))
        words = f"{first.site}, {first.backend if first.cause == 'kernel' else first.cause}"
        # Errors are small before the fault, so there is room on that side.
        callout(axes, spot, words, left=spot[0] + 1.5 > (n_blocks + 2) * 0.3, below=spot[1] >= top)
    axes.set_ylabel("error at the worst token, as a share of its size")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: _percent(y)))
    depth_axis(axes, n_blocks)
    _finish(figure, axes)
    return figure


def by_position(title: str, verdict: str, positions: Sequence[Position]) -> Figure:
    figure = figures.new_picture(10, 3.8, title, verdict)
    axes = figure.subplots()
    x, kl = np.array([p.token for p in positions]), np.array([p.kl for p in positions])
    same = np.array([p.top1 for p in positions])
    top, finite = _log_scale(axes, kl), np.isfinite(kl)
    y = np.where(finite, np.maximum(kl, axes.get_ylim()[0]), top)
    for chosen, marker, colour, label in (
        (same, "o", colours.BLUE, "same top token"),
        (finite & ~same, "D", colours.RED, "another top token"),
        (~finite, "x", colours.INK, "not finite"),
    ):
        if chosen.any():
            size = 6 if len(x) <= MOST_LABELS else 3
            axes.plot(x[chosen], y[chosen], marker, c=colour, ms=size, label=label, clip_on=False)
    if decoded := [p.token for p in positions if p.step]:
        axes.axvline(min(decoded) - 0.5, color=colours.INK, ls="--", lw=1, label="end of prompt")
    if len(x) <= MOST_LABELS and not any(p.row for p in positions):
        labels = [f"{figures.printable(p.text).strip()[:14]}  {p.token}" for p in positions]
        axes.set_xticks(x, labels, rotation=90, fontsize=8.5, parse_math=False)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    note = "\n(0 is drawn on the axis)" if (kl == 0).any() else ""
    axes.set(xlabel="token", ylabel=f"KL of the next prediction, in nats{note}")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}"))
    axes.grid(axis="y", color="#EEEEEE")
    axes.spines[["top", "right"]].set_visible(False)
    _finish(figure, axes)
    return figure


def _log_scale(axes: Axes, values: npt.NDArray[np.float64]) -> float:
    """Fits the axis to the values. Gives the height at which to show infinite ones."""
    shown = values[np.isfinite(values) & (values > 0)]
    low, high = (shown.min(), shown.max()) if shown.size else (1e-9, 1e-3)
    low = min(max(low, high * 1e-12), high / 10)
    axes.set_yscale("log")
    axes.set_ylim(low / 2, high * 10)
    axes.yaxis.set_minor_formatter(NullFormatter())
    return float(high * 5)


def _percent(share: float) -> str:
    power = round(math.log10(share)) + 2
    return f"{100 * share:,.{max(0, -power)}f}%" if -8 < power < 7 else f"1e{power}%"


def _finish(figure: Figure, axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    else:
        axes.text(0.5, 0.5, "No difference", transform=axes.transAxes, ha="center")
