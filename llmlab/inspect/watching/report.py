"""A watch as one HTML file that needs nothing else: no script, no font and no network."""

from llmlab import markup
from llmlab.inspect import archive
from llmlab.inspect.onsets.onset import Phase, first_unabsorbed
from llmlab.inspect.tracing.report import Report, document, write_page
from llmlab.inspect.watching import plots, tables, verdicts
from llmlab.inspect.watching.record import Log
from llmlab.inspect.wording import distinct, percent, spell
from llmlab.sizes import format_size

_MOST_ONSETS, _MOST_SITES = 20, 12


def write_report(log: Log, path: archive.PathLike) -> Report:
    return write_page(path, lambda: _page(log))


def _page(log: Log) -> str:
    versions = list(archive.versions_with_model_libraries().items())
    held = [(device, format_size(size)) for device, size in log.weights.items()]
    sections = {
        "Forward passes": _picture(log, "forward"),
        "Backward passes": _picture(log, "backward"),
        "Onsets": _onsets(log),
        "Closest to the limit of their dtype": _headroom(log),
        "Parameters": markup.table([], [("dtype", distinct(log.dtypes)), *held]) if held else "",
        "Versions": markup.table([], versions),
    }
    return document(f"llmlab watch: {log.name}", verdicts.as_html(log), sections)


def _picture(log: Log, phase: Phase) -> str:
    if not log.has_ops(phase):
        return ""
    figure = plots.overview(log, phase, first_unabsorbed(log.onsets), "")
    return markup.image(figure, f"The largest value by block and token, in the {phase} passes")


def _onsets(log: Log) -> str:
    onsets = sorted(log.onsets, key=lambda onset: onset.absorbed)
    rows = [(onset.cause, onset) for onset in onsets[:_MOST_ONSETS]]
    more = len(onsets) - _MOST_ONSETS
    table = markup.table(["cause", "onset"], rows) if rows else ""
    return table + f"<p>And {more:,} more.</p>" * (more > 0)


def _headroom(log: Log) -> str:
    table = tables.headroom(log).nlargest(_MOST_SITES, "used")
    rows = [
        (
            *(r["site"] or "the top module", r["phase"], r["op"], r["step"], r["dtype"]),
            *(spell(r["absmax"]), percent(r["used"]), percent(r["of_float16"])),
        )
        for r in table.to_dict("records")
    ]
    columns = ["site", "phase", "op", "step", "dtype", "largest", "of its range", "of float16's"]
    return markup.table(columns, rows) if rows else ""
