"""A trace's pictures."""

import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from llmlab import colours, figures
from llmlab.errors import LlmlabError, one_of, whole_number
from llmlab.figures.notation import label_log_axis
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.pictures.drawing import (
    MARKS,
    callout,
    cell_image,
    draw_non_finite,
    label_tokens,
)
from llmlab.inspect.pictures.expert_load import load_plot
from llmlab.inspect.pictures.grid import (
    FAULT,
    METRICS,
    MOST_COLUMNS,
    Grid,
    Spot,
    colour_range,
    grid_of,
    limit_of,
    spot_of,
)
from llmlab.inspect.pictures.kernels_plot import kernels_plot
from llmlab.inspect.records.record import StepRecord, UnitBytes, changed_at
from llmlab.inspect.records.routing import Load
from llmlab.inspect.records.worst import Peaks
from llmlab.inspect.tracing import tables
from llmlab.inspect.tracing.findings import Findings
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.wording import distinct
from llmlab.placement.memory import Memory
from llmlab.placement.memory_plot import memory_plot
from llmlab.placement.placement import describe_placement, device_labels, devices_of, experts_device
from llmlab.placement.planner import Usage
from llmlab.placement.simulated import SimulatedDevice
from llmlab.placement.units import Unit


def picture(
    trace: TraceRecord,
    kind: str,
    *,
    row: int | None = None,
    findings: Findings | None = None,
    token: int | None = None,
) -> Figure:
    """`Trace.plot`, with what else is known about the run. "experts" marks those of a `token`."""
    findings = findings or Findings()
    verdict = findings.verdict or trace.verdict()
    one_of("plot", kind, [*METRICS, "memory", "kernels", "experts"])
    if kind == "experts":
        return _experts(trace, row, token, verdict, findings.failures(trace))
    if kind == "memory":
        return memory(trace.name, trace.steps, trace.sizes)
    if kind == "kernels":
        subtitle = f"What ran at step {len(trace.steps) - 1}. {verdict}"
        return kernels_plot(trace.title(), subtitle, tables.what_ran(trace.steps[-1]))
    errors, against = _errors(trace, findings) if kind == "error" else ((), "")
    subtitle = f"{verdict.rstrip('.')}. {against}" if against else verdict
    return _token_map(trace, kind, row, subtitle, errors, findings.failures(trace))


def _experts(
    trace: TraceRecord,
    row: int | None,
    token: int | None,
    verdict: str,
    failures: Sequence[Onset | Fault],
) -> Figure:
    """The load of one row of the batch, or by default of them all."""
    shown = np.zeros((len(trace.generations), 1), bool)
    shown[slice(None) if row is None else trace.chosen_row(row)] = True
    load = Load.of((step.routes, step.counted & shown) for step in trace.steps)
    if not load.blocks:
        why = "has no experts" if trace.complete else "ran no experts before the error"
        raise LlmlabError(f'{trace.name} {why}, so there is no plot "experts". Try "overview".')
    spots = [
        (each.block, each.expert, f"{_spot_words(spot_of(each, 0))}, expert {each.expert}")
        for each in failures
        if each.block is not None and each.expert is not None and shown[each.row, 0]
    ]
    ringed = ((), "") if token is None else _experts_of(trace, trace.chosen_row(row), token)
    title = trace.title() + ("" if row is None else trace.row_words(row))
    return load_plot(title, f"{load.words()}. {verdict}", load, spots, ringed)


def _experts_of(trace: TraceRecord, row: int, token: int) -> tuple[list[tuple[int, int]], str]:
    """The blocks and experts that one token went to, and a label for them."""
    labels, length = trace.token_labels(row), trace.steps[0].ids.shape[1]
    token = whole_number("token", token, 0, len(labels) - 1)
    step, at = (trace.steps[0], token) if token < length else (trace.steps[token - length + 1], 0)
    routes = step.routes.items() if step.counted[row, at] else ()
    cells = [(block, int(e)) for block, route in routes for e in route.experts[row, at]]
    return cells, f'chosen by token {token} "{figures.printable(labels[token])}"'


