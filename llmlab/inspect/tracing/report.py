"""A trace as one HTML file that needs nothing else: no script, no font and no network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path

from llmlab import markup
from llmlab.inspect import archive
from llmlab.inspect.tracing.findings import Findings
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.placement.units import spans

_MOST_ONSETS = 20
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1000px;
  margin: 24px auto; padding: 0 20px; overflow-wrap: break-word }
h1 { font-size: 22px; margin-bottom: 8px }
h2 { font-size: 16px; margin: 28px 0 8px; border-bottom: 1px solid #ddd }
table { border-collapse: collapse; font-size: 14px }
th, td { padding: 3px 20px 3px 0; vertical-align: top; border-bottom: 1px solid #eee }
pre { font: 13px/1.5 ui-monospace, monospace; background: #f5f5f5; padding: 10px !important }
"""


@dataclass(frozen=True, repr=False)
class Report:
    """A report that was written to `path`. A notebook shows the page."""

    path: Path
    _page: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Report at {self.path}>"

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 600px; border: 1px solid #8884"
        frame = f'<iframe sandbox srcdoc="{escape(self._page)}" style="{style}"></iframe>'
        return f"<p>Written to {escape(str(self.path))}</p>{frame}"


def write_page(path: archive.PathLike, make: Callable[[], str]) -> Report:
    """A path that cannot be written is refused before the page is made."""
    with archive.replacing(path) as partial:
        text = make()
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    return Report(archive.as_path(path), text)


def document(title: str, verdict: str, sections: Mapping[str, str]) -> str:
    """`verdict` and the sections are HTML. An empty section is left out."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{verdict}\n"
        + "".join(f"<h2>{name}</h2>\n{body}\n" for name, body in sections.items() if body)
        + "</body></html>\n"
    )


def write_report(trace: TraceRecord, path: archive.PathLike, findings: Findings) -> Report:
    return write_page(path, lambda: page(trace, findings))


def page(trace: TraceRecord, findings: Findings | None = None) -> str:
    from llmlab.inspect.tracing import plots, report_sections, tables

    findings = findings or Findings()

    def picture(kind: str, description: str) -> str:
        return markup.image(plots.picture(trace, kind, findings=findings), description)

    stages, later = {0: trace.settings, **trace.changes}, bool(trace.changes)
    sections = {
        "Text": trace.text_html(),
        "Activations": picture("overview", "Largest magnitude by block and token"),
        "Experts": picture("experts", "Load by block and expert") if trace.steps[0].routes else "",
        "Onsets": _onsets(trace),
        **report_sections.failing_block(trace, findings),
        "Repair": report_sections.repair(trace, findings),
        **report_sections.differences(trace, findings),
        "Placement": "".join(
            (f"<p>From step {step}:</p>" if later else "") + settings.placement._repr_html_()
            for step, settings in stages.items()
        )
        + picture("memory", "Memory on each device"),
        "Kernels and precision": "".join(
            (f"<p>From step {step}:</p>" if later else "")
            + markup.table([], [(name, spans(row)) for name, row in rows.items()])
            for step in stages
            for rows in [tables.what_ran(trace.steps[step])]
        )
        + picture("kernels", "The backend of each op in each unit"),
        "Versions": markup.table(
            [],
            [(k, v) for k, v in {**trace.origin.checkpoint, **trace.origin.versions}.items() if v],
        ),
        "To reproduce": markup.text(trace.to_code()),
    }
    verdict = report_sections.verdict(trace, findings)
    return document(f"llmlab report: {trace.name}", verdict, sections)


def _onsets(trace: TraceRecord) -> str:
    if not trace.onsets:
        return ""
    more = len(trace.onsets) - _MOST_ONSETS
    rows = [(onset.cause, onset) for onset in trace.onsets[:_MOST_ONSETS]]
    return markup.table(["cause", "onset"], rows) + (f"<p>And {more:,} more.</p>" * (more > 0))
