"""What a figure shows."""

import io

from matplotlib.text import Text


def texts(figure):
    figure.savefig(io.BytesIO(), format="png")
    return " ".join(text.get_text() for text in figure.findobj(Text))


def marks(figure, marker):
    lines = [line for line in figure.axes[1].lines if line.get_marker() == marker]
    return [tuple(point) for line in lines for point in line.get_xydata().tolist()]
