"""The result of `llmlab.headroom`. Importing it loads pandas."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pandas as pd

from llmlab.inspect.wording import percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED = 8


class Headroom(pd.DataFrame):
    """A DataFrame whose `plot` draws the share of the range in use. A slice is a plain one."""

    @staticmethod
    def of(
        rows: Iterable[tuple[str, int | None, float, float]], name: str, dtype: str
    ) -> "Headroom":
        plain = pd.DataFrame(rows, columns=["site", "block", "absmax", "used"])
        table = Headroom(plain.astype({"block": "Int64"}))
        table.attrs = {"model": name, "dtype": dtype}
        return table

    def plot(self) -> "Figure":  # type: ignore[override]
        """A matplotlib figure, with a line for each kind of site that comes closest."""
        from llmlab.inspect.headroom.plots import headroom_plot

        title = f"{self.attrs['model']}: headroom in {self.attrs['dtype']}"
        return headroom_plot(title, self._verdict(), self._used(), self.attrs["dtype"])

    def _used(self) -> dict[str, float]:
        return dict(zip(self["site"], self["used"], strict=True))

    def _verdict(self) -> str:
        used = self._used()
        worst = max(used, key=used.__getitem__)
        largest = f"{worst} uses {percent(used[worst])} of the range"
        # Scores that are out of range after their product was do not add a place to fix.
        over = [site for site, share in used.items() if share > 1]
        over = [s for s in over if not (s.endswith(".scores") and s[:-6] + "qk" in over)]
        if not over:
            return f"Nothing overflows on this prompt: {largest}"
        more = f" and {len(over) - _MOST_NAMED} more" if over[_MOST_NAMED:] else ""
        return f"Overflows at {', '.join(over[:_MOST_NAMED])}{more}. At worst, {largest}"

    def _repr_html_(self) -> str:
        closest = self.nlargest(max(_MOST_NAMED, int((self["used"] > 1).sum())), "used")
        return (
            f"<p><b>{self._verdict()}</b></p>{closest.to_html(max_rows=20)}"
            f"<p>The {len(closest)} closest of {len(self)} sites.</p>"
        )
