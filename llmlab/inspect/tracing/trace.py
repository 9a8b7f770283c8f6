"""The result of `llmlab.trace`."""

import os
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from llmlab import markup
from llmlab.errors import LlmlabError, UnknownNameError, whole_number
from llmlab.inspect import archive
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records import stats
from llmlab.inspect.records.repair import Repair
from llmlab.inspect.tracing import keeping
from llmlab.inspect.tracing.findings import Findings
from llmlab.inspect.tracing.report import Report, write_report
from llmlab.inspect.tracing.saved_traces import read_trace, write_trace
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.architecture.sites import Site, canonical, match_sites
from llmlab.models.program.settings import Settings

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Trace:
    """One run: its statistics at every site, what it kept, and where it went wrong.

    `onset` is the verdict. `text` and `token_ids` are what was generated; for a batch of more than
    one they are lists, with an entry for each row. Step 0 is the pass over the prompt, and step n
    takes in the n-th new token. `prompt`, `checkpoint` and `versions` say what was run.
    """

    def __init__(self, record: TraceRecord) -> None:
        self._record = record
        self.onsets, self.seed = record.onsets, record.seed
        self.prompt, self.checkpoint, self.versions, _ = record.origin

    @property
    def onset(self) -> Onset | None:
        """The first onset that is not absorbed."""
        return self._record.onset

    @property
    def text(self) -> str | list[str]:
        """The new text."""
        return self._record.text

    @property
    def token_ids(self) -> list[int] | list[list[int]]:
        """The new tokens."""
        return self._record.token_ids

    @property
    def settings(self) -> Settings:
        """The settings at step 0."""
        return self._record.settings

    @property
    def changes(self) -> dict[int, Settings]:
        """Settings that changed during the run, by the first step that ran under them."""
        return self._record.changes

    def by_token(self, site: str) -> stats.TokenStats:
        """`absmax`, `rms`, `nan`, `posinf` and `neginf` at a site, each `[batch, tokens]`."""
        found, parts = self._site(site), []
        for step in self._record.steps:
            parts.append(part := np.zeros((6, *step.ids.shape), np.float32))
            part[[stats.ABSMAX, stats.RMS]] = np.nan
            if record := step.sites.get(found.name):
                tokens = slice(-1 if found.axes == "state" else 0, None)
                part[..., tokens] = record.measurement[..., tokens]
        return stats.token_stats(np.concatenate(parts, axis=-1))

    def __getitem__(self, key: str | tuple[str, int]) -> Tensor:
        """A kept site with all steps joined along the token axis, or `trace[site, step]`.

        A recurrent state has one entry on that axis for each step, and not for each token.
        """
        name, only = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
        site, steps = self._site(name), self._record.steps
        have = [index for index, step in enumerate(steps) if site.name in step.kept]
        if not have:
            raise UnknownNameError(
                f'{site.name} was not kept. Trace again with keep="{site.name}".'
            )
        if only is not None and whole_number("step", only, 0) in have:
            return keeping.join(site, [steps[only].kept[site.name]])
        if only is not None or len(have) < len(steps):
            raise UnknownNameError(
                f"{site.name} exists only at the steps {have}. Ask for one of them, as in "
                f'trace["{site.name}", {have[0]}].'
            )
        return keeping.join(site, [step.kept[site.name] for step in steps])

    def __contains__(self, site: object) -> bool:
        steps = self._record.steps
        return isinstance(site, str) and any(canonical(site) in step.kept for step in steps)

    @property
    def stats(self) -> "pd.DataFrame":
        """A row for each step and site."""
        return self._record.stats

    @property
    def routing(self) -> "pd.DataFrame":
        """A row for each expert that a token chose: `step, row, token, block, expert, weight`.

            run.routing.groupby(["block", "expert"]).size().nlargest(5)  # the hottest experts

        Padding has no rows, and neither has a model without experts.
        """
        return self._record.routing

    @property
    def transfers(self) -> "pd.DataFrame":
        """A row for each step and boundary, with the bytes that arrived and the seconds taken."""
        from llmlab.inspect.tracing.tables import transfer_table

        return transfer_table(self._record.steps)

    @property
    def costs(self) -> "pd.DataFrame":
        """A row for each unit: bytes held at the last step, and measured seconds over all steps."""
        from llmlab.inspect.tracing.tables import cost_table

        return cost_table(self._record.steps, self._record.sizes)

    def plot(
        self, kind: str = "overview", *, row: int | None = None, baseline: "Trace | None" = None
    ) -> "Figure":
        """A matplotlib figure: `trace.plot().savefig("onset.png")`.

        Four kinds are block × token for one `row` of the batch, by default the onset's:
        `"overview"` by magnitude, `"range"` by share of the dtype's range, `"time"`, and `"error"`
        against a `baseline` trace. `"memory"` is the weights and cache on each device, and
        `"kernels"` what ran in each unit. `"experts"` is block × expert: the share of the tokens
        that chose each, in one `row` or by default in all.
        """
        from llmlab.inspect.tracing import plots

        if baseline is not None and kind != "error":
            raise LlmlabError('Only the plot "error" takes a baseline.')
        other = baseline._record if isinstance(baseline, Trace) else None
        return plots.picture(self._record, kind, row=row, findings=Findings(baseline=other))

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
        other = None if baseline is None else baseline._record
        return write_report(self._record, path, Findings(baseline=other, repair=repair))

    def to_code(self) -> str:
        """A script that loads the model as it was at step 0, and traces the same prompt."""
        return self._record.to_code()

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `stats`, with the `text` that each step took in, safe to open in a spreadsheet."""
        with archive.replacing(path) as partial:
            partial.write_bytes(self._record.csv())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file for `llmlab.load_trace`, whole or not at all."""
        write_trace(self._record, path)

    def __repr__(self) -> str:
        return f"<Trace of {self._record.name}: {self._record.verdict()}; text {self.text!r}>"

    def _repr_html_(self) -> str:
        picture = markup.image(self.plot(), "Largest magnitude by block and token")
        return self._record.verdict_html() + self._record.text_html() + picture

    def _site(self, name: object) -> Site:
        if not isinstance(name, str):
            raise LlmlabError(f'{name!r} is not a site. Give a name such as "blocks.0.resid_post".')
        sites = match_sites([canonical(name)], self._record.sites.values())
        if len(sites) > 1:
            raise LlmlabError(
                f"{name} matches {len(sites)} sites. Name one, such as {sites[0].name}."
            )
        return sites[0]


def load_trace(path: archive.PathLike) -> Trace:
    """Open what `Trace.save` wrote. It needs no model, and gives the same tables and plots.

    llmlab.load_trace("run.safetensors").plot()
    """
    return Trace(read_trace(path))


def trace_record(trace: Trace) -> TraceRecord:
    """The data behind a trace, which is what the other tools work on."""
    return trace._record
