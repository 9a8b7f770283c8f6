"""The result of `llmlab.zoom`."""

from typing import TYPE_CHECKING

from llmlab import markup
from llmlab.inspect.zooming.zoom_record import ZoomRecord
from llmlab.placement.units import describe_unit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Zoom:
    """One block of a trace. `table` has a row for each site, and `plot` draws them.

    `recomputed` says that attention was fused, so that its pattern was computed from q and k.
    `differs` is the first site that did not repeat the trace's values, and normally `None`.
    """

    def __init__(self, record: ZoomRecord) -> None:
        self._record, self.block, self.row = record, record.block, record.row
        self.recomputed, self.differs = record.recomputed, record.differs

    @property
    def table(self) -> "pd.DataFrame":
        """`used` is the largest share of the dtype's range. The last three columns are counts."""
        import pandas as pd

        return pd.DataFrame(self._record.rows.values()).set_index("site")

    def plot(
        self, kind: str = "sites", *, site: str | None = None, head: int | None = None
    ) -> "Figure":
        """`"sites"`, a site's `"histogram"` or `"values"`, or `"attention"`.

        `site` is by default the onset's, or else the one nearest its limit. `"attention"` shows all
        heads unless `head` names one.
        """
        from llmlab.inspect.zooming import plots

        return plots.picture(self._record, kind, site=site, head=head)

    def __repr__(self) -> str:
        return f"<Zoom into {describe_unit(self.block)} of {self._record.run.name}>"

    def _repr_html_(self) -> str:
        return markup.image(self.plot(), "The largest magnitude at each site")


def zoom_record(zoom: Zoom) -> ZoomRecord:
    """The data behind a zoom."""
    return zoom._record
