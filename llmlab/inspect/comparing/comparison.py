"""The result of `llmlab.compare` and `llmlab.verify`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from llmlab import markup
from llmlab.inspect.comparing.comparison_record import ComparisonRecord, Position
from llmlab.inspect.judging.errors import Errors
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.tracing.report import Report
from llmlab.passing import Checked
from llmlab.placement.units import Selector

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


# The name of the module whose `show_live` displays a comparison in a notebook.
_live_view = ""


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Checked):
    """A run beside a reference, on the same tokens.

    `first` is the verdict: the first op whose own error is more than rounding explains, or `None`.
    `kl` is the mean KL(reference ‖ run) in nats, and `top1` the share of positions at which both
    favour the same token. They are NaN where no logits were recorded. `onset` is the run's first
    non-finite value, `costs` the KL of each quantisation or rounding that was asked for, and
    `notes` what else there is to know, in sentences.

    In a mixture of experts, the reference is given the run's choice of experts wherever that is
    right for the run's own router logits. `flips` counts the choices, one for each token and block,
    at which it would have taken other experts. They are no fault, and `kl` leaves out their effect.
    """

    first: Fault | None
    kl: float
    top1: float
    onset: Onset | None
    notes: tuple[str, ...]
    costs: Mapping[str, float]
    _record: ComparisonRecord
    flips: int = 0

    def __post_init__(self) -> None:
        # After `dataclasses.replace(result, kl=...)`, the verdict must follow the new fields.
        object.__setattr__(self, "_record", replace(self._record, **_public_fields(self)))

    @property
    def passed(self) -> bool:
        """Ops were judged, none is wrong, all is finite, and the predictions are near the
        reference's: the KL is at most 0.05. So is each of `compare`'s `costs`, where experts were
        flipped. `verify` allows three times the sum of its `costs` more. A damaged weight or a
        tokenizer that differs fails it too, though `first` is then `None`.
        """
        return self._record.passed

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each step and site, at the token whose own error is nearest its limit.

        `inherited` and `total` are the largest over that pass's tokens.
        """
        return self._record.table

    @property
    def positions(self) -> "pd.DataFrame":
        """`kl` and `top1` for the prediction that follows each token."""
        import pandas as pd

        return pd.DataFrame(self._record.positions, columns=list(Position._fields))

    def by_token(self, site: str) -> Errors:
        """`own`, `limit`, `inherited` and `total` at a site, each `[batch, tokens]`."""
        return self._record.by_token(site)

    @property
    def blame(self) -> "pd.DataFrame":
        """The units, ranked by the KL `recovered` when each alone runs as in the reference.

        It runs the model once more for each unit, the first time that it is read.
        """
        return self._record.blame

    def blame_by(self, what: str, blocks: Selector = "*") -> "pd.DataFrame":
        """`blame` in these units, by `"unit"` or by `"tensor"`.

        By tensor, each one that is quantised or differs is taken from the reference in turn, and so
        is the format of each KV cache. Every row takes a run of the model.
        """
        return self._record.blame_by(what, blocks)

    @property
    def free_kl(self) -> float:
        """The KL from a reference that chooses its own experts, so with what the flips change.

        If there were flips, it runs both models once more, the first time that it is read.
        """
        return self._record.free_kl

    def plot(self, kind: str = "depth", *, row: int | None = None) -> "Figure":
        """A matplotlib figure: the errors by `"depth"`, their `"map"` by depth and token, the KL by
        `"position"`, or `"blame"`. The map is of one `row`, by default the one that is most wrong.
        """
        from llmlab.inspect.comparing import plots

        return plots.picture(self._record, kind, row)

    def report(self, path: str | os.PathLike[str]) -> Report:
        """Write one HTML file for a bug tracker: verdict, pictures, the wrong values beside the
        right ones, the tokens and the versions. It has `blame` if that has been read.
        """
        from llmlab.inspect.comparing.report import write_report

        return write_report(self._record, path)

    def _verdict(self) -> str:
        return self._record.verdict()

    def __repr__(self) -> str:
        return f"<Comparison of {self._record.title}: {self._verdict()}>"

    def _repr_html_(self) -> str:
        from llmlab.inspect.comparing import plots

        picture = plots.by_cell(self._record, None, headed=False)
        return self._record.verdict_html() + markup.image(picture, "Errors by depth and token")

    def _ipython_display_(self) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        if not hasattr(get_ipython(), "kernel"):  # a terminal
            display({"text/plain": repr(self)}, raw=True)
        elif _live_view:
            import_module(_live_view).show_live(self)
        else:
            display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)


def as_comparison(record: ComparisonRecord) -> Comparison:
    """The record as users get it."""
    return Comparison(**_public_fields(record), _record=record)


def comparison_record(result: Comparison) -> ComparisonRecord:
    """The data behind a comparison, which is what the other tools work on."""
    return result._record


def set_live_view(module: str) -> None:
    """Name the widgets' module that displays a comparison. This layer may not import it."""
    global _live_view
    _live_view = module


def _public_fields(source: Comparison | ComparisonRecord) -> dict[str, Any]:
    return {f.name: getattr(source, f.name) for f in fields(Comparison) if f.name != "_record"}
