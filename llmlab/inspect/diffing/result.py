"""The result of `llmlab.diff`."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from llmlab import colours, markup
from llmlab.inspect.archive import PathLike
from llmlab.inspect.diffing.findings import ModuleFault, Row
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.wording import percent, spell_kl
from llmlab.passing import Checked

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from llmlab.inspect.tracing.report import Report


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Diff(Checked):
    """A PyTorch module beside its reference, submodule by submodule.

    `first` is the verdict: the first submodule whose own output is wrong, or `None`. It has `site`
    and `cause`, and prints as a sentence. `kl` is the mean KL(reference ‖ module) in nats, or
    `None` without logits, and `error` is the output's, as a share of its size. `onset` is the first
    non-finite value in the module's run. `notes` say what was not covered.
    """

    first: ModuleFault | None
    kl: float | None
    error: float
    onset: Onset | None
    notes: tuple[str, ...]
    _title: str
    _inputs: str
    _doubts: tuple[str, ...]  # why there is no all-clear, even if no module is wrong
    _faults: tuple[ModuleFault, ...]
    _rows: tuple[Row, ...]
    _weights: tuple[str, ...]  # a sentence for each that differs

    @property
    def passed(self) -> bool:
        """No submodule is wrong, no parameter differs unnoticed, and the output is finite and near
        the reference's: within a KL of 0.05, or without logits within 10%.
        """
        return self.first is None and not self._doubts

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each call of a submodule: its `own` error, the `limit` that rounding explains,
        the `total` error so far, and whether it is `wrong`, with the `cause`.
        """
        import pandas as pd

        return pd.DataFrame(self._rows, columns=list(Row._fields))

    def plot(self) -> "Figure":
        """A matplotlib figure of the errors, in the order in which the submodules returned."""
        from llmlab.inspect.diffing import plots

        return plots.by_call(self._title, self._headline(), self._rows, self.first)

    def report(self, path: PathLike) -> "Report":
        """Write one HTML file for a bug tracker. It holds no inputs, and no whole weights."""
        from llmlab.inspect.diffing.report import write_report

        return write_report(self, path)

    def _headline(self) -> str:
        output = f"The output is off by {percent(self.error)}"
        if not math.isfinite(self.error):
            output = "The output is not finite, or has another shape"
        elif self.kl is not None:
            output = spell_kl(self.kl)
        if self.first is not None:
            others = len({fault.site for fault in self._faults}) - 1
            output *= self.error != 0  # which says nothing of integer outputs
            parts = [str(self.first), f"Other modules wrong: {others:,}" * bool(others), output]
        elif self._doubts:
            parts = list(self._doubts)
        else:
            count = len({row.site for row in self._rows})
            which = f"All {count:,} modules are" if count > 1 else "The module as a whole is"
            parts = [f"{which} within rounding in a forward pass on {self._inputs}", output]
        if self.onset is not None:
            parts.append(f"First non-finite value: {self.onset}")
        return ". ".join(filter(None, parts))

    def _verdict(self) -> str:
        return ". ".join((self._headline(), *self.notes))

    def _verdict_html(self) -> str:
        colour = colours.RED if self.first else colours.GREEN if self.passed else colours.ORANGE
        return markup.verdict(self._headline(), colour, ". ".join((self._title, *self.notes)))

    def __repr__(self) -> str:
        return f"<Diff of {self._title}: {self._verdict()}>"

    def _repr_html_(self) -> str:
        from llmlab.inspect.diffing import plots

        figure = plots.by_call("", "", self._rows, self.first)
        return self._verdict_html() + markup.image(figure, "Errors by submodule")
