"""A bar for each device: what it holds, against what it has."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from llmlab import colours, figures
from llmlab.placement.memory import Memory, memory_label
from llmlab.placement.planner import Budgets, Usage
from llmlab.sizes import format_size, size_unit

_PARTS = {
    "weights": ("weights", colours.BLUE),
    "cache": ("KV cache or recurrent state", colours.ORANGE),
    "working": ("working memory", colours.SKY),
}


def memory_plot(
    used: Mapping[Memory | None, Usage], budgets: Budgets, title: str, subtitle: str
) -> Figure:
    memories = list({**budgets, **used})
    usages = [used.get(memory, Usage()) for memory in memories]
    largest = max(*budgets.values(), *(usage.total for usage in usages), 1)
    scale, unit = size_unit(largest)
    figure = figures.new_picture(9, 1.1 + 0.5 * len(memories), title, subtitle)
    axes = figure.subplots()

    left = [0.0] * len(memories)
    for part, (label, colour) in _PARTS.items():
        widths = [getattr(usage, part) / scale for usage in usages]
        if any(widths):
            axes.barh(range(len(memories)), widths, 0.6, left, color=colour, label=label)
        left = [a + b for a, b in zip(left, widths, strict=True)]
    if rows := [row for row, memory in enumerate(memories) if memory in budgets]:
        widths = [budgets[memories[row]] / scale for row in rows]
        axes.barh(rows, widths, 0.6, fill=False, edgecolor=colours.INK, label="budget")
    for row, (memory, usage) in enumerate(zip(memories, usages, strict=True)):
        of = f" of {format_size(budgets[memory])}" if memory in budgets else ""
        end = max(usage.total, budgets.get(memory, 0)) + 0.012 * largest
        axes.text(end / scale, row, format_size(usage.total) + of, va="center", fontsize=9)

    labels = [figures.printable(memory_label(memory)) for memory in memories]
    axes.set_yticks(range(len(memories)), labels)
    axes.set(xlabel=f"memory, {unit}", ylabel="device", xlim=(0, 1.36 * largest / scale))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure
