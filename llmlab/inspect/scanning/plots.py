"""The picture of a scan: each prompt's KL, in the order of the prompts."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from llmlab import colours, figures
from llmlab.figures.notation import label_log_axis
from llmlab.inspect.scanning.scan_record import ScanRecord

_FLOOR = 1e-12  # float32's own noise; a smaller KL is drawn here


def by_prompt(scan: ScanRecord, title: str, subtitle: str) -> Figure:
    figure = figures.new_picture(10, 3.8, title, subtitle)
    axes = figure.subplots()
    shown = {
        i: max(row.kl, _FLOOR) for i, row in enumerate(scan.rows) if row.finite and row.kl >= 0
    }
    levels = [*shown.values(), *([max(scan.max_kl, _FLOOR)] if scan.max_kl is not None else [])]
    low, high = min(levels, default=1e-3) / 3, max(levels, default=1.0) * 8
    over = {i for i in shown if scan.fails(scan.rows[i])}
    others = [i for i in range(len(scan.rows)) if i not in shown]
    series = {
        "a prompt": ([i for i in shown if i not in over], "o", colours.BLUE),
        "past max_kl": (sorted(over), "D", colours.RED),
        "not finite": ([i for i in others if not scan.rows[i].finite], "X", colours.RED),
        "reference not finite": ([i for i in others if scan.rows[i].finite], "s", colours.GREY),
    }
    axes.set(yscale="log", ylim=(low, high), xlabel="prompt", ylabel="mean KL, in nats")
    keys = []
    for label, (prompts, marker, colour) in series.items():
        heights, size = [shown.get(i, high / 1.8) for i in prompts], 4 if marker == "o" else 8
        if prompts:
            keys += axes.plot(prompts, heights, marker, color=colour, ms=size, label=label)
    if others:  # they have no KL, so they get a band of their own
        axes.axhspan(high / 2.6, high, color=colours.GREY, alpha=0.15, lw=0)
        axes.text(0.003, 0.985, "no KL", color=colours.GREY, va="top", transform=axes.transAxes)
    if math.isfinite(mean := scan.whole.kl):
        keys.append(axes.axhline(max(mean, _FLOOR), color=colours.INK, lw=1, label="all tokens"))
    if scan.max_kl is not None:
        keys.append(axes.axhline(levels[-1], color=colours.RED, ls="--", lw=1.2, label="max_kl"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    label_log_axis(axes.yaxis)
    figures.legend(figure, keys)
    return figure
