"""The data of one traced run, and the words that describe it.

Plots, reports, files and widgets take a `TraceRecord`. Users get it wrapped in a `Trace`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from llmlab import colours, markup
from llmlab.errors import LlmlabError, whole_number
from llmlab.inspect.onsets.onset import Onset, first_unabsorbed, verdict_of
from llmlab.inspect.records.baseline import OUTPUTS, Difference
from llmlab.inspect.records.record import Origin, StepRecord, UnitBytes, changed_at
from llmlab.inspect.records.worst import largest_value
from llmlab.inspect.tracing import reproduce
from llmlab.inspect.wording import distinct, percent, spell
from llmlab.models.architecture.sites import Site
from llmlab.models.generation.run import Generation
from llmlab.models.program.settings import Settings
from llmlab.models.tokenizer.partial import in_context, join_tokens
from llmlab.placement.units import Unit

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TraceRecord:
    """Everything that a trace knows. It holds no reference to the model."""

    name: str  # the model's
    origin: Origin
    steps: list[StepRecord]  # one for each forward pass; the first is the prefill
    sites: Mapping[str, Site]
    onsets: list[Onset]
    generations: list[Generation]  # one for each row of the batch
    seed: int | None
    token_texts: Mapping[int, str]  # by token id
    sizes: Mapping[Unit, UnitBytes]
    complete: bool  # false if a kernel or a node failed during the last pass

    @property
    def onset(self) -> Onset | None:
        """The first onset that is not absorbed."""
        return first_unabsorbed(self.onsets)

    @property
    def text(self) -> str | list[str]:
        """The new text."""
        texts = [generation.text for generation in self.generations]
        return texts if len(texts) > 1 else texts[0]

    @property
    def token_ids(self) -> list[int] | list[list[int]]:
        """The new tokens."""
        ids = [generation.token_ids for generation in self.generations]
        return ids if len(ids) > 1 else ids[0]

    @property
    def settings(self) -> Settings:
        """The settings at step 0."""
        return self.steps[0].settings

    @property
    def changes(self) -> dict[int, Settings]:
        """Settings that changed during the run, by the first step that ran under them."""
        return {index: self.steps[index].settings for index in changed_at(self.steps)}

    @cached_property
    def stats(self) -> "pd.DataFrame":
        """A row for each step and site."""
        from llmlab.inspect.tracing.tables import stats_table

        return stats_table(self.steps)

    @cached_property
    def routing(self) -> "pd.DataFrame":
        """A row for each token, block and chosen expert."""
        from llmlab.inspect.tracing.tables import routing_table

        return routing_table(self.steps)

    def to_code(self) -> str:
        """A script that loads the model as it was at step 0, and traces the same prompt."""
        first = self.steps[0].sites if self.complete else self.sites
        sites = [site for site in self.sites.values() if site.name in first or site.part_of]
        return reproduce.script(self.origin, self.settings, sites, self.changes)

    def verdict(self) -> str:
        if self.onset is None and not self.complete:
            return "Cut short by an error, with no onset before it"
        if self.onset is None and self.planned:
            so_far = verdict_of(self.onsets) if self.onsets else "Finite so far"
            return f"{so_far}, after {len(self.steps):,} of {self.planned:,} tokens"
        return verdict_of(self.onsets)

    @property
    def planned(self) -> int | None:
        """The length that a run would have had, if it was stopped or is still going."""
        return (self.origin.options or {}).get("planned")

    def verdict_html(self) -> str:
        # Never green: values that are all finite may still be wrong.
        mood = "bad" if self.onset else "doubt" if self.onsets or not self.complete else "none"
        return markup.verdict(self.verdict(), colours.MOODS[mood], " ".join(self.notes()))

    def text_html(self) -> str:
        """Each row's prompt, followed by the text that was generated."""
        given = self.origin.prompt
        one = isinstance(given, str) or isinstance(given[0], dict)  # a string or one conversation
        prompts = [given] if one else given
        return "".join(
            markup.text(generation.text, prompt if isinstance(prompt, str) else f"{prompt} ")
            for prompt, generation in zip(prompts, self.generations, strict=True)
        )

    def notes(self) -> list[str]:
        """What a reader of the verdict should know as well."""
        notes = []
        shares = [np.nan_to_num(step.worst.used.values, nan=-1) for step in self.steps]
        index = max(range(len(shares)), key=lambda i: shares[i].max())
        if self.onset is None and (share := float(shares[index].max())) > 0:
            step = self.steps[index]
            record = step.sites[step.worst.used.sites.flat[shares[index].argmax()]]
            used = percent(share) if share >= 1e-6 else "under 0.0001%"
            notes.append(
                f"Tightest headroom: {record.site.name} reaches "
                f"{spell(share * largest_value(record.dtype))}, {used} of {record.dtype}'s range."
            )
        if steps := changed_at(self.steps):
            tokens = [str(self.steps[0].ids.shape[1] + step - 1) for step in steps]
            where = ", ".join(tokens[:8]) + ", …" * (len(tokens) > 8)
            notes.append(f"The settings changed at token {where}; earlier ones ran as before.")
        return notes

    def title(self) -> str:
        """The model's name, and the dtypes and attention backends that ran."""
        firsts = [self.steps[index] for index in (0, *changed_at(self.steps))]
        attention = distinct(
            str(r.backend) for s in firsts for r in s.sites.values() if r.site.holds == "z"
        )
        title = f"{self.name}, {distinct(self.dtypes())}"
        return title + (f", {attention} attention" if attention else "")

    def dtypes(self) -> list[str]:
        settings = [self.settings, *self.changes.values()]
        return list(dict.fromkeys(dtype for each in settings for dtype in each.dtypes.values()))

    def chosen_row(self, row: int | None) -> int:
        """The row of the batch to show: the one asked for, or else the onset's."""
        if row is None:
            return self.onset.row if self.onset else 0
        return whole_number("row", row, 0, len(self.generations) - 1)

    def row_words(self, row: int) -> str:
        """The end of a title that names the row. It is empty for a batch of one."""
        n_rows = len(self.generations)
        return f", row {row} (batch of {n_rows})" if n_rows > 1 else ""

    def token_labels(self, row: int) -> list[str]:
        """A label for each token that was taken in."""
        return in_context(self._own_texts(row))

    def _own_texts(self, row: int) -> list[str]:
        """Each token's text, with the bytes of a character that it shares with its neighbours."""
        return [
            "(pad)" if step.idle is not None and step.idle[row, at] else self.token_texts[token_id]
            for step in self.steps
            for at, token_id in enumerate(step.ids[row].tolist())
        ]

    def against(self, baseline: "TraceRecord | None") -> Difference:
        """The errors of this run's kept sites, with the baseline's values taken as right."""
        keep = f"keep={list(OUTPUTS)}"
        if baseline is None:
            raise LlmlabError(f'The plot "error" needs baseline=, another trace made with {keep}.')
        difference = Difference(baseline.steps).extend(self.steps)
        if not difference.errors:
            raise LlmlabError("The two traces have different prompts. Trace both on the same one.")
        if not difference.errors[0].sites.any():
            raise LlmlabError(f"The two traces kept no site in common. Make both with {keep}.")
        return difference

    def csv(self) -> bytes:
        """The table `stats`, with a column for the text that each step took in."""
        from llmlab.inspect.tracing.tables import as_csv

        length, by_row = self.steps[0].ids.shape[1], []
        for row in range(len(self.generations)):  # the prompt, and then a token a step
            by_row.append(
                [join_tokens(self._own_texts(row)[:length]), *self.token_labels(row)[length:]]
            )
        texts = [" | ".join(text[:80] for text in step) for step in zip(*by_row, strict=True)]
        return as_csv(self.stats.assign(text=[texts[step] for step in self.stats["step"]]))
