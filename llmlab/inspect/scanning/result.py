"""The result of `llmlab.scan`."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llmlab import markup
from llmlab.errors import whole_number
from llmlab.inspect import archive
from llmlab.inspect.scanning.scan_record import ScanRecord
from llmlab.inspect.tracing import tracing
from llmlab.inspect.tracing.report import Report, document, write_page
from llmlab.inspect.tracing.trace import Trace
from llmlab.models.model import Model
from llmlab.passing import Checked

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COLUMNS = ["tokens", "onset", "kl", "top1", "perplexity"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Scan(Checked):
    """A model over many prompts.

    `kl` is the mean KL(reference ‖ model) in nats over all tokens, and `top1` the share at which
    both rank the same token first. `perplexity` and `reference_perplexity` are of the prompts' own
    tokens. `worst` is the first prompt that is not finite, or else the one with the largest KL, as
    `trace` and `compare` take it. `worst_index` is its row of `table`.
    """

    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float
    worst: Any
    worst_index: int
    _record: ScanRecord

    @property
    def passed(self) -> bool:
        """Every prompt's run is finite, and its KL is within `max_kl` if one was given."""
        return self._record.passed

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each prompt: `tokens`, `onset`, `kl`, `top1` and `perplexity`."""
        import pandas as pd

        rows = [[getattr(row, name) for name in _COLUMNS] for row in self._record.rows]
        return pd.DataFrame(rows, columns=_COLUMNS).rename_axis("prompt")

    def trace(self, model: Model, index: int | None = None, *, keep: Any = None) -> Trace:
        """Trace the worst prompt, or row `index`, with the scan's length and sampling."""
        prompts = self._record.prompts
        index = self.worst_index if index is None else index
        prompt = prompts[whole_number("index", index, 0, len(prompts) - 1)]
        return tracing.trace(model, prompt, keep=keep, **self._record.options)

    def plot(self) -> "Figure":
        """A matplotlib figure of each prompt's KL."""
        from llmlab.inspect.scanning import plots

        return plots.by_prompt(self._record, self._record.title, self._record.headline())

    def report(self, path: archive.PathLike) -> Report:
        """Write one HTML file for a bug tracker. Of the prompts it holds only onsets' tokens."""
        record = self._record

        def page() -> str:
            sections = {
                "KL by prompt": self._picture(),
                "The worst prompts": record.worst_html(30),
                "Options": markup.table([], list(record.options.items())),
                "Settings": markup.text(record.settings.to_json()),
                "Versions": markup.table([], list(archive.versions_with_model_libraries().items())),
            }
            return document(f"llmlab scan: {record.title}", record.verdict_html(), sections)

        return write_page(path, page)

    def _picture(self) -> str:
        from llmlab.inspect.scanning import plots

        return markup.image(plots.by_prompt(self._record, "", ""), "The KL of each prompt")

    def _verdict(self) -> str:
        return self._record.verdict()

    def __repr__(self) -> str:
        return f"<Scan of {self._record.title}: {self._verdict()}>"

    def _repr_html_(self) -> str:
        return self._record.verdict_html() + self._picture() + self._record.worst_html(5)


def as_scan(record: ScanRecord) -> Scan:
    whole, worst = record.whole, record.ranking[0]
    return Scan(
        kl=whole.kl,
        top1=whole.top1,
        perplexity=whole.perplexity,
        reference_perplexity=whole.reference_perplexity,
        worst=record.prompts[worst],
        worst_index=worst,
        _record=record,
    )


def scan_record(scan: Scan) -> ScanRecord:
    """The data behind a scan."""
    return scan._record
