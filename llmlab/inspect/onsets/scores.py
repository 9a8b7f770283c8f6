"""Which non-finite attention scores the soft-cap or the softmax absorbs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from llmlab.inspect.records.stats import Cells
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Call


def feeds_softmax(site: Site) -> bool:
    return site.holds in ("qk", "scores")


def feeds_cap(call: Call) -> bool:
    return call.site.holds == "qk" and call.options["softcap"] is not None


def fatal_scores(call: Call, cells: Cells) -> Tensor:
    """The non-finite scores that are not absorbed."""
    if feeds_cap(call):  # which makes either infinity finite
        return cells.values.isnan()
    assert cells.counted is not None
    return beyond_softmax(cells.values, cells.counted, call.options)


def beyond_softmax(scores: Tensor, seen: Tensor, options: Mapping[str, Any]) -> Tensor:
    """All the non-finite scores but -inf beside a finite score, or beside its head's sink."""
    finite = scores.isfinite()
    row_has_finite = (finite & seen).any(-1, keepdim=True)
    if (sinks := options.get("sinks")) is not None:
        row_has_finite = row_has_finite | ~sinks.isneginf()[:, None, None]
    return ~finite & ~(scores.isneginf() & row_has_finite)
