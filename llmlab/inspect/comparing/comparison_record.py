"""The data of a run that was judged against a reference, and the verdict that follows from it.

Plots, reports, the command line and the live view take a `ComparisonRecord`. Users get it wrapped
in a `Comparison`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, NamedTuple

import torch

from llmlab import colours, markup
from llmlab.errors import LlmlabError, one_of, unknown
from llmlab.inspect.judging.errors import Errors
from llmlab.inspect.judging.fault import Fault, SiteErrors
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records.divergence import NOTABLE_KL
from llmlab.models.architecture.sites import Site, canonical
from llmlab.placement.units import Selector, Unit, select

if TYPE_CHECKING:
    import pandas as pd


class Blamed(NamedTuple):
    """A stored tensor as one unit holds it, or a block's KV cache."""

    tensor: str
    unit: Unit
    format: str


class Position(NamedTuple):
    """How the prediction that follows one token differs from the reference's."""

    step: int
    row: int
    token: int
    text: str
    kl: float
    top1: bool


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ComparisonRecord:
    """The first seven fields are public, and `Comparison` describes them."""

    first: Fault | None
    kl: float
    top1: float
    onset: Onset | None = None
    notes: tuple[str, ...] = ()
    costs: Mapping[str, float] = field(default_factory=dict)
    costs_excuse: bool = True  # a large KL passes if the costs explain it, as in `verify`
    flips: int = 0
    choices: int = 0  # of experts, one for each token and block, which `flips` is counted among
    title: str  # what was compared with what
    steps: Sequence[Mapping[str, SiteErrors]]  # the errors of each forward pass, by site
    spans: Sequence[tuple[int, torch.Size]]  # each pass's first token, and its [batch, tokens]
    positions: Sequence[Position]  # empty if no logits were recorded
    # Runs the model again. Returns the KL as it is, and the KL when each unit alone runs as in
    # the reference. It is None when the reference is a trace, which cannot be run.
    run_blame: Callable[[], tuple[float, dict[Unit, float]]] | None
    clear: str = "Every op is within rounding"  # the verdict if nothing is wrong
    lead: str = ""  # a difference that no op shows. It comes first, and rules out an all-clear
    arises: str = ""  # where a large KL comes from, if no op is to blame
    # Given a site, row and token: the run's values and the right ones, each [heads or 1, width].
    values: Callable[[str, int, int], tuple[torch.Tensor, torch.Tensor]] | None = None
    # Given a block, row and token: the numbers of its experts, as the routed sites order them.
    experts_at: Callable[[Unit, int, int], list[int]] | None = None
    # Like `run_blame`, for each tensor and KV cache of some units. Only `compare` has it.
    run_blame_by_tensor: Callable[[Selector], tuple[float, dict[Blamed, float]]] | None = None
    run_freely: Callable[[], float] | None = None  # gives the KL with no choice imposed
    texts: Sequence[Sequence[str]] = ()  # the text of each token, by row
    n_blocks: int = 0  # in the model; `steps` has fewer if the last blocks were not recorded

    @property
    def passed(self) -> bool:
        near = not self.positions or self.kl <= self._most_kl
        return not self.failed and self.judged and near

    @cached_property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        rows = []
        for step, (sites, (past, shape)) in enumerate(zip(self.steps, self.spans, strict=True)):
            for name, (site, op, backend, device, dtype, found) in sites.items():
                worst = found.own / found.limit if self.judged else found.total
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

    def by_token(self, site: str) -> Errors:
        name = canonical(str(site))
        known = dict.fromkeys(name for step in self.steps for name in step)
        if name not in known:
            raise unknown("site", site, known, "The column `table.site` has them all.")
        past, (batch, tokens) = self.spans[-1]
        whole = torch.full((4, batch, past + tokens), torch.nan, dtype=torch.float64, device="cpu")
        for step, (past, (_, tokens)) in zip(self.steps, self.spans, strict=True):
            if name in step:  # a token that was run twice has the worse of its results
                found, part = step[name].errors, whole[..., past : past + tokens]
                worse = part[3].isnan() & part[0].isnan() | (found.excess > Errors(*part).excess)
                part.copy_(torch.stack(tuple(found)).where(worse, part))
        return Errors(*whole)

    @cached_property
    def blame(self) -> "pd.DataFrame":
        import pandas as pd

        if self.run_blame is None:
            raise LlmlabError(
                "blame runs each unit as the reference does, and a trace cannot be run. Compare "
                "with reference=trace.settings instead."
            )
        before, after = self.run_blame()
        units = sorted(after, key=after.__getitem__)
        rows = [(0.0 if after[u] == before else before - after[u], after[u]) for u in units]
        index = pd.Index(units, name="unit", dtype=object)
        return pd.DataFrame(rows, index=index, columns=["recovered", "kl"])

    def blame_by(self, what: str, blocks: Selector) -> "pd.DataFrame":
        import pandas as pd

        if one_of("kind of blame", what, ["unit", "tensor"]) == "unit":
            return self.blame[self.blame.index.isin(select(blocks, self.n_blocks))]
        if self.run_blame_by_tensor is None:
            raise LlmlabError(
                "Blame by tensor runs the model again with each of the reference's tensors. Only "
                "llmlab.compare can do that, and not against a trace."
            )
        before, after = self.run_blame_by_tensor(blocks)
        rows = [
            (*each, 0.0 if after[each] == before else before - after[each], after[each])
            for each in sorted(after, key=after.__getitem__)
        ]
        return pd.DataFrame(rows, columns=[*Blamed._fields, "recovered", "kl"]).set_index("tensor")

    @cached_property
    def free_kl(self) -> float:
        if not self.flips:
            return self.kl
        if self.run_freely is None:
            raise LlmlabError("Only llmlab.compare can run the reference again to give free_kl.")
        return self.run_freely()

    def site(self, name: str) -> Site:
        """One that was compared."""
        return next(step[name].site for step in self.steps if name in step)

    @property
    def blame_is_known(self) -> bool:
        """Whether `blame` has been computed already. It costs one run for each unit."""
        return "blame" in vars(self)

    @cached_property
    def judged(self) -> bool:
        """Whether any op's own error is known. Against a trace, none is."""
        found = (each.errors.own for step in self.steps for each in step.values())
        return any(not own.isnan().all() for own in found)

    @property
    def _most_kl(self) -> float:
        """The largest KL that passes. Roundings made together can cost more than their sum."""
        return NOTABLE_KL + self.costs_excuse * 3 * sum(filter(math.isfinite, self.costs.values()))

    @property
    def failed(self) -> bool:
        """Something is wrong. With too little to go on, a run has neither failed nor passed."""
        found = self.first is not None or self.onset is not None or bool(self.lead)
        return found or self.kl > self._most_kl or self._flips_cost_much

    @property
    def _flips_cost_much(self) -> bool:
        """A format's cost includes the experts that it flips, which `kl` leaves out."""
        return (
            bool(self.flips)
            and not self.costs_excuse
            and any(kl > NOTABLE_KL for kl in self.costs.values())
        )

    @property
    def colour(self) -> str:
        if self.first is not None or self.onset is not None:
            return colours.RED
        return colours.GREEN if self.passed and not self.kl > NOTABLE_KL else colours.ORANGE

    def headline(self) -> str:
        if not self.lead:
            return self._about_ops()
        clear = self.first is None and self.onset is None and self.kl <= NOTABLE_KL
        return f"{self.lead}. {'On those, no op is at fault' if clear else self._about_ops()}"

    def _about_ops(self) -> str:
        figures = f"KL {self.kl:.2g}, top-1 agreement {self.top1:.0%}"
        finite = math.isfinite(self.kl) or not self.positions
        if (failure := self.first or self.onset) is not None:
            verdict = str(failure)
        elif finite and self.kl > NOTABLE_KL:
            return self._far_words(figures)
        elif finite and self._flips_cost_much:
            return (
                "With the experts that they flip, the formats take the predictions far from the "
                f"reference's: {self._cost_words()}. No op is to blame. With no flips, {figures}"
            )
        elif not self.judged:
            verdict = self._unjudged_words()
        else:
            verdict = self.clear if finite else "No op is at fault for its inputs"
        if finite:
            return f"{verdict}. {figures}" if self.positions else verdict
        whose = "The reference's" if math.isnan(self.kl) else "The"
        advice = "; llmlab.trace shows where that starts" * (
            math.isnan(self.kl) and self.onset is None
        )
        return f"{verdict}. {whose} logits are not finite{advice}"

    def _far_words(self, figures: str) -> str:
        """The headline for a large KL when no op is at fault."""
        start = f"The predictions are far from the reference's ({figures})"
        if not self.judged:
            return f"{start}. {self._unjudged_words()}"
        if self.kl <= self._most_kl:
            return f"{start}, as its roundings explain: {self._cost_words()}. No op is to blame"
        more = ", more than its roundings explain" * bool(self.costs and self.costs_excuse)
        ours = any(each.device for each in self.steps[0].values())  # else another engine's run
        where = f". {self.arises}" if self.arises else "; .blame shows which unit matters" * ours
        return f"{start}{more}, and no op is to blame{where}"

    def _unjudged_words(self) -> str:
        if self.run_blame is None:
            return "A trace gives only the total error, so no op was judged"
        return "No op could be judged"

    def _cost_words(self) -> str:
        return ", ".join(f"KL {kl:.2g} for {name}" for name, kl in self.costs.items())

    def remarks(self) -> list[str]:
        """What the headline leaves out, a sentence each."""
        remarks = []
        if self.first is not None and self.onset is not None:
            remarks.append(f"First non-finite value: {self.onset}")
        if self.costs and self._cost_words() not in self.headline():
            flips = ", with the experts that each flips" * bool(self.flips and self.run_freely)
            remarks.append(f"Costs of rounding{flips}: {self._cost_words()}")
        if self.flips:
            remarks.append(
                flip_words(self.flips, self.choices) + "; .free_kl has it" * bool(self.run_freely)
            )
        return [*remarks, *self.notes]

    def verdict(self) -> str:
        return "\n".join([self.headline(), *self.remarks()])

    def verdict_html(self) -> str:
        remarks = "".join(f"<li>{escape(remark)}</li>" for remark in self.remarks())
        verdict = markup.verdict(self.headline(), self.colour, self.title)
        return verdict + (f"<ul>{remarks}</ul>" if remarks else "")


def flip_words(flips: int, choices: int) -> str:
    among = f" of {choices:,}" * bool(choices)
    return (
        f"Rounding flipped {flips:,}{among} choice{'s' * (max(flips, choices) > 1)} of experts. "
        "The reference was given this run's choices, so the KL leaves out what the flips change"
    )


def largest(values: torch.Tensor) -> float:
    """The largest value that is not NaN, or NaN if there is none."""
    known = values[~values.isnan()]
    return float(known.max()) if len(known) else math.nan
