"""The result of `llmlab.zoom`."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from llmlab import markup
from llmlab.errors import LlmlabError, unknown, whole_number
from llmlab.inspect.tracing.trace import Trace
from llmlab.inspect.zooming.rows import SiteRow, site_rows
from llmlab.inspect.zooming.summary import SiteSummary
from llmlab.models.architecture.sites import canonical
from llmlab.placement.units import Unit, describe_unit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

PLOTS = ("sites", "histogram", "values", "attention")
PATTERN = "attn.pattern"
RECOMPUTED = "recomputed in float32 from q and k, as the fused kernel does not show its own"


class Zoom:
    """One block of a trace. `table` has a row for each site, and `plot` draws them.

    `recomputed` says that attention was fused, so that its pattern was computed from q and k.
    `differs` is the first site that did not repeat the trace's values, and normally `None`.
    """

    def __init__(
        self,
        run: Trace,
        block: Unit,
        row: int,
        summaries: Mapping[str, SiteSummary],
        recomputed: bool,
        differs: str | None,
    ) -> None:
        self.block, self.row, self.recomputed, self.differs = block, row, recomputed, differs
        self._run, self._summaries = run, summaries

    @property
    def table(self) -> "pd.DataFrame":
        """`used` is the largest share of the dtype's range. The last three columns are counts."""
        import pandas as pd

        return pd.DataFrame(self._rows.values()).set_index("site")

    def plot(
        self, kind: str = "sites", *, site: str | None = None, head: int | None = None
    ) -> "Figure":
        """`"sites"`, a site's `"histogram"` or `"values"`, or `"attention"`.

        `site` is by default the onset's, or else the one nearest its limit. `"attention"` shows all
        heads unless `head` names one.
        """
        from llmlab.inspect.zooming import plots

        if kind not in PLOTS:
            raise unknown("plot", kind, PLOTS)
        if site is not None and kind in ("sites", "attention"):
            raise LlmlabError(f"The plot {kind!r} takes no site.")
        if kind == "attention" and PATTERN not in self._summaries:
            raise LlmlabError(f"There is no attention in {describe_unit(self.block)}.")
        name = PATTERN if kind == "attention" else self._site(site)
        summary = self._summaries[name]
        if head is not None:
            if kind not in ("values", "attention") or not summary.by_key:
                raise LlmlabError("Only attention and the values of its inner sites take a head.")
            head = whole_number("head", head, 0, summary.site.heads - 1)
        if kind == "sites":
            return plots.sites(self)
        if kind == "histogram":
            return plots.histogram(self, name)
        if kind == "attention" and head is None:
            return plots.heads(self)
        return plots.values(self, name, self._head(name) if head is None else head)

    def __repr__(self) -> str:
        return f"<Zoom into {describe_unit(self.block)} of {self._run._name}>"

    def _repr_html_(self) -> str:
        return markup.image(self.plot(), "The largest magnitude at each site")

    @cached_property
    def _rows(self) -> dict[str, SiteRow]:
        rows = site_rows(self._run._steps, self.block, self.row)
        return {name: rows[name] for name in self._summaries if name in rows}

    def _site(self, name: object) -> str:
        if name is None:
            if (onset := self._onset_site) is not None:
                return onset
            rows = list(self._rows.values())
            spoiled = [row for row in rows if row.nan or row.posinf or row.neginf]
            return (spoiled[0] if spoiled else max(rows, key=lambda row: row.used)).site
        for local in self._rows:
            if isinstance(name, str) and canonical(name) in (
                local,
                self._summaries[local].site.name,
            ):
                return local
        raise unknown("site", name, list(self._rows), f"This block has {', '.join(self._rows)}.")

    @property
    def _onset_site(self) -> str | None:
        onset = self._run.onset
        wanted = onset.site if onset and onset.row == self.row else None
        return next((n for n in self._rows if self._summaries[n].site.name == wanted), None)

    def _head(self, name: str) -> int:
        """The plane to show first: the onset's head, or else the one with the worst value."""
        summary, onset = self._summaries[name], self._run.onset
        if onset and self._onset_site and onset.head is not None and summary.by_key:
            by_kv_head = summary.site.heads // self._summaries[self._onset_site].site.heads
            return onset.head * by_kv_head
        return int(np.abs(summary.cells).max((1, 2)).argmax())

    def _warning(self) -> str:
        if self.differs is None:
            return ""
        return (
            f"Run again, {self.differs} has other values than in the trace. A weight, a hook or a "
            "kernel has changed since, or the kernel does not repeat itself."
        )
