"""The colours that plots, tables and widgets share."""

from collections.abc import Iterable
from itertools import cycle

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, RED, YELLOW = "#56B4E9", "#D55E00", "#F0E442"
INK, GREY = "#222222", "#666666"
SIGNED = (SKY, BLUE, "#14141E", "#A06C00", YELLOW)  # a scale from negative to positive
MOODS = {"good": GREEN, "doubt": ORANGE, "bad": RED, "none": GREY}  # of a verdict
_OWN_TINTS = {
    "float32": "#80808066",
    "float16": "#8C5A1E66",
    "bfloat16": "#3F51B559",
    "eager": f"{SKY}59",
    "sdpa": f"{ORANGE}73",
    "numba": f"{GREEN}59",
    "int8": f"{BLUE}66",
    "cupy": f"{PINK}66",
    "triton": f"{YELLOW}80",
    "liger": f"{RED}80",
}
_USERS_TINTS = ("#A020F099", "#E0115F99", "#5AAE0099", "#0050FF8C")


def device_colours(labels: Iterable[str]) -> dict[str, str]:
    """The CPU and the disk always look the same. The others take colours in the order given."""
    fixed, free = {"cpu": BLUE, "disk": "#767676"}, cycle((ORANGE, GREEN, PINK, SKY, YELLOW))
    return {label: fixed.get(label) or next(free) for label in dict.fromkeys(labels)}


def tints(names: Iterable[str]) -> dict[str, str]:
    """See-through colours for dtypes and backends, on which any theme's text can be read.

    llmlab's own always look the same. Users' kernels take stronger ones, in the order given.
    """
    free = cycle(_USERS_TINTS)
    return {name: _OWN_TINTS.get(name) or next(free) for name in dict.fromkeys(names)}


def ink_on(colour: str) -> str:
    """The colour of text that can be read on a device's."""
    return "#FFFFFF" if colour in device_colours(["cpu", "disk"]).values() else "#111111"
