"""Tick labels that keep to one notation along an axis."""

import math
from collections.abc import Sequence
from decimal import Decimal

from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, LogLocator, NullFormatter

_PLAIN = (1e-4, 1e6)  # magnitudes that are short enough without an exponent
_FEW_DECADES = 2.2  # with fewer, powers of ten alone would give one or two labels


def tick_labels(values: Sequence[float], unit: str = "") -> list[str]:
    """To two digits: all as decimals if each is short that way, and else all with an exponent."""
    rounded = [Decimal(f"{value:.1e}").normalize() for value in values]
    if all(value == 0 or _PLAIN[0] <= abs(float(value)) <= _PLAIN[1] for value in rounded):
        texts = [f"{value:,f}" for value in rounded]
    else:
        texts = [f"{value:e}".replace("e+", "e") for value in rounded]
    return [
        (text.replace("-", "−") if value else "0") + unit
        for value, text in zip(rounded, texts, strict=True)
    ]


def label_log_axis(axis: Axis, *, percent: bool = False) -> None:
    """Call it once the axis has its limits. With `percent`, its values are shares."""
    low, high = sorted(axis.get_view_interval())
    if math.log10(high / low) < _FEW_DECADES:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(_OneNotation(percent))
    axis.set_minor_formatter(NullFormatter())


class _OneNotation(Formatter):
    def __init__(self, percent: bool) -> None:
        self._scale, self._unit = (100, "%") if percent else (1, "")

    def __call__(self, x: float, pos: int | None = None) -> str:
        return tick_labels([x * self._scale], self._unit)[0]

    def format_ticks(self, values: list[float]) -> list[str]:
        """A locator also gives ticks beyond the ends, which must not decide the notation."""
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        shown = [value for value in values if low * 0.999 <= value <= high * 1.001]
        texts = tick_labels([value * self._scale for value in shown], self._unit)
        labels = dict(zip(shown, texts, strict=True))
        return [labels.get(value, "") for value in values]
