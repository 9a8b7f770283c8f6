"""What `llmlab.watch` gives."""

from typing import TYPE_CHECKING

from llmlab.errors import LlmlabError, one_of
from llmlab.inspect.archive import PathLike
from llmlab.inspect.onsets.onset import Onset, Phase, first_unabsorbed
from llmlab.inspect.watching import verdicts
from llmlab.inspect.watching.record import Log

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from llmlab.inspect.tracing.report import Report


class Watch:
    """The ops of a watched module. It fills while the `with` block runs.

    `onset` is the verdict. Its `site` is a module's path, and its `op` the PyTorch op in it. Its
    `token` is `None` where the op's output does not show which token a value belongs to.
    """

    def __init__(self, log: Log) -> None:
        self._log = log

    @property
    def onsets(self) -> list[Onset]:
        """All of them, in order."""
        return self._log.onsets

    @property
    def onset(self) -> Onset | None:
        """The first onset whose values got out: to an output, a gradient or a parameter."""
        return first_unabsorbed(self._log.onsets)

    @property
    def scope(self) -> str:
        """What was watched and what was not, in words."""
        return verdicts.scope(self._log)

    @property
    def steps(self) -> int:
        """The number of outermost calls so far."""
        return self._log.calls

    @property
    def stats(self) -> "pd.DataFrame":
        """A row for each op that computed floats. Mask cells are left out."""
        from llmlab.inspect.watching import tables

        return tables.stats(self._log)

    @property
    def headroom(self) -> "pd.DataFrame":
        """A row for each module and phase, with the op that `used` most of its dtype's range."""
        from llmlab.inspect.watching import tables

        return tables.headroom(self._log)

    def plot(self, kind: str = "overview") -> "Figure":
        """A figure: block × token as the `"overview"` or of the `"gradients"`, or `"memory"`."""
        from llmlab.inspect.watching import plots

        one_of("plot", kind, ["overview", "gradients", "memory"])
        if kind == "memory":
            return plots.memory(self._log)
        phase: Phase = "forward" if kind == "overview" else "backward"
        if not self._log.has_ops(phase):
            advice = "Call the module" if phase == "forward" else "Pass backward=True, and run one"
            raise LlmlabError(
                f"There is no {phase} pass to plot. {advice} inside the `with` block."
            )
        return plots.overview(self._log, phase, self.onset, self._summary())

    def report(self, path: PathLike) -> "Report":
        """Write one HTML file for a bug tracker. It holds no inputs, and no whole weights."""
        from llmlab.inspect.watching.report import write_report

        return write_report(self._log, path)

    def _verdict(self) -> str:
        return verdicts.verdict(self._log)

    def _summary(self) -> str:
        """An all-clear comes with its scope."""
        is_clear = self._log.steps and self.onset is None
        return f"{self._verdict()}. {self.scope}" if is_clear else self._verdict()

    def __repr__(self) -> str:
        return f"<Watch of {self._log.name}: {self._summary()}>"

    def _repr_html_(self) -> str:
        return verdicts.as_html(self._log)
