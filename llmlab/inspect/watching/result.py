"""What `llmlab.watch` gives."""

import html
from typing import TYPE_CHECKING

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError, unknown
from llmlab.inspect.onsets.onset import Onset, first_unabsorbed, verdict_of
from llmlab.inspect.watching.record import Log

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Watch:
    """The ops of a watched module. It fills while the `with` block runs.

    `onset` is the verdict. Its `site` is a module's path, and its `op` the PyTorch op in it.
    """

    def __init__(self, log: Log) -> None:
        self._log = log

    @property
    def onsets(self) -> list[Onset]:
        """All of them, in order."""
        return list(self._log.onsets)

    @property
    def onset(self) -> Onset | None:
        """The first onset whose values left their block, or the module."""
        return first_unabsorbed(self._log.onsets)

    @property
    def steps(self) -> int:
        """The number of outermost calls so far."""
        return len(self._log.steps)

    @property
    def stats(self) -> "pd.DataFrame":
        """A row for each op that computed floats. Mask cells are left out."""
        import pandas as pd

        rows = [
            (
                *(index, r.place.path, r.place.block, r.op, str(r.device), dtype_name(r.dtype)),
                *(r.absmax, r.rms, r.nan, r.posinf + r.neginf),
            )
            for index, step in enumerate(self._log.steps)
            for r in step.ops
        ]
        columns = ["step", "site", "block", "op", "device", "dtype", "absmax", "rms", "nan", "inf"]
        return pd.DataFrame(rows, columns=columns).astype({"block": "Int64"})

    def plot(self, kind: str = "overview") -> "Figure":
        """A matplotlib figure: block × token as the `"overview"`, or the weights' `"memory"`."""
        from llmlab.inspect.watching import plots

        if kind == "memory":
            return plots.memory(self._log)
        if kind != "overview":
            raise unknown("plot", kind, ["overview", "memory"])
        if not any(step.ops for step in self._log.steps):
            raise LlmlabError("There is nothing to plot. Call the module inside the `with` block.")
        return plots.overview(self._log, self.onset, self._verdict())

    def _verdict(self) -> str:
        if not self._log.steps:
            return "The module has not been called"
        log, verdict = self._log, verdict_of(self._log.onsets)
        if self.onset is None and log.returned_mask:
            verdict += "; the module returned -inf, but only where a mask put it"
        return verdict + (f"; {log.unread:,} outputs could not be read" if log.unread else "")

    def __repr__(self) -> str:
        return f"<Watch of {self._log.name}: {self._verdict()}>"

    def _repr_html_(self) -> str:
        return f"<p><b>{html.escape(self._verdict())}</b></p>"
