"""The result of `llmlab.kernels.bench`."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from llmlab import colours, markup
from llmlab.kernels.conformance.running import Outcome
from llmlab.passing import Checked

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Timing:
    """One kernel on one call. Only a kernel that passed has `seconds`."""

    phase: str
    sites: str
    shape: tuple[int, ...]  # of the first argument
    backend: str
    seconds: float | None
    speedup: float | None  # over `eager`
    outcome: Outcome
    detail: str


@dataclass(frozen=True, repr=False)
class Benchmark(Checked):
    """The times of one kernel and of the built-in ones, on the shapes of `model`.

    A kernel has a time only for the calls on which its result was right.
    """

    backend: str
    op: str
    model: str
    dtype: str
    device: str
    tokens: int
    timings: tuple[Timing, ...]

    @property
    def passed(self) -> bool:
        """The kernel got no call wrong, and at least one right."""
        outcomes = {timing.outcome for timing in self._own()}
        return "failed" not in outcomes and "passed" in outcomes

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each phase, shape and backend, with `seconds` and the `speedup` over eager."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.timings)).astype({"seconds": float, "speedup": float})

    def _own(self) -> list[Timing]:
        return [timing for timing in self.timings if timing.backend == self.backend]

    def _headline(self) -> str:
        own = [timing.outcome for timing in self._own()]
        if wrong := own.count("failed"):
            found = f"wrong on {wrong} of {len(own)} calls, which are not timed"
        else:
            found = f"right on {own.count('passed')} of {len(own)} calls"
        return f"{self.backend} {self.op} on {self.device} in {self.dtype}: {found}"

    def _scope(self) -> str:
        return f"Median µs for a call, on the shapes of {self.model} at {self.tokens:,} tokens."

    def _notes(self) -> list[str]:
        """The first reason for each backend that lacks a time."""
        first: dict[tuple[str, str], str] = {}
        for t in self.timings:
            if t.outcome != "passed":
                words = f"{t.backend}, {t.phase} of {t.sites}: {t.outcome}: {t.detail}"
                first.setdefault((t.backend, t.outcome), words)
        return list(first.values())

    def _grid(self) -> tuple[list[str], list[list[str]]]:
        """A column for each backend, and a row for each call."""
        rows: list[list[str]] = []
        for t in self.timings:
            if t.backend == self.backend:  # each call's timings start with this kernel's
                rows.append([t.phase, t.sites, " × ".join(map(str, t.shape))])
            rows[-1].append(t.outcome if t.seconds is None else f"{1e6 * t.seconds:,.0f}")
        backends = dict.fromkeys(timing.backend for timing in self.timings)
        return ["phase", "sites", "input", *backends], rows

    def _verdict(self) -> str:
        return "\n".join([self._headline(), *self._notes()])

    def __repr__(self) -> str:
        import pandas as pd

        columns, rows = self._grid()
        grid = pd.DataFrame(rows, columns=columns).to_string(index=False)
        return "\n".join([self._headline(), self._scope(), grid, *self._notes()])

    def _repr_html_(self) -> str:
        colour = colours.MOODS["good" if self.passed else "bad"]
        notes = "".join(map(markup.text, self._notes()))
        top = markup.verdict(self._headline(), colour, self._scope())
        return top + markup.table(*self._grid()) + notes
