"""The data of one block that was run again in detail. Users get it wrapped in a `Zoom`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from llmlab.errors import unknown
from llmlab.inspect.records.site_rows import SiteRow, site_rows
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.zooming.summary import SiteSummary
from llmlab.models.architecture.sites import canonical
from llmlab.placement.units import Unit

PATTERN = "attn.pattern"
RECOMPUTED = "recomputed in float32 from q and k, as the fused kernel does not show its own"


@dataclass(frozen=True, repr=False, eq=False)
class ZoomRecord:
    """Sites go by their local names here, such as `"attn.q"`."""

    run: TraceRecord
    block: Unit
    row: int  # of the batch
    summaries: Mapping[str, SiteSummary]
    recomputed: bool  # attention was fused, so its pattern was computed from q and k
    differs: str | None  # the first site that did not repeat the trace's values
    chosen: npt.NDArray[np.int64] | None = None  # each token's experts, [tokens, k]

    @cached_property
    def rows(self) -> dict[str, SiteRow]:
        rows = site_rows(self.run.steps, self.block, self.row)
        return {name: rows[name] for name in self.summaries if name in rows}

    def chosen_site(self, name: object) -> str:
        """The local name of the site asked for. For `None`, that of the site most worth seeing."""
        if name is None:
            if (onset := self.onset_site) is not None:
                return onset
            rows = list(self.rows.values())
            spoiled = [row for row in rows if row.nan or row.posinf or row.neginf]
            return (spoiled[0] if spoiled else max(rows, key=lambda row: row.used)).site
        for local in self.rows:
            if isinstance(name, str) and canonical(name) in (
                local,
                self.summaries[local].site.name,
            ):
                return local
        raise unknown("site", name, list(self.rows), f"This block has {', '.join(self.rows)}.")

    @property
    def onset_site(self) -> str | None:
        onset = self.run.onset
        wanted = onset.site if onset and onset.row == self.row else None
        return next((n for n in self.rows if self.summaries[n].site.name == wanted), None)

    def first_head(self, name: str) -> int:
        """The attention head to show first: the onset's, or else the one with the worst value."""
        summary, onset = self.summaries[name], self.run.onset
        if onset and self.onset_site and onset.head is not None and summary.by_key:
            by_kv_head = summary.site.heads // self.summaries[self.onset_site].site.heads
            return onset.head * by_kv_head
        return int(np.abs(summary.cells).max((1, 2)).argmax())

    def warning(self) -> str:
        if self.differs is None:
            return ""
        return (
            f"Run again, {self.differs} has other values than in the trace. A weight, a hook or a "
            "kernel has changed since, or the kernel does not repeat itself."
        )
