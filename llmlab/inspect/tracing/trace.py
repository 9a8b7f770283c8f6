"""The result of `llmlab.trace`."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from llmlab import colours, markup
from llmlab.errors import LlmlabError, UnknownNameError, whole_number
from llmlab.inspect import archive
from llmlab.inspect.onsets.onset import Onset, first_unabsorbed, verdict_of
from llmlab.inspect.records import stats
from llmlab.inspect.records.baseline import OUTPUTS, Difference
from llmlab.inspect.records.record import Origin, StepRecord, UnitBytes, changed_at
from llmlab.inspect.records.worst import largest_value
from llmlab.inspect.repairing.result import Repair
from llmlab.inspect.tracing import keeping, reproduce
from llmlab.inspect.tracing.findings import Findings
from llmlab.inspect.tracing.report import Report, write_report
from llmlab.inspect.wording import distinct, percent, spell
from llmlab.models.architecture.sites import Site, canonical, match_sites
from llmlab.models.generation.run import Generation
from llmlab.models.program.settings import Settings
from llmlab.models.tokenizer.partial import in_context, join_tokens
from llmlab.placement.units import Unit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Trace:
    """One run: its statistics at every site, what it kept, and where it went wrong.

    `onset` is the verdict. `text` and `token_ids` are what was generated; for a batch of more than
    one they are lists, with an entry for each row. Step 0 is the pass over the prompt, and step n
    takes in the n-th new token. `prompt`, `checkpoint` and `versions` say what was run.
    """

    def __init__(
        self,
        *,
        name: str,
        origin: Origin,
        steps: list[StepRecord],
        sites: Mapping[str, Site],
        onsets: list[Onset],
        generations: list[Generation],
        seed: int | None,
        token_texts: Mapping[int, str],
        sizes: Mapping[Unit, UnitBytes],
        complete: bool,
    ) -> None:
        self.onsets, self.seed = onsets, seed
        self.prompt, self.checkpoint, self.versions, _ = self._origin = origin
        self._name, self._steps, self._sites = name, steps, sites
        self._generations, self._token_texts = generations, token_texts
        self._sizes, self._complete = sizes, complete

    @property
    def onset(self) -> Onset | None:
        """The first onset that is not absorbed."""
        return first_unabsorbed(self.onsets)

    @property
    def text(self) -> str | list[str]:
        """The new text."""
        texts = [generation.text for generation in self._generations]
        return texts if len(texts) > 1 else texts[0]

    @property
    def token_ids(self) -> list[int] | list[list[int]]:
        """The new tokens."""
        ids = [generation.token_ids for generation in self._generations]
        return ids if len(ids) > 1 else ids[0]

    @property
    def settings(self) -> Settings:
        """The settings at step 0."""
        return self._steps[0].settings

    @property
    def changes(self) -> dict[int, Settings]:
        """Settings that changed during the run, by the first step that ran under them."""
        return {index: self._steps[index].settings for index in changed_at(self._steps)}

    def by_token(self, site: str) -> stats.TokenStats:
        """`absmax`, `rms`, `nan`, `posinf` and `neginf` at a site, each `[batch, tokens]`."""
        name = self._site(site).name
        parts = []
        for step in self._steps:
            if name in step.sites:
                parts.append(step.sites[name].measurement)
            else:
                parts.append(np.zeros((6, *step.ids.shape), np.float32))
                parts[-1][[stats.ABSMAX, stats.RMS]] = np.nan
        return stats.token_stats(np.concatenate(parts, axis=-1))

    def __getitem__(self, key: str | tuple[str, int]) -> Tensor:
        """A kept site with all steps joined along the token axis, or `trace[site, step]`."""
        name, only = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
        site = self._site(name)
        have = [index for index, step in enumerate(self._steps) if site.name in step.kept]
        if not have:
            raise UnknownNameError(
                f'{site.name} was not kept. Trace again with keep="{site.name}".'
            )
        if only is not None and whole_number("step", only, 0) in have:
            return self._steps[only].kept[site.name].clone()
        if only is not None or len(have) < len(self._steps):
            raise UnknownNameError(
                f"{site.name} exists only at the steps {have}. Ask for one of them, as in "
                f'trace["{site.name}", {have[0]}].'
            )
        return keeping.join(site, [step.kept[site.name] for step in self._steps])

    def __contains__(self, site: str) -> bool:
        return any(canonical(site) in step.kept for step in self._steps)

    @cached_property
    def stats(self) -> "pd.DataFrame":
        """A row for each step and site."""
        from llmlab.inspect.tracing.tables import stats_table

        return stats_table(self._steps)

    @property
    def transfers(self) -> "pd.DataFrame":
        """A row for each step and boundary, with the bytes that arrived and the seconds taken."""
        from llmlab.inspect.tracing.tables import transfer_table

        return transfer_table(self._steps)

    @property
    def costs(self) -> "pd.DataFrame":
        """A row for each unit: bytes held at the last step, and measured seconds over all steps."""
        from llmlab.inspect.tracing.tables import cost_table

        return cost_table(self._steps, self._sizes)

    def plot(
        self, kind: str = "overview", *, row: int | None = None, baseline: "Trace | None" = None
    ) -> "Figure":
        """A matplotlib figure: `trace.plot().savefig("onset.png")`.

        Four kinds are block × token for one `row` of the batch, by default the onset's:
        `"overview"` by magnitude, `"range"` by share of the dtype's range, `"time"`, and `"error"`
        against a `baseline` trace. `"memory"` is the weights and cache on each device, and
        `"kernels"` what ran in each unit.
        """
        from llmlab.inspect.tracing import plots

        if baseline is not None and kind != "error":
            raise LlmlabError('Only the plot "error" takes a baseline.')
        return plots.picture(self, kind, row=row, findings=Findings(baseline=baseline))

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        baseline: "Trace | None" = None,
        repair: Repair | None = None,
    ) -> Report:
        """Write one HTML file: verdict, pictures, failing block, placement, kernels and the code.

            run.report("report.html", repair=llmlab.repair(model, prompt))

        With a `baseline` trace it also has what changed, the KL and the error map.
        """
        for name, value, kind in (("baseline", baseline, Trace), ("repair", repair, Repair)):
            if value is not None and not isinstance(value, kind):
                maker = f"llmlab.{kind.__name__.lower()}"
                raise LlmlabError(f"{name} takes what {maker} gives, not {value!r:.80}.")
        return write_report(self, path, Findings(baseline=baseline, repair=repair))

    def to_code(self) -> str:
        """A script that loads the model as it was at step 0, and traces the same prompt."""
        first = self._steps[0].sites if self._complete else self._sites
        sites = [site for site in self._sites.values() if site.name in first or site.part_of]
        return reproduce.script(self._origin, self.settings, sites, self.changes)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `stats`, with the `text` that each step took in, safe to open in a spreadsheet."""
        with archive.replacing(path) as partial:
            partial.write_bytes(self._csv())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file for `llmlab.load_trace`, whole or not at all."""
        from llmlab.inspect.tracing.saved_traces import save_trace

        save_trace(self, path)

    def _verdict(self) -> str:
        if self.onset is None and not self._complete:
            return "Cut short by a kernel's error, with no onset before it"
        if self.onset is None and self._planned:
            so_far = verdict_of(self.onsets) if self.onsets else "Finite so far"
            return f"{so_far}, after {len(self._steps):,} of {self._planned:,} tokens"
        return verdict_of(self.onsets)

    @property
    def _planned(self) -> int | None:
        """The length that a run would have had, if it was stopped or is still going."""
        return (self._origin.options or {}).get("planned")

    def __repr__(self) -> str:
        return f"<Trace of {self._name}: {self._verdict()}; text {self.text!r}>"

    def _repr_html_(self) -> str:
        picture = markup.image(self.plot(), "Largest magnitude by block and token")
        return self._verdict_html() + self._text_html() + picture

    def _verdict_html(self) -> str:
        mood = "none" if self._mood() == "good" else self._mood()  # finite need not mean right
        return markup.verdict(self._verdict(), colours.MOODS[mood], " ".join(self._notes()))

    def _text_html(self) -> str:
        one = isinstance(self.prompt, str) or isinstance(self.prompt[0], dict)  # or a conversation
        prompts = [self.prompt] if one else self.prompt
        return "".join(
            markup.text(generation.text, prompt if isinstance(prompt, str) else f"{prompt} ")
            for prompt, generation in zip(prompts, self._generations, strict=True)
        )

    def _mood(self) -> str:
        return "bad" if self.onset else "doubt" if self.onsets or not self._complete else "good"

    def _notes(self) -> list[str]:
        """What a reader of the verdict should know as well."""
        notes = []
        shares = [np.nan_to_num(step.worst.used.values, nan=-1) for step in self._steps]
        index = max(range(len(shares)), key=lambda i: shares[i].max())
        if self.onset is None and (share := float(shares[index].max())) > 0:
            step = self._steps[index]
            record = step.sites[step.worst.used.sites.flat[shares[index].argmax()]]
            used = percent(share) if share >= 1e-6 else "under 0.0001%"
            notes.append(
                f"Tightest headroom: {record.site.name} reaches "
                f"{spell(share * largest_value(record.dtype))}, {used} of {record.dtype}'s range."
            )
        if steps := changed_at(self._steps):
            tokens = [str(self._steps[0].ids.shape[1] + step - 1) for step in steps]
            where = ", ".join(tokens[:8]) + ", …" * (len(tokens) > 8)
            notes.append(f"The settings changed at token {where}; earlier ones ran as before.")
        return notes

    def _title(self) -> str:
        firsts = [self._steps[index] for index in (0, *changed_at(self._steps))]
        attention = distinct(
            str(r.backend) for s in firsts for r in s.sites.values() if r.site.local == "attn.z"
        )
        title = f"{self._name}, {distinct(self._dtypes())}"
        return title + (f", {attention} attention" if attention else "")

    def _dtypes(self) -> list[str]:
        settings = [self.settings, *self.changes.values()]
        return list(dict.fromkeys(dtype for each in settings for dtype in each.dtypes.values()))

    def _row(self, row: int | None) -> int:
        """Of the batch: the one asked for, or else the onset's."""
        if row is None:
            return self.onset.row if self.onset else 0
        return whole_number("row", row, 0, len(self._generations) - 1)

    def _row_words(self, row: int) -> str:
        """For a title, if there is a batch."""
        n_rows = len(self._generations)
        return f", row {row} (batch of {n_rows})" if n_rows > 1 else ""

    def _tokens(self, row: int) -> list[str]:
        """A label for each token that was taken in."""
        return in_context(self._own_texts(row))

    def _own_texts(self, row: int) -> list[str]:
        """Each token's text, with the bytes of a character that it shares with its neighbours."""
        return [
            "(pad)" if step.idle is not None and step.idle[row, at] else self._token_texts[token_id]
            for step in self._steps
            for at, token_id in enumerate(step.ids[row].tolist())
        ]

    def _against(self, baseline: object) -> Difference:
        keep = f"keep={list(OUTPUTS)}"
        if not isinstance(baseline, Trace):
            raise LlmlabError(f'The plot "error" needs baseline=, another trace made with {keep}.')
        difference = Difference(baseline._steps).extend(self._steps)
        if not difference.errors:
            raise LlmlabError("The two traces have different prompts. Trace both on the same one.")
        if not difference.errors[0].sites.any():
            raise LlmlabError(f"The two traces kept no site in common. Make both with {keep}.")
        return difference

    def _csv(self) -> bytes:
        from llmlab.inspect.tracing.tables import as_csv

        length, by_row = self._steps[0].ids.shape[1], []
        for row in range(len(self._generations)):  # the prompt, and then a token a step
            by_row.append([join_tokens(self._own_texts(row)[:length]), *self._tokens(row)[length:]])
        texts = [" | ".join(text[:80] for text in step) for step in zip(*by_row, strict=True)]
        return as_csv(self.stats.assign(text=[texts[step] for step in self.stats["step"]]))

    def _site(self, name: object) -> Site:
        if not isinstance(name, str):
            raise LlmlabError(f'{name!r} is not a site. Give a name such as "blocks.0.resid_post".')
        sites = match_sites([canonical(name)], self._sites.values())
        if len(sites) > 1:
            raise LlmlabError(
                f"{name} matches {len(sites)} sites. Name one, such as {sites[0].name}."
            )
        return sites[0]
