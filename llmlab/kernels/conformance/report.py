"""The result of `llmlab.kernels.check`."""

import html
import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from llmlab.kernels.conformance.running import Result
from llmlab.passing import Checked

if TYPE_CHECKING:
    import pandas as pd

_TINTS = {"failed": "#D55E0040", "passed": "#009E7330"}  # translucent, for light and dark themes


@dataclass(frozen=True, repr=False)
class Report(Checked):
    """Every case's result for one backend on one device."""

    backend: str
    device: str
    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """Nothing failed, and something ran."""
        return not self.failures and any(result.outcome == "passed" for result in self.results)

    @property
    def failures(self) -> list[Result]:
        """The smallest case first."""
        failed = (result for result in self.results if result.outcome == "failed")
        return sorted(failed, key=lambda result: math.prod(result.shape))

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each case and dtype."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.results))

    @property
    def matrix(self) -> "pd.DataFrame":
        """Op × dtype: how many cases had each outcome."""
        import pandas as pd

        return pd.DataFrame.from_dict(self._cells(), orient="index").rename_axis("op")

    def _cells(self) -> dict[str, dict[str, str]]:
        counts: dict[str, dict[str, Counter[str]]] = {}
        for result in self.results:
            row = counts.setdefault(result.op, {})
            row.setdefault(result.dtype, Counter())[result.outcome] += 1
        return {op: {d: _tally(c) for d, c in row.items()} for op, row in counts.items()}

    def _headline(self) -> str:
        verdict = "failed" if self.failures else "passed" if self.passed else "not supported"
        return f"{self.backend} on {self.device}: {verdict}"

    def _notes(self) -> list[str]:
        smallest: dict[str, Result] = {}
        for failure in self.failures:
            smallest.setdefault(failure.op, failure)
        skipped = (r for r in self.results if r.outcome in ("not supported", "not run"))
        return [
            *(f"Smallest failure: {failure}" for failure in smallest.values()),
            *dict.fromkeys(f"{r.outcome.capitalize()}: {r.detail}" for r in skipped),
        ]

    def _verdict(self) -> str:
        return "\n".join([self._headline(), *self._notes()])

    def __repr__(self) -> str:
        return "\n".join(
            [self._headline(), self.matrix.to_string(index_names=False), *self._notes()]
        )

    def _repr_html_(self) -> str:
        cells = self._cells()
        header = "".join(f"<th>{dtype}</th>" for dtype in next(iter(cells.values())))
        rows = "".join(
            f"<tr><th>{op}</th>{''.join(map(_cell, row.values()))}</tr>"
            for op, row in cells.items()
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        table = f"<table><tr><th></th>{header}</tr>{rows}</table>"
        return f"<p><b>{html.escape(self._headline())}</b></p>{table}{notes}"


def _tally(counts: Counter[str]) -> str:
    if set(counts) == {"not supported"}:
        return "not supported"
    order = ("failed", "passed", "not supported", "not run")
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in order if counts[outcome])


def _cell(text: str) -> str:
    tint = next((colour for outcome, colour in _TINTS.items() if outcome in text), "none")
    return f'<td style="background: {tint}">{text}</td>'
