"""Pieces of HTML for notebook displays and reports. Each escapes the text that it is given.

Styles are inline and set no text colour, so that they suit any theme.
"""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING

from llmlab.colours import device_colours, ink_on

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def verdict(words: str, colour: str, note: str = "") -> str:
    style = f"border-left: 4px solid {colour}; padding: 4px 12px; margin: 6px 0; line-height: 1.5"
    below = f'<br><span style="opacity: .75">{escape(note)}</span>' if note else ""
    return f'<div style="{style}"><b>{escape(words)}</b>{below}</div>'


def text(words: str, before: str = "") -> str:
    """Text as it is, after what came `before` it."""
    style = "white-space: pre-wrap; overflow-wrap: anywhere; margin: 6px 0; padding: 0"
    faint = f'<span style="opacity: .6">{escape(before)}</span>' if before else ""
    return f'<pre style="{style}">{faint}{escape(words)}</pre>'


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        parts = (f'<{tag} style="text-align: left">{escape(str(cell))}</{tag}>' for cell in cells)
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(line("td", row) for row in rows)
    head = f"<thead>{line('th', columns)}</thead>" if columns else ""
    return f'<table style="margin: 6px 0">{head}<tbody>{body}</tbody></table>'


def image(figure: "Figure", description: str) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi="figure")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" style="max-width: 100%">'


def device_strip(labels: Sequence[str]) -> str:
    """A band for each stretch of units on one device, as wide as it has units."""
    colours = device_colours(labels)
    bands = "".join(
        f'<div title="{escape(label)}" style="flex: {len(list(units))} 0 0; min-width: 0; '
        f"background: {colours[label]}; color: {ink_on(colours[label])}; text-align: center; "
        f'line-height: 24px; white-space: nowrap; overflow: hidden">{escape(label)}</div>'
        for label, units in groupby(labels)
    )
    style = "display: flex; gap: 2px; max-width: 720px; margin: 6px 0; font-size: 12px"
    return f'<div style="{style}">{bands}</div>'
