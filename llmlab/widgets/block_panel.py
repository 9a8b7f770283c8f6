"""What the page shows of the open block."""

import math
from typing import Any

import numpy as np

from llmlab import colours
from llmlab.inspect.records.worst import largest_value
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.zooming.summary import SiteSummary, signed_scale
from llmlab.inspect.zooming.zoom_record import PATTERN, RECOMPUTED, ZoomRecord
from llmlab.widgets.live.opened import Opened
from llmlab.widgets.view import clip

_MOST_TEXTS, _THUMBNAIL_CELLS = 4096, 2**15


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
    return {
        "error": clip(zoom.warning()),
        "unit": str(zoom.block),
        "sites": [
            {key: None if value != value else value for key, value in each._asdict().items()}
            | {"limit": largest_value(each.dtype)}
            for each in zoom.rows.values()
        ],
        "onset": zoom.onset_site,
        "site": name,
        "head": head,
        "histogram": {"first": first, "counts": counts.tolist(), "zeros": summary.zeros},
        "values": _plane(summary, (head or 0) if summary.by_key else 0),
        "attention": None if head is None else _attention(zoom, head),
        "signed": colours.SIGNED,
    }


def _plane(summary: SiteSummary, plane: int) -> dict[str, Any]:
    cells, site = summary.cells[plane], summary.site
    return {
        "cells": cells.astype("<f4").tobytes(),
        "size": cells.shape,
        "shape": summary.shape,
        "strides": summary.strides,
        "by_key": summary.by_key,
        "head_width": site.width if site.axes == "heads" else None,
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
        "pattern": _plane(summary, head),
    }
