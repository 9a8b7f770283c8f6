"""A picture of what runs where: device, dtype and each op's backend, by unit."""

from collections.abc import Mapping
from itertools import groupby

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from llmlab import colours, figures
from llmlab.inspect.pictures.drawing import depth_axis
from llmlab.placement.units import Unit

_WIDTH = 10
_DEVICES = ("device", "experts")  # the rows that name devices


def kernels_plot(title: str, subtitle: str, rows: Mapping[str, Mapping[Unit, str]]) -> Figure:
    """`rows` has `"device"`, maybe `"experts"`, `"dtype"` and ops. A cell may be empty."""
    n_units = len(rows["device"])
    devices = colours.device_colours(
        name for key in _DEVICES for name in rows.get(key, {}).values() if name
    )
    names = [
        name for key, row in rows.items() if key not in _DEVICES for name in row.values() if name
    ]
    fills = colours.tints(names)

    figure = figures.new_picture(_WIDTH, 1.2 + 0.3 * len(rows), title, subtitle)
    axes = figure.subplots()
    for y, (key, row) in enumerate(rows.items()):
        left = -1.5
        for name, units in groupby(row.values()):
            width, label = len(list(units)), figures.printable(name)
            if name:
                fill = devices[name] if key in _DEVICES else fills[name]
                axes.barh(y, width, 0.84, left, color=fill, edgecolor="white")
                if 0.085 * len(label) < (_WIDTH - 1.3) * width / n_units:  # inches
                    ink = colours.ink_on(devices[name]) if key in _DEVICES else colours.INK
                    style = {"ha": "center", "va": "center", "fontsize": 9, "color": ink}
                    axes.text(left + width / 2, y, label, style, parse_math=False)
            left += width
    depth_axis(axes, n_units - 2)
    axes.grid(False)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(ylim=(len(rows) - 0.5, -0.5), ylabel="setting or op")
    keys = [Patch(color=c, label=figures.printable(name)) for name, c in devices.items()]
    keys += [Patch(facecolor=c, label=figures.printable(name)) for name, c in fills.items()]
    figures.legend(figure, keys)
    return figure
