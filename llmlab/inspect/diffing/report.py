"""A diff as one HTML file that needs nothing else: no script, no font and no network."""

import math
import sys
from collections.abc import Sequence
from html import escape

from llmlab import markup
from llmlab.inspect.diffing import plots
from llmlab.inspect.diffing.result import Diff
from llmlab.inspect.files import archive
from llmlab.inspect.report import _STYLE, Report
from llmlab.inspect.words import percent

_MOST_LINES = 30  # of a table
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LIBRARIES = ("transformers", "peft", "accelerate", "bitsandbytes", "diffusers", "timm")


def write_report(result: Diff, path: archive.PathLike) -> Report:
    with archive.replacing(path) as partial:
        text = _page(result)
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    return Report(archive.as_path(path), text)


def _page(result: Diff) -> str:
    loaded = {name: getattr(sys.modules.get(name), "__version__", "") for name in _LIBRARIES}
    versions = [pair for pair in (archive.library_versions() | loaded).items() if pair[1]]
    nearest = sorted(result._rows, key=lambda row: -row.own / row.limit if row.limit > 0 else 0)
    figure = plots.by_call("", "", result._rows, result.first)
    sections = {
        "Errors by submodule": markup.image(figure, "Errors by submodule"),
        "Wrong modules": _table(["cause", "fault"], [(f.cause, f) for f in result._faults]),
        "Weights that differ": _table([], [(words,) for words in result._weights]),
        "Largest own errors, against their limits": _table(
            ["site", "call", "type", "dtype", "own", "limit", "total"],
            [(*row[:4], *map(_share, row[4:7])) for row in nearest],
        ),
        "Inputs": markup.text(result._inputs),
        "Versions": markup.table([], versions),
    }
    title = escape(f"llmlab diff: {result._title}")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{title}</h1>\n{result._verdict_html()}\n"
        + "".join(f"<h2>{name}</h2>\n{body}\n" for name, body in sections.items() if body)
        + "</body></html>\n"
    )


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    more = len(rows) - _MOST_LINES
    table = markup.table(columns, rows[:_MOST_LINES]) if rows else ""
    return table + f"<p>And {more:,} more.</p>" * (more > 0)


def _share(error: float) -> str:
    return percent(error) if math.isfinite(error) else "" if math.isnan(error) else "not finite"
