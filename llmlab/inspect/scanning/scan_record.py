"""What a scan found, and its verdict in words. Users get it wrapped in a `Scan`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from llmlab import colours, markup
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records.divergence import NOTABLE_KL
from llmlab.inspect.wording import percent, spell
from llmlab.models.program.settings import Settings


class Row(NamedTuple):
    """Sums over the tokens of one prompt's run, or of all of them."""

    tokens: int  # that the model took in, new ones included
    onset: Onset | None
    total_kl: float  # infinite if the run is not finite, and otherwise NaN if the reference is not
    agreed: int  # tokens at which both would pick the same next one
    predicted: int  # the prompt's tokens after its first
    surprise: float  # their negative log-likelihood
    reference_surprise: float

    @property
    def kl(self) -> float:
        return self.total_kl / self.tokens

    @property
    def top1(self) -> float:
        return self.agreed / self.tokens

    @property
    def perplexity(self) -> float:
        return _perplexity(self.surprise, self.predicted)

    @property
    def reference_perplexity(self) -> float:
        return _perplexity(self.reference_surprise, self.predicted)

    @property
    def finite(self) -> bool:
        return self.onset is None and self.total_kl != math.inf


def _perplexity(surprise: float, tokens: int) -> float:
    if not tokens:
        return math.nan
    return math.exp(surprise / tokens) if surprise / tokens < 700 else math.inf


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ScanRecord:
    title: str
    rows: Sequence[Row]
    prompts: Sequence[Any]
    max_kl: float | None
    options: Mapping[str, Any]  # of `trace`, with which a prompt runs again as it did
    settings: Settings
    note: str  # on what the reference shares with the model

    @cached_property
    def whole(self) -> Row:
        kls = [row.total_kl for row in self.rows]
        tokens, agreed, predicted, surprise, in_reference = (
            sum(getattr(row, name) for row in self.rows)
            for name in ("tokens", "agreed", "predicted", "surprise", "reference_surprise")
        )
        total = math.inf if math.inf in kls else math.fsum(kls)
        return Row(tokens, None, total, agreed, predicted, surprise, in_reference)

    @cached_property
    def ranking(self) -> list[int]:
        """The worst first: those that are not finite, those without a reference, then by KL."""

        def badness(index: int) -> tuple[int, float]:
            row = self.rows[index]
            return (0, 0) if not row.finite else (1, 0) if math.isnan(row.kl) else (2, -row.kl)

        return sorted(range(len(self.rows)), key=badness)

    def fails(self, row: Row) -> bool:
        return not row.finite or (self.max_kl is not None and row.kl > self.max_kl)

    @property
    def failed(self) -> bool:
        return any(map(self.fails, self.rows))

    @property
    def passed(self) -> bool:
        """It can be neither, if the reference was not finite."""
        return not self.failed and math.isfinite(self.whole.kl)

    def headline(self) -> str:
        worst, count = self.ranking[0], len(self.rows)
        row, of_all = self.rows[worst], f"of {count:,} prompt{'s' * (count > 1)}"
        if not row.finite:
            spoiled = sum(not each.finite for each in self.rows)
            where = f": {row.onset}" if row.onset else ""
            return f"{spoiled:,} {of_all} went wrong. The first is prompt {worst}{where}"
        if self.failed:
            over = [index for index in self.ranking if self.fails(self.rows[index])]
            return (
                f"{len(over):,} {of_all} went past a KL of {self.max_kl:g}. The worst is prompt "
                f"{over[0]}, at {self.rows[over[0]].kl:.2g}"
            )
        if math.isnan(row.kl):
            return f"The reference is not finite on prompt {worst}, so the model cannot be judged"
        if self.max_kl is not None:
            return f"Each {of_all} is finite, and within a KL of {self.max_kl:g}"
        if row.kl > NOTABLE_KL:
            return (
                f"Prompt {worst} is far from the reference, at KL {row.kl:.2g}. Each {of_all} is "
                "finite, and no max_kl was given"
            )
        return f"Each {of_all} is finite, and the largest KL is {row.kl:.2g}"

    def details(self) -> str:
        whole = self.whole
        figures = [f"KL {whole.kl:.2g}"] * math.isfinite(whole.kl)
        figures.append(f"the same top token at {percent(whole.top1)}")
        if whole.predicted:
            ours, theirs = spell(whole.perplexity), spell(whole.reference_perplexity)
            figures.append(f"perplexity {ours}, and the reference's {theirs}")
        scope = "No op was judged. For that, give .worst to llmlab.compare."
        return f"Over {whole.tokens:,} tokens: {', '.join(figures)}. {scope} {self.note}".strip()

    def verdict(self) -> str:
        return f"{self.headline().rstrip('.')}. {self.details()}"

    def verdict_html(self) -> str:
        near = self.max_kl is not None or self.rows[self.ranking[0]].kl <= NOTABLE_KL
        colour = colours.GREEN if self.passed and near else colours.ORANGE
        return markup.verdict(
            self.headline(), colours.RED if self.failed else colour, self.details()
        )

    def worst_html(self, most: int) -> str:
        """A table of the worst prompts, without their text."""
        rows = [
            (
                index,
                row.tokens,
                f"{row.kl:.2g}",
                percent(row.top1),
                spell(row.perplexity),
                row.onset or "",
            )
            for index in self.ranking[:most]
            for row in [self.rows[index]]
        ]
        return markup.table(["prompt", "tokens", "KL", "top 1", "perplexity", "onset"], rows)