def _errors(trace: TraceRecord, findings: Findings) -> tuple[Sequence[Peaks], str]:
    """The errors, and a sentence on what they are against: a baseline, or else the reference."""
    if findings.baseline is None and findings.errors:
        return findings.errors, findings.against
    difference = trace.against(findings.baseline)
    assert findings.baseline is not None
    return difference.errors, f"Against {findings.baseline.title()}. {difference.words()}"


def _token_map(
    trace: TraceRecord,
    metric: str,
    row: int | None,
    subtitle: str,
    errors: Sequence[Peaks],
    failures: Sequence[Onset | Fault],
) -> Figure:
    steps, row = trace.steps, failures[0].row if failures and row is None else trace.chosen_row(row)
    grid = grid_of(steps, row, MOST_COLUMNS, metric, errors)
    title = trace.title() + trace.row_words(row)
    spots = [spot_of(failure, len(grid.units)) for failure in failures if failure.row == row]
    placement = steps[-1].settings.placement
    devices = list(device_labels(placement).values())
    experts = [experts_device(placement, unit).label for unit in placement]
    figure, axes = heat_map(
        title, subtitle, grid, trace.dtypes(), spots, devices, _timeline(steps), metric, experts
    )
    label_tokens(axes.xaxis, trace.token_labels(row), grid.stride)
    return figure


def heat_map(
    title: str,
    verdict: str,
    grid: Grid,
    dtypes: Collection[str],
    spots: Sequence[Spot],
    devices: Sequence[str],
    events: Sequence[tuple[float, str]],
    metric: str = "overview",
    experts: Sequence[str] = (),
) -> tuple[Figure, Axes]:
    """Units × tokens, with the `devices` of each unit and of its `experts` beside it.

    The caller labels the tokens.
    """
    map_height = float(np.clip(0.24 * len(grid.units), 2.4, 7.0))
    figure = figures.new_picture(10, map_height + 1.5 + 0.3 * len(spots), title, verdict)
    strip, axes = figure.subplots(1, 2, sharey=True, width_ratios=[1, 60])

    _draw_magnitudes(figure, axes, grid, metric, dtypes)
    legend = draw_non_finite(axes, grid.kinds, (1, grid.stride), map_height, metric != "time")
    if ((grid.kinds == 0) & np.isnan(grid.values)).any():
        legend.append(Patch(facecolor="white", edgecolor=colours.GREY, label="no value"))
    axes.set(xlim=(-0.5, grid.n_tokens - 0.5), ylim=(len(grid.units) - 0.5, -0.5))
    legend[:0] = [_draw_spot(axes, spot, line) for line, spot in enumerate(spots)]
    legend += _draw_events(axes, events)
    legend += _draw_devices(strip, devices, experts or devices, grid)
    axes.tick_params(axis="y", length=0)
    figures.legend(figure, legend)
    return figure, axes


def memory(name: str, steps: Sequence[StepRecord], sizes: Mapping[Unit, UnitBytes]) -> Figure:
    settings = steps[-1].settings
    used: dict[Memory | None, Usage] = defaultdict(Usage)
    for unit, device in devices_of(settings.placement).items():
        used[device.home].weights += sizes[unit].weights - sizes[unit].experts
        used[experts_device(settings.placement, unit).home].weights += sizes[unit].experts
        used[device.compute].cache += sizes[unit].cache
    budgets: dict[Memory | None, int] = {
        m: m.memory for m in used if isinstance(m, SimulatedDevice)
    }
    title = f"{name}, {distinct(settings.dtypes.values())}"
    where = describe_placement(settings.placement)
    subtitle = f"Held at step {len(steps) - 1}, without working memory. {where}"
    return memory_plot(used, budgets, title, subtitle)


