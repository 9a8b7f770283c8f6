"""The colours that plots, tables and widgets share."""

from collections.abc import Iterable
from itertools import cycle

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, RED, YELLOW = "#56B4E9", "#D55E00", "#F0E442"
INK, GREY = "#222222", "#666666"
SIGNED = (SKY, BLUE, "#14141E", "#A06C00", YELLOW)  # a scale from negative to positive
MOODS = {"good": GREEN, "doubt": ORANGE, "bad": RED, "none": GREY}  # of a verdict
_TINTS = (SKY, ORANGE, GREEN, PINK, YELLOW, RED)


def device_colours(labels: Iterable[str]) -> dict[str, str]:
    """The CPU and the disk always look the same. The others take colours in the order given."""
    fixed, free = {"cpu": BLUE, "disk": "#767676"}, cycle((ORANGE, GREEN, PINK, SKY, YELLOW))
    return {label: fixed.get(label) or next(free) for label in dict.fromkeys(labels)}


def tints(names: Iterable[str]) -> dict[str, str]:
    """See-through colours for dtypes and backends, on which any theme's text can be read."""
    fills = (colour + alpha for alpha in cycle(("59", "A6")) for colour in _TINTS)
    return dict(zip(dict.fromkeys(names), fills, strict=False))


def ink_on(colour: str) -> str:
    """The colour of text that can be read on a device's."""
    return "#FFFFFF" if colour in device_colours(["cpu", "disk"]).values() else "#111111"
