"""The result of `llmlab.trace`."""

import html
import os
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from llmlab.errors import LlmlabError, UnknownNameError, unknown, whole_number
from llmlab.inspect import keeping, stats
from llmlab.inspect.onset import Onset, verdict_of
from llmlab.inspect.record import Origin, StepRecord, UnitBytes
from llmlab.models.generation import Generation
from llmlab.models.settings import Settings
from llmlab.models.sites import Site, canonical, match_sites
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
        self.prompt, self.checkpoint, self.versions = origin
        self._name, self._steps, self._sites = name, steps, sites
        self._generations, self._token_texts = generations, token_texts
        self._sizes, self._complete = sizes, complete

    @property
    def onset(self) -> Onset | None:
        """The first onset that is not absorbed."""
        return next((onset for onset in self.onsets if not onset.absorbed), None)

    @property
    def text(self) -> str | list[str]:
        texts = [generation.text for generation in self._generations]
        return texts if len(texts) > 1 else texts[0]

    @property
    def token_ids(self) -> list[int] | list[list[int]]:
        ids = [generation.token_ids for generation in self._generations]
        return ids if len(ids) > 1 else ids[0]

    @property
    def settings(self) -> Settings:
        """The settings at step 0."""
        return self._steps[0].settings

    @property
    def changes(self) -> dict[int, Settings]:
        """Settings that changed during the run, by the first step that ran under them."""
        return {
            index: after.settings
            for index, (before, after) in enumerate(pairwise(self._steps), 1)
            if after.settings is not before.settings and after.settings != before.settings
        }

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
        from llmlab.inspect.tables import stats_table

        return stats_table(self._steps)

    @property
    def transfers(self) -> "pd.DataFrame":
        """A row for each step and boundary, with the bytes that arrived and the seconds taken."""
        from llmlab.inspect.tables import transfer_table

        return transfer_table(self._steps)

    @property
    def costs(self) -> "pd.DataFrame":
        """A row for each unit: bytes held at the last step, and measured seconds over all steps."""
        from llmlab.inspect.tables import cost_table

        return cost_table(self._steps, self._sizes)

    def plot(self, kind: str = "overview", *, row: int | None = None) -> "Figure":
        """A matplotlib figure: `trace.plot().savefig("onset.png")`.

        `"overview"` is block × token for one `row` of the batch, by default the onset's.
        `"memory"` is the weights and cache on each device.
        """
        from llmlab.inspect import plots

        if kind == "memory":
            return plots.memory(self._name, self._steps, self._sizes)
        if kind != "overview":
            raise unknown("plot", kind, ["overview", "memory"])
        if row is None:
            row = self.onset.row if self.onset else 0
        row = whole_number("row", row, 0, len(self._generations) - 1)
        return plots.overview(
            self._name, self._steps, self._token_texts, self.onset, self._verdict(), row
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file for `llmlab.load_trace`, whole or not at all."""
        from llmlab.inspect.files.traces import save_trace

        save_trace(self, path)

    def _verdict(self) -> str:
        if self.onset is None and not self._complete:
            return "Cut short by a kernel's error, with no onset before it"
        return verdict_of(self.onsets)

    def __repr__(self) -> str:
        return f"<Trace of {self._name}: {self._verdict()}; text {self.text!r}>"

    def _repr_html_(self) -> str:
        texts = "".join(
            f'<pre style="white-space: pre-wrap">{html.escape(generation.text)}</pre>'
            for generation in self._generations
            if generation.text
        )
        return f"<p><b>{html.escape(self._verdict())}</b></p>{texts}"

    def _site(self, name: object) -> Site:
        if not isinstance(name, str):
            raise LlmlabError(f'{name!r} is not a site. Give a name such as "blocks.0.resid_post".')
        sites = match_sites([canonical(name)], self._sites.values())
        if len(sites) > 1:
            raise LlmlabError(
                f"{name} matches {len(sites)} sites. Name one, such as {sites[0].name}."
            )
        return sites[0]