def _draw_magnitudes(
    figure: Figure, axes: Axes, grid: Grid, metric: str, dtypes: Collection[str]
) -> None:
    limit, name = limit_of(metric, dtypes)
    low, high, limit = colour_range(grid, limit)
    values = np.maximum(grid.values.astype(np.float64), low)
    image = cell_image(axes, values, (1, grid.stride), cmap="viridis", norm=LogNorm(low, high))
    bar = figure.colorbar(image, ax=axes, pad=0.015, fraction=0.03, aspect=30)
    label = METRICS[metric] + ("; zero is the darkest" if (grid.values == 0).any() else "")
    bar.set_label(textwrap.fill(label, 44), fontsize=9)
    label_log_axis(bar.ax.yaxis, percent=metric in ("range", "error"))
    bar.ax.tick_params(which="both", labelsize=8)
    if limit is not None:
        bar.ax.axhline(limit, color=colours.RED, linewidth=2)
        bar.ax.annotate(
            name.replace(" ", "\n"),
            (1, limit),
            (4 if limit > 1 else 36, 0),  # a limit of 1 has a tick's label beside it
            ("axes fraction", "data"),
            "offset points",
            color=colours.RED,
            fontsize=8,
            va="center",
        )


def _draw_spot(axes: Axes, spot: Spot, line: int) -> Line2D:
    ring = Line2D(
        [spot.token],
        [spot.depth],
        linestyle="",
        marker="o",
        markersize=22,
        markerfacecolor="none",
        markeredgecolor=colours.RED,
        markeredgewidth=2.5,
        path_effects=[withStroke(linewidth=5, foreground="white")],
        clip_on=False,
        zorder=1.5,  # under its neighbours' marks
        label="fault" if spot.kind == FAULT else "onset",
    )
    axes.add_line(ring)
    callout(axes, (spot.token, spot.depth), _spot_words(spot), line)
    key = Line2D([], [])
    key.update_from(ring)
    key.set_markersize(10)
    return key


def _spot_words(spot: Spot) -> str:
    return f"{MARKS[spot.kind][0] if spot.kind in MARKS else spot.kind} at {spot.site}"


def _timeline(steps: Sequence[StepRecord]) -> list[tuple[float, str]]:
    events = {1: "end of prompt"} if steps[1:] else {}
    events |= dict.fromkeys(changed_at(steps), "settings changed")
    return [(steps[0].ids.shape[1] + index - 1.5, label) for index, label in events.items()]


def _draw_events(axes: Axes, events: Sequence[tuple[float, str]]) -> list[Line2D | Patch]:
    lines: dict[str, Line2D | Patch] = {}
    outline = [withStroke(linewidth=3, foreground="white")]
    for x, label in events:
        style = "--" if label == "end of prompt" else ":"
        lines[label] = axes.axvline(
            x, color=colours.INK, linestyle=style, lw=1.2, label=label, path_effects=outline
        )
    return list(lines.values())


def _draw_devices(
    strip: Axes, labels: Sequence[str], experts: Sequence[str], grid: Grid
) -> list[Line2D | Patch]:
    fills, apart = colours.device_colours([*labels, *experts]), list(labels) != list(experts)
    for left, column in ((0, labels), (0.5, experts))[: 1 + apart]:
        top = -0.5
        for label, units in groupby(column):
            strip.axhspan(top, top := top + len(list(units)), left, color=fills[label], linewidth=0)
    last, every = len(grid.units) - 1, -(-len(grid.units) // 36)
    shown = [0, *range(1 if every == 1 else 1 + every, last - every + 1, every), last]
    strip.set_yticks(shown, [str(grid.units[index]) for index in shown], fontsize=8.5)
    strip.set(
        xticks=[], ylabel="block, its device and its experts'" if apart else "block, and its device"
    )
    strip.tick_params(length=0)
    strip.spines[:].set_visible(False)
    return [Patch(color=c, label=figures.printable(label)) for label, c in fills.items()]
