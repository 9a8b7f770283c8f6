"""The result of `llmlab.compare`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch

from llmlab import colours, markup
from llmlab.errors import LlmlabError, unknown
from llmlab.inspect.comparing.fault import Fault, SiteErrors
from llmlab.inspect.divergence import NOTABLE_KL
from llmlab.inspect.judging.errors import Errors
from llmlab.inspect.onset import Onset
from llmlab.models.sites import canonical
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
class Comparison:
    """A run beside a reference, on the same tokens.

    `first` is the verdict: the first op whose own error is more than rounding explains, or `None`.
    `kl` is the mean KL(reference ‖ run) in nats, and `top1` the share of positions at which both
    favour the same token. They are NaN against a trace that did not keep `logits`.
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

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each step and site, at the token whose own error is nearest its limit.

        `inherited` and `total` are the largest over that pass's tokens.
        """
        import pandas as pd

        rows = []
        for step, (sites, (past, shape)) in enumerate(zip(self._steps, self._spans, strict=True)):
            for name, (site, op, backend, device, dtype, found) in sites.items():
                worst = found.own / found.limit if self._blame else found.total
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

    def plot(self, kind: str = "depth") -> "Figure":
        """A matplotlib figure: the errors by `"depth"`, or the KL by `"position"`."""
        from llmlab.inspect.comparing import plots

        if kind == "depth":
            return plots.by_depth(self._title, self._verdict(), self._steps, self.first)
        if kind != "position":
            raise unknown("plot", kind, ["depth", "position"])
        if not self._positions:
            raise LlmlabError('The trace did not keep its logits. Trace again with keep="logits".')
        return plots.by_position(self._title, self._verdict(), self._positions)

    def _verdict(self) -> str:
        if self.first is not None:
            verdict = str(self.first)
        elif self._blame is None:
            verdict = "A trace gives only the total error, so no op was judged"
        elif math.isfinite(self.kl):
            verdict = self._clear
        else:
            verdict = "No op is at fault for its inputs"
        if not self._positions:
            return verdict
        if not math.isfinite(self.kl):
            whose = "The reference's" if math.isnan(self.kl) else "The"
            return f"{verdict}. {whose} logits are not finite; llmlab.trace shows where that starts"
        verdict += f". KL {self.kl:.2g}, top-1 agreement {self.top1:.0%}"
        if self.first is None and self._blame is not None and self.kl > NOTABLE_KL:
            verdict += ". The predictions differ all the same; .blame shows which unit matters"
        return verdict

    def __repr__(self) -> str:
        return f"<Comparison of {self._title}: {self._verdict()}>"

    def _repr_html_(self) -> str:
        close = self._blame is not None and self.kl <= NOTABLE_KL
        colour = colours.RED if self.first else colours.GREEN if close else colours.ORANGE
        picture = markup.image(self.plot(), "Errors by depth")
        return markup.verdict(self._verdict(), colour, self._title) + picture


def largest(values: torch.Tensor) -> float:
    """NaN only if nothing is known."""
    known = values[~values.isnan()]
    return float(known.max()) if len(known) else math.nan
