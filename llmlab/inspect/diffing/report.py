"""A diff as one HTML file that needs nothing else: no script, no font and no network."""

import math
from collections.abc import Sequence

from llmlab import markup
from llmlab.inspect import archive
from llmlab.inspect.diffing import plots
from llmlab.inspect.diffing.diff_record import DiffRecord
from llmlab.inspect.tracing.report import Report, document, write_page
from llmlab.inspect.wording import percent

_MOST_LINES = 30  # of a table


def write_report(result: DiffRecord, path: archive.PathLike) -> Report:
    return write_page(path, lambda: _page(result))


def _page(result: DiffRecord) -> str:
    versions = list(archive.versions_with_model_libraries().items())
    nearest = sorted(result.rows, key=lambda row: -row.own / row.limit if row.limit > 0 else 0)
    figure = plots.by_call("", "", result.rows, result.first)
    sections = {
        "Errors by submodule": markup.image(figure, "Errors by submodule"),
        "Wrong modules": _table(["cause", "fault"], [(f.cause, f) for f in result.faults]),
        "Weights that differ": _table([], [(words,) for words in result.weights]),
        "Largest own errors, against their limits": _table(
            ["site", "call", "type", "dtype", "own", "limit", "total"],
            [(*row[:4], *map(_share, row[4:7])) for row in nearest],
        ),
        "Inputs": markup.text(result.inputs),
        "Versions": markup.table([], versions),
    }
    return document(f"llmlab diff: {result.title}", result.verdict_html(), sections)


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    more = len(rows) - _MOST_LINES
    table = markup.table(columns, rows[:_MOST_LINES]) if rows else ""
    return table + f"<p>And {more:,} more.</p>" * (more > 0)


def _share(error: float) -> str:
    return percent(error) if math.isfinite(error) else "" if math.isnan(error) else "not finite"
