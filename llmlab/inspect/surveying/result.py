"""The result of `llmlab.survey`."""

import html
import math
import os
from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, NamedTuple

from llmlab.inspect.archive import replacing
from llmlab.inspect.wording import spell_kl

if TYPE_CHECKING:
    import pandas as pd

_COLOURS = {  # each cell also says its status in words
    "ok": "#CDEBDD",
    "far": "#FBE3B2",
    "wrong": "#F7C59F",
    "non-finite": "#F4A9A0",
    "not implemented": "#FBF0B2",
    "not used": "#EEEEEE",
    "error": "#E7CDE0",
}
_CELL = "padding: 4px 10px; text-align: left; border: 1px solid #BBBBBB"


class Outcome(NamedTuple):
    status: str
    kl: float = math.nan
    op: str | None = None
    step: int | None = None
    site: str | None = None
    detail: str = ""


@dataclass(frozen=True)
class SurveyCell:
    source: str
    dtype: str
    kernels: str
    placement: str
    status: str
    kl: float
    op: str | None
    step: int | None
    site: str | None
    detail: str

    def __str__(self) -> str:
        if self.status in ("ok", "far"):
            return f"{self.status}, {spell_kl(self.kl)}"
        if self.step is not None:
            return f"{self.status}: step {self.step}, {self.site}"
        if self.status == "not implemented":
            return f"{self.status}: {self.op or self.dtype}"
        return f"error: {self.site}" if self.status == "error" and self.site else self.status


@dataclass(frozen=True, repr=False)
class Survey:
    """What works: a cell for each source × dtype × backend × placement.

    A cell's `status` is "ok", "far" (no op is wrong, but the KL is above 0.05), "wrong",
    "non-finite", "not implemented", "not used" or "error".
    """

    cells: tuple[SurveyCell, ...]

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each cell."""
        import pandas as pd

        return pd.DataFrame([asdict(cell) for cell in self.cells]).astype({"step": "Int64"})

    def to_markdown(self, path: str | os.PathLike[str] | None = None) -> str:
        """The table for an issue or a README. With `path`, it is also written there."""
        header, rows = self._grid()
        lines = [header, ["---"] * len(header)]
        lines += [[*labels, *map(str, cells)] for labels, cells in rows]
        table = ["| " + " | ".join(map(_escaped, line)) + " |" for line in lines]
        notes = [f"- {_escaped(note)}" for note in self._notes()]
        return _written("\n".join([*table, *([""] if notes else []), *notes, ""]), path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The coloured table. With `path`, it is also written there."""
        header, rows = self._grid()

        def heads(labels: list[str]) -> str:
            return "".join(f'<th style="{_CELL}">{html.escape(label)}</th>' for label in labels)

        lines = [heads(header)] + [
            heads(labels)
            + "".join(
                f'<td style="{_CELL}; color: #222222; background: {_COLOURS[cell.status]}" '
                f'title="{html.escape(cell.detail)}">{html.escape(str(cell))}</td>'
                for cell in cells
            )
            for labels, cells in rows
        ]
        text = (
            '<table style="border-collapse: collapse; font-family: sans-serif; font-size: 13px">'
            + "".join(f"<tr>{line}</tr>" for line in lines)
            + "</table>"
            + "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        )
        return _written(text.encode("ascii", "xmlcharrefreplace").decode(), path)

    def _grid(self) -> tuple[list[str], list[tuple[list[str], list[SurveyCell]]]]:
        """A column for each dtype, which keeps the table narrow."""
        rows: dict[tuple[str, ...], dict[str, SurveyCell]] = {}
        for cell in self.cells:
            rows.setdefault((cell.source, cell.kernels, cell.placement), {})[cell.dtype] = cell
        header = ["model", "kernels", "placement", *next(iter(rows.values()))]
        return header, [(list(labels), list(cells.values())) for labels, cells in rows.items()]

    def _notes(self) -> list[str]:
        """A cell is too small for an error's message, or for the kernels that never ran."""
        noted = (c for c in self.cells if c.detail and c.status in ("error", "not used", "ok"))
        return list(dict.fromkeys(f"{cell.source}: {cell.detail}" for cell in noted))

    def __str__(self) -> str:
        return self.to_markdown()

    def __repr__(self) -> str:
        counts = Counter(cell.status for cell in self.cells)
        return f"<Survey: {', '.join(f'{n} {status}' for status, n in counts.items())}>"

    def _repr_html_(self) -> str:
        return self.to_html()


def _escaped(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|").replace("*", r"\*").replace("<", r"\<")


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        with replacing(path) as partial:
            partial.write_text(text, encoding="utf-8")
    return text
