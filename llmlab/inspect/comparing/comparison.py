"""The result of `llmlab.compare` and `llmlab.verify`."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch

from llmlab import colours, markup
from llmlab.errors import LlmlabError, unknown, whole_number
from llmlab.inspect.judging.errors import Errors
from llmlab.inspect.judging.fault import Fault, SiteErrors
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records.divergence import NOTABLE_KL
from llmlab.inspect.tracing.report import Report
from llmlab.models.architecture.sites import canonical
from llmlab.passing import Checked
from llmlab.placement.units import Unit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Position(NamedTuple):
    step: int
    row: int
    token: int
    text: str
    kl: float
    top1: bool


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Checked):
    """A run beside a reference, on the same tokens.

    `first` is the verdict: the first op whose own error is more than rounding explains, or `None`.
    `kl` is the mean KL(reference ‖ run) in nats, and `top1` the share of positions at which both
    favour the same token. They are NaN where no logits were recorded. `onset` is the run's first
    non-finite value, `costs` the KL of each rounding that the engine was asked to make, and `notes`
    what else there is to know, in sentences.
    """

    first: Fault | None
    kl: float
    top1: float
    _title: str
    _steps: Sequence[Mapping[str, SiteErrors]]
    _spans: Sequence[tuple[int, torch.Size]]  # of each pass: its first token, and their shape
    _positions: Sequence[Position]
    _blame: Callable[[], tuple[float, dict[Unit, float]]] | None  # None against a trace
    onset: Onset | None = None
    notes: tuple[str, ...] = ()
    costs: Mapping[str, float] = field(default_factory=dict)
    _clear: str = "Every op is within rounding"  # the all-clear, with what it covers
    # At a site, row and token: the run's values and the right ones, each [heads or 1, width].
    _values: Callable[[str, int, int], tuple[torch.Tensor, torch.Tensor]] | None = None
    _texts: Sequence[Sequence[str]] = ()  # of each row's tokens
    _n_blocks: int = 0  # the model's, which `_steps` does not show if the last were not recorded
    # The module whose `show_live` displays one in a notebook. The layer above names it.
    _live_view: ClassVar[str] = ""

    @property
    def passed(self) -> bool:
        """Ops were judged, none is wrong, all is finite, and the predictions are near the
        reference's: the KL is at most 0.05, plus three times the sum of `costs`.
        """
        near = not self._positions or self.kl <= self._most_kl
        return self.first is None and self.onset is None and self._judged and near

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each step and site, at the token whose own error is nearest its limit.

        `inherited` and `total` are the largest over that pass's tokens.
        """
        import pandas as pd

        rows = []
        for step, (sites, (past, shape)) in enumerate(zip(self._steps, self._spans, strict=True)):
            for name, (site, op, backend, device, dtype, found) in sites.items():
                worst = found.own / found.limit if self._judged else found.total
                at = divmod(int(worst.nan_to_num(-1.0, torch.inf).argmax()), shape[1])
                rows.append(
                    (
                        *(step, name, site.block, op, backend, device, dtype, at[0], past + at[1]),
                        *(float(found.own[at]), float(found.limit[at])),
                        *(largest(found.inherited), largest(found.total)),
                        bool(found.excess[at] > 1),
                    )
                )
        columns = "step site block op backend device dtype row token own limit inherited total"
        return pd.DataFrame(rows, columns=[*columns.split(), "wrong"]).astype({"block": "Int64"})

    @property
    def positions(self) -> "pd.DataFrame":
        """`kl` and `top1` for the prediction that follows each token."""
        import pandas as pd

        return pd.DataFrame(self._positions, columns=list(Position._fields))

    def by_token(self, site: str) -> Errors:
        """`own`, `limit`, `inherited` and `total` at a site, each `[batch, tokens]`."""
        name = canonical(str(site))
        known = dict.fromkeys(name for step in self._steps for name in step)
        if name not in known:
            raise unknown("site", site, known, "The column `table.site` has them all.")
        past, (batch, tokens) = self._spans[-1]
        whole = torch.full((4, batch, past + tokens), torch.nan, dtype=torch.float64, device="cpu")
        for step, (past, (_, tokens)) in zip(self._steps, self._spans, strict=True):
            if name in step:  # a token that was run twice has the worse of its results
                found, part = step[name].errors, whole[..., past : past + tokens]
                worse = part[3].isnan() & part[0].isnan() | (found.excess > Errors(*part).excess)
                part.copy_(torch.stack(tuple(found)).where(worse, part))
        return Errors(*whole)

    @cached_property
    def blame(self) -> "pd.DataFrame":
        """The units, ranked by the KL `recovered` when each alone runs as in the reference.

        It runs the model once more for each unit, the first time that it is read.
        """
        import pandas as pd

        if self._blame is None:
            raise LlmlabError(
                "blame runs each unit as the reference does, and a trace cannot be run. Compare "
                "with reference=trace.settings instead."
            )
        before, after = self._blame()
        units = sorted(after, key=after.__getitem__)
        rows = [(0.0 if after[u] == before else before - after[u], after[u]) for u in units]
        index = pd.Index(units, name="unit", dtype=object)
        return pd.DataFrame(rows, index=index, columns=["recovered", "kl"])

    def plot(self, kind: str = "depth", *, row: int | None = None) -> "Figure":
        """A matplotlib figure: the errors by `"depth"`, their `"map"` by depth and token, the KL by
        `"position"`, or `"blame"`. The map is of one `row`, by default the one that is most wrong.
        """
        from llmlab.inspect.comparing import plots

        if kind not in (kinds := ["depth", "map", "position", "blame"]):
            raise unknown("plot", kind, kinds)
        if row is not None:
            if kind != "map":
                raise LlmlabError(f'Only the "map" is of one row. Leave row out for {kind!r}.')
            row = whole_number("row", row, 0, self._spans[0][1][0] - 1)
        if kind == "map":
            return plots.by_cell(self, row)
        if kind == "depth":
            return plots.by_depth(self)
        if kind == "blame":
            return plots.by_unit(self)
        if not self._positions:
            advice = "Add `logits` to the dump"
            advice = advice if self._judged else 'Trace again with keep="logits"'
            raise LlmlabError(f"No logits were recorded, so there is no KL to draw. {advice}.")
        return plots.by_position(self._title, self._headline(), self._positions)

    def report(self, path: str | os.PathLike[str]) -> Report:
        """Write one HTML file for a bug tracker: verdict, pictures, the wrong values beside the
        right ones, the tokens and the versions. It has `blame` if that has been read.
        """
        from llmlab.inspect.comparing.report import write_report

        return write_report(self, path)

    @cached_property
    def _judged(self) -> bool:
        """Whether any op's own error is known. Against a trace, none is."""
        found = (each.errors.own for step in self._steps for each in step.values())
        return any(not own.isnan().all() for own in found)

    @property
    def _most_kl(self) -> float:
        """Roundings that are made together can cost more than the sum of each alone."""
        return NOTABLE_KL + 3 * sum(filter(math.isfinite, self.costs.values()))

    @property
    def _failed(self) -> bool:
        """Something is wrong. With too little to go on, a run has neither failed nor passed."""
        return self.first is not None or self.onset is not None or self.kl > self._most_kl

    @property
    def _colour(self) -> str:
        if self.first is not None or self.onset is not None:
            return colours.RED
        return colours.GREEN if self.passed and not self.kl > NOTABLE_KL else colours.ORANGE

    def _headline(self) -> str:
        figures = f"KL {self.kl:.2g}, top-1 agreement {self.top1:.0%}"
        finite = math.isfinite(self.kl) or not self._positions
        if (failure := self.first or self.onset) is not None:
            verdict = str(failure)
        elif finite and self.kl > NOTABLE_KL:
            return self._far_words(figures)
        elif not self._judged:
            verdict = self._unjudged_words()
        else:
            verdict = self._clear if finite else "No op is at fault for its inputs"
        if finite:
            return f"{verdict}. {figures}" if self._positions else verdict
        whose = "The reference's" if math.isnan(self.kl) else "The"
        advice = "; llmlab.trace shows where that starts" * (
            math.isnan(self.kl) and self.onset is None
        )
        return f"{verdict}. {whose} logits are not finite{advice}"

    def _far_words(self, figures: str) -> str:
        """The KL is notable, and no op is to blame."""
        start = f"The predictions are far from the reference's ({figures})"
        if not self._judged:
            return f"{start}. {self._unjudged_words()}"
        if self.kl <= self._most_kl:
            return f"{start}, as its roundings explain: {self._cost_words()}. No op is to blame"
        more = ", more than its roundings explain" * bool(self.costs)
        ours = any(each.device for each in self._steps[0].values())  # else another engine's run
        return f"{start}{more}, and no op is to blame" + "; .blame shows which unit matters" * ours

    def _unjudged_words(self) -> str:
        if self._blame is None:
            return "A trace gives only the total error, so no op was judged"
        return "No op could be judged"

    def _cost_words(self) -> str:
        return ", ".join(f"KL {kl:.2g} for {name}" for name, kl in self.costs.items())

    def _remarks(self) -> list[str]:
        """What the headline leaves out, a sentence each."""
        remarks = []
        if self.first is not None and self.onset is not None:
            remarks.append(f"First non-finite value: {self.onset}")
        if self.costs and self._cost_words() not in self._headline():
            remarks.append(f"Costs of rounding: {self._cost_words()}")
        return [*remarks, *self.notes]

    def _verdict(self) -> str:
        return "\n".join([self._headline(), *self._remarks()])

    def _verdict_html(self) -> str:
        remarks = "".join(f"<li>{escape(remark)}</li>" for remark in self._remarks())
        verdict = markup.verdict(self._headline(), self._colour, self._title)
        return verdict + (f"<ul>{remarks}</ul>" if remarks else "")

    def __repr__(self) -> str:
        return f"<Comparison of {self._title}: {self._verdict()}>"

    def _repr_html_(self) -> str:
        from llmlab.inspect.comparing import plots

        picture = plots.by_cell(self, None, headed=False)
        return self._verdict_html() + markup.image(picture, "Errors by depth and token")

    def _ipython_display_(self) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        if not hasattr(get_ipython(), "kernel"):  # a terminal
            display({"text/plain": repr(self)}, raw=True)
        elif self._live_view:
            import_module(self._live_view).show_live(self)
        else:
            display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)


def largest(values: torch.Tensor) -> float:
    """NaN only if nothing is known."""
    known = values[~values.isnan()]
    return float(known.max()) if len(known) else math.nan
