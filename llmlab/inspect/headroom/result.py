"""The result of `llmlab.headroom`. Importing it loads pandas."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pandas as pd

from llmlab.inspect.wording import percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED = 8
Row = tuple[str, int | None, float, float]


class Headroom(pd.DataFrame):
    """A DataFrame whose `plot` draws the share of the range in use. A slice is a plain one."""

    @staticmethod
    def of(rows: Iterable[Row], masked: Iterable[Row], name: str, dtype: str) -> "Headroom":
        table = Headroom(_table(rows))
        table.attrs = {"model": name, "dtype": dtype, "masked": tuple(masked)}
        return table

    @property
    def masked(self) -> pd.DataFrame:
        """The same columns for each block's `attn.qk`, over the cells that the mask hides."""
        return _table(self.attrs["masked"])

    def plot(self) -> "Figure":  # type: ignore[override]
        """A matplotlib figure, with a line for each kind of site that comes closest."""
        from llmlab.inspect.headroom.plots import headroom_plot

        title = f"{self.attrs['model']}: headroom in {self.attrs['dtype']}"
        masked = dict(zip(self.masked["block"], self.masked["used"], strict=True))
        return headroom_plot(title, self._verdict(), _used(self), masked, self.attrs["dtype"])

    def _verdict(self) -> str:
        used, masked = _used(self), self._masked_words()
        worst = max(used, key=used.__getitem__)
        largest = f"{worst} uses {percent(used[worst])} of the range"
        # Scores that are out of range after their product was do not add a place to fix.
        over = [site for site, share in used.items() if share > 1]
        over = [s for s in over if not (s.endswith(".scores") and s[:-6] + "qk" in over)]
        if over:
            return f"Overflows at {_some(over)}. At worst, {largest}" + f". {masked}" * bool(masked)
        if masked:
            return f"{masked}. No visible value overflows: {largest}"
        return f"Nothing overflows on this prompt: {largest}"

    def _masked_words(self) -> str:
        """Empty if no masked cell overflows."""
        over = [site for site, share in _used(self.masked).items() if share > 1]
        return (
            f"Masked cells overflow at {_some(over)}, which can give NaN where the mask is added, "
            "as in transformers' eager attention"
        ) * bool(over)

    def __repr__(self) -> str:
        masked = self._masked_words()
        return super().__repr__() + f"\n{masked}. See .masked." * bool(masked)

    def _repr_html_(self) -> str:
        closest = self.nlargest(max(_MOST_NAMED, int((self["used"] > 1).sum())), "used")
        masked = self.masked[self.masked["used"] > 1]
        return (
            f"<p><b>{self._verdict()}</b></p>{closest.to_html(max_rows=20)}"
            f"<p>The {len(closest)} closest of {len(self)} sites.</p>"
            + f"{masked.to_html(max_rows=20)}<p>Masked cells that overflow.</p>"
            * (len(masked) > 0)
        )


def _table(rows: Iterable[Row]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows), columns=["site", "block", "absmax", "used"])
    return table.astype({"block": "Int64"})


def _used(table: pd.DataFrame) -> dict[str, float]:
    return dict(zip(table["site"], table["used"], strict=True))


def _some(sites: list[str]) -> str:
    more = f" and {len(sites) - _MOST_NAMED} more" if sites[_MOST_NAMED:] else ""
    return ", ".join(sites[:_MOST_NAMED]) + more
