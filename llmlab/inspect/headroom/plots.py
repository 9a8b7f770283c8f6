"""The picture of `llmlab.headroom`."""

import math
import re
from collections.abc import Mapping

import torch
from matplotlib.figure import Figure

from llmlab import colours, figures
from llmlab.dtypes import DTYPES
from llmlab.figures.notation import label_log_axis
from llmlab.inspect.pictures.drawing import depth_axis
from llmlab.inspect.wording import spell

_STYLES = list(
    zip((colours.BLUE, colours.ORANGE, colours.GREEN, colours.PINK), "os^D", strict=True)
)


def headroom_plot(
    title: str, verdict: str, used: Mapping[str, float], masked: Mapping[int, float], dtype: str
) -> Figure:
    """`used` is by site, in execution order, and `masked` by block."""
    points: dict[str, list[tuple[int, float]]] = {}
    last = -1
    # Sites that stay in float32 lie some thirty powers of ten lower, and would squash the rest.
    floor = 1e-15 * max(used.values())
    for site, share in used.items():
        match = re.fullmatch(r"blocks\.(\d+)\.(.+)", site)
        last = int(match[1]) if match else last
        depth = last if match or last < 0 else last + 1
        if share > floor:
            points.setdefault(match[2] if match else site, []).append((depth, share))
    # The residual stream has three sites in a block, which would draw one line three times.
    kinds = [kind for kind in points if kind not in ("resid_pre", "resid_mid")]
    closest = sorted(kinds, key=lambda kind: -max(share for _, share in points[kind]))

    figure = figures.new_picture(10, 4.2, title, verdict)
    axes = figure.subplots()
    for kind, (colour, marker) in zip(closest, _STYLES, strict=False):
        x, y = zip(*points.pop(kind), strict=True)
        axes.plot(x, y, color=colour, marker=marker, markersize=5, lw=1.5, label=kind, zorder=3)
    if rest := [point for each in points.values() for point in each]:
        x, y = zip(*rest, strict=True)
        axes.plot(x, y, ".", color="#BBBBBB", markersize=5, label="other sites")

    finite = [share for share in (*used.values(), *masked.values()) if share < math.inf]
    top = max(4.0, 3 * max(finite))
    if over := {block: min(share, top) for block, share in masked.items() if share > 1}:
        x, y = zip(*over.items(), strict=True)
        axes.plot(x, y, "x", color="black", label="attn.qk, masked", zorder=4, clip_on=False)
    limit = f"{dtype} overflows above {spell(torch.finfo(DTYPES[dtype]).max)}"
    axes.axhspan(1, top, color=colours.RED, alpha=0.1, linewidth=0)
    axes.axhline(1, color=colours.RED, lw=1.5, label=limit)
    axes.set(yscale="log", ylabel="largest magnitude, as a share of the range")
    axes.set_ylim(top=top)
    label_log_axis(axes.yaxis, percent=True)
    depth_axis(axes, last + 1)
    figure.legend(loc="outside lower center", ncols=4 if over else 6, frameon=False, fontsize=9)
    return figure
