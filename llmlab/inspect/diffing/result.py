"""The result of `llmlab.diff`."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llmlab import markup
from llmlab.inspect.archive import PathLike
from llmlab.inspect.diffing.diff_record import DiffRecord
from llmlab.inspect.diffing.findings import ModuleFault, Row
from llmlab.inspect.onsets.onset import Onset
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
    _record: DiffRecord

    def __post_init__(self) -> None:
        # After `dataclasses.replace(result, first=...)`, the verdict must follow the new fields.
        object.__setattr__(self, "_record", replace(self._record, **_public_fields(self)))

    @property
    def passed(self) -> bool:
        """No submodule is wrong, no parameter differs unnoticed, and the output is finite and near
        the reference's: within a KL of 0.05, or without logits within 10%.
        """
        return self._record.passed

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each call of a submodule: its `own` error, the `limit` that rounding explains,
        the `total` error so far, and whether it is `wrong`, with the `cause`.
        """
        import pandas as pd

        return pd.DataFrame(self._record.rows, columns=list(Row._fields))

    def plot(self) -> "Figure":
        """A matplotlib figure of the errors, in the order in which the submodules returned."""
        from llmlab.inspect.diffing import plots

        record = self._record
        return plots.by_call(record.title, record.headline(), record.rows, record.first)

    def report(self, path: PathLike) -> "Report":
        """Write one HTML file for a bug tracker. It holds no inputs, and no whole weights."""
        from llmlab.inspect.diffing.report import write_report

        return write_report(self._record, path)

    def _verdict(self) -> str:
        return self._record.verdict()

    def __repr__(self) -> str:
        return f"<Diff of {self._record.title}: {self._verdict()}>"

    def _repr_html_(self) -> str:
        from llmlab.inspect.diffing import plots

        figure = plots.by_call("", "", self._record.rows, self.first)
        return self._record.verdict_html() + markup.image(figure, "Errors by submodule")


def as_diff(record: DiffRecord) -> Diff:
    """The record as users get it."""
    return Diff(**_public_fields(record), _record=record)


def _public_fields(source: Diff | DiffRecord) -> dict[str, Any]:
    return {f.name: getattr(source, f.name) for f in fields(Diff) if f.name != "_record"}
