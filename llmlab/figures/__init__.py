"""What all pictures share. Importing it loads matplotlib, so do that only when drawing."""

import io
import textwrap
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.text import Text

from llmlab.colours import GREY, INK
from llmlab.figures import fonts


class Picture(Figure):
    """A figure that a notebook displays by itself, and that pyplot does not hold on to."""

    def draw(self, renderer: RendererBase) -> None:
        for text in self.findobj(Text):
            fonts.add_fallbacks(text)
        super().draw(renderer)

    def _repr_png_(self) -> bytes:
        return render(self, "png")


def render(figure: Figure, file_type: str, dpi: int | None = None) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_type, dpi=dpi or "figure")
    return buffer.getvalue()


def legend(figure: Figure, keys: Sequence[Artist]) -> None:
    """Below the axes. Labels are text: matplotlib would drop `_x`, and typeset `$x$`."""
    labels = [str(key.get_label()) for key in keys]
    box = figure.legend(
        keys, ["x"] * len(keys), loc="outside lower center", ncols=6, frameon=False, fontsize=9
    )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def new_picture(width: float, height: float, title: str, subtitle: str) -> Picture:
    """An empty figure under its headings. `height`, in inches, is that of the part below them."""
    blocks = [
        (textwrap.wrap(printable(title), int(width * 9)), 12, "bold", INK),
        (textwrap.wrap(printable(subtitle), int(width * 12.5)), 9.5, "normal", GREY),
    ]
    heights = [len(lines) * size / 72 * 1.25 + 0.07 for lines, size, _, _ in blocks]
    total = height + sum(heights) + 0.12
    figure = Picture(figsize=(width, total), dpi=110, facecolor="white")
    figure.set_layout_engine("constrained", rect=(0.005, 0.005, 0.99, height / total))
    top = total - 0.12
    for (lines, size, weight, colour), used in zip(blocks, heights, strict=True):
        style = {"fontsize": size, "fontweight": weight, "color": colour, "va": "top"}
        figure.text(0.012, top / total, "\n".join(lines), style, parse_math=False)
        top -= used
    return figure


def printable(text: str) -> str:
    """`text`, with an escape for each character that no installed font can draw."""
    return "".join(
        c if c.isprintable() and fonts.can_draw(c) else c.encode("unicode_escape").decode()
        for c in text
    )
