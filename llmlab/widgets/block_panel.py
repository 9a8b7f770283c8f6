"""What the page shows of the open block."""

import math
from typing import Any

import numpy as np

from llmlab import colours
from llmlab.inspect.records.site_rows import site_rows
from llmlab.inspect.records.worst import largest_value
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.zooming.summary import SiteSummary, signed_scale
from llmlab.inspect.zooming.zoom_record import PATTERN, RECOMPUTED, ZoomRecord
from llmlab.models.architecture.sites import Site
from llmlab.widgets.live.opened import Opened
from llmlab.widgets.routing import weights_by_expert
from llmlab.widgets.view import clip

_MOST_TEXTS, _THUMBNAIL_CELLS, _CHOICE_CELLS = 4096, 2**15, 2**14
_MOST_CHOICE_ROWS = 128


def token_texts(trace: TraceRecord) -> list[str]:
    """Empty for a run with too many tokens to send. The page then gives positions alone."""
    texts = trace.token_labels(0)
    return [clip(text, 16) for text in texts] if len(texts) <= _MOST_TEXTS else []


def block_state(opened: Opened) -> dict[str, Any]:
    if (zoom := opened.zoom) is None:
        return {"error": clip(opened.error)}
    name, head = opened.shown_site(), opened.shown_head()
    summary = zoom.summaries[name]
    first, counts = summary.histogram()
    state = {
        "error": clip(zoom.warning()),
        "unit": str(zoom.block),
        "sites": _site_rows(zoom),
        "onset": zoom.onset_site,
        "site": name,
        "head": head,
        "histogram": {"first": first, "counts": counts.tolist(), "zeros": summary.zeros},
        "values": _plane(zoom, summary, (head or 0) if summary.by_key else 0),
        "attention": None if head is None else _attention(zoom, head),
        "signed": colours.SIGNED,
    }
    if (choice := _choice_site(zoom)) is not None and opened.site == choice.local:
        state |= {"site": choice.local, "histogram": None, "values": _choice_plane(zoom)}
    return state


def _choice_site(zoom: ZoomRecord) -> Site | None:
    """The zoom has no summary of it, since it holds the numbers of experts."""
    sites = (record.site for record in zoom.run.steps[0].sites.values())
    return next((s for s in sites if s.unit == zoom.block and s.holds == "choice"), None)


def _site_rows(zoom: ZoomRecord) -> list[dict[str, Any]]:
    rows = {
        name: {key: None if value != value else value for key, value in each._asdict().items()}
        | {"limit": largest_value(each.dtype)}
        for name, each in zoom.rows.items()
    }
    if (choice := _choice_site(zoom)) is None:
        return list(rows.values())
    assert choice.block is not None
    row = site_rows(zoom.run.steps, zoom.block, zoom.row)[choice.local]._asdict()
    words = f"{choice.width} of {zoom.run.steps[0].routes[choice.block].n_experts:,} experts"
    after = max(i for i, n in enumerate(rows) if zoom.summaries[n].site.name in choice.reads)
    listed = list(rows.values())
    listed.insert(after + 1, row | {"absmax": None, "used": None, "words": words})
    return listed


def _kind(site: Site) -> str:
    """What a picture's columns are. `static/planes.js` has the words for each kind."""
    if site.routed:
        return "routed"
    if site.holds in ("router logits", "router weights"):
        return "experts" if site.holds == "router logits" else "places"
    return "keys" if site.axes == "scores" else site.axes


def _choice_plane(zoom: ZoomRecord) -> dict[str, Any]:
    assert isinstance(zoom.block, int)
    steps = zoom.run.steps
    shape = sum(step.ids.shape[1] for step in steps), steps[0].routes[zoom.block].n_experts
    stride = -(-shape[0] // max(1, min(_MOST_CHOICE_ROWS, _CHOICE_CELLS // shape[1])))
    cells = weights_by_expert(steps, zoom.block, stride)
    return {
        "kind": "choice",
        "cells": cells.astype("<f4").tobytes(),
        "size": cells.shape,
        "shape": shape,
        "strides": (stride, 1),
        "by_key": False,
        "scale": None,
        "most": float(np.nan_to_num(cells).max(initial=0)) or 1.0,
    }


def _plane(zoom: ZoomRecord, summary: SiteSummary, plane: int) -> dict[str, Any]:
    cells, site, kind = summary.cells[plane], summary.site, _kind(summary.site)
    rows = None
    if kind == "state":  # only the row of a pass's last token has one
        ends = np.cumsum([step.ids.shape[1] for step in zoom.run.steps]) - 1
        rows = np.unique(ends // summary.strides[0]).tolist()
        cells = cells[rows]
    # A row that stands for several tokens has no one set of experts.
    named = kind in ("routed", "places") and summary.strides[0] == 1
    return {
        "kind": kind,
        "rows": rows,
        "groups": site.width if kind == "places" else site.heads,
        "group_width": 1 if kind == "places" else site.width,
        "chosen": zoom.chosen.tolist() if named and zoom.chosen is not None else None,
        "cells": cells.astype("<f4").tobytes(),
        "size": cells.shape,
        "shape": summary.shape,
        "strides": summary.strides,
        "by_key": summary.by_key,
        "scale": None if site.local == PATTERN else signed_scale(cells),
    }


def _attention(zoom: ZoomRecord, head: int) -> dict[str, Any]:
    summary = zoom.summaries[PATTERN]
    cells = summary.cells
    stride = -(-cells.shape[1] // max(1, math.isqrt(_THUMBNAIL_CELLS // len(cells))))
    edges = np.arange(0, cells.shape[1], stride)
    small = np.maximum.reduceat(np.maximum.reduceat(cells, edges, 1), edges, 2)  # NaN wins
    return {
        "note": RECOMPUTED if zoom.recomputed else "",
        "thumbnails": small.astype("<f4").tobytes(),
        "side": len(edges),
        "heads": len(cells),
        "pattern": _plane(zoom, summary, head),
    }
