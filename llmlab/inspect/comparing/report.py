"""A comparison as one HTML file that needs nothing else: no script, no font and no network."""

import math
import platform
from html import escape

from llmlab import markup
from llmlab.errors import LlmlabError
from llmlab.inspect import archive
from llmlab.inspect.comparing import plots
from llmlab.inspect.comparing.beside import Beside, column_of, experts_of_rows
from llmlab.inspect.comparing.comparison_record import ComparisonRecord
from llmlab.inspect.comparing.error_map import ErrorMap
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.tracing.report import Report, document, write_page
from llmlab.inspect.wording import percent
from llmlab.models.tokenizer.partial import join_tokens
from llmlab.placement.units import Unit, selector_for

_MOST_LINES = 20  # of a table
_MOST_CHARACTERS = 4000  # of a row's text


def write_report(result: ComparisonRecord, path: archive.PathLike) -> Report:
    return write_page(path, lambda: _page(result))


def _page(result: ComparisonRecord) -> str:
    versions = archive.library_versions() | {"platform": platform.platform()}
    sections = {
        "Errors by depth and token": markup.image(plots.by_cell(result, None, False), "Error map"),
        "The first fault": _fault(result, result.first) if result.first else "",
        "Wrong sites": _wrong_sites(result),
        "Errors by depth": markup.image(plots.by_depth(result, False), "Errors by depth"),
        "Predictions": markup.image(plots.by_position("", "", result.positions), "KL by token")
        if result.positions
        else "<p>No logits were recorded.</p>",
        "Blame": markup.image(plots.by_unit(result, False), "KL recovered by each unit")
        if result.blame_is_known
        else "",
        "Text": _text(result),
        "Sites compared": _coverage(result),
        "Versions": markup.table([], versions.items()),
    }
    title = f"llmlab report: {'passed' if result.passed else 'did not pass'}"
    return document(title, result.verdict_html(), sections)


def _fault(result: ComparisonRecord, fault: Fault) -> str:
    facts = {
        "site": fault.site,
        "or before it, not recorded": ", ".join(fault.between[-_MOST_LINES:])
        + f", and {len(fault.between) - _MOST_LINES:,} earlier"
        * (len(fault.between) > _MOST_LINES),
        "ran as": ", ".join(filter(None, (fault.op, fault.backend, fault.device, fault.dtype))),
        "where": f"step {fault.step}, row {fault.row}, token {fault.token}",
        "expert": "" if fault.expert is None else str(fault.expert),
        "own error": _share(fault.own),
        "most that rounding explains": _share(fault.limit),
        "cause": fault.cause,
        "explanation": fault.explanation,
    }
    html = markup.table([], [(name, fact) for name, fact in facts.items() if fact])
    try:
        beside = Beside.of(result, fault.site, fault.row, fault.token)
    except LlmlabError as error:  # the report is still of use without them
        return f"{html}<p>The values cannot be shown. {escape(str(error))}</p>"
    site, experts = (
        result.site(fault.site),
        experts_of_rows(result, fault.site, fault.row, fault.token),
    )
    first = "expert" if experts else "place" if site.routed else "head"
    start = 0 if len(beside.got) > 1 else 1  # without heads, there is no column for them
    columns = [first, column_of(site), "this run", "right", "difference"][start:]
    lines = [(experts[head] if experts else head, *rest) for head, *rest in beside.largest(10)]
    rows = [line[start:] for line in lines]
    return f"{html}<p>The largest differences at that token:</p>{markup.table(columns, rows)}"


def _wrong_sites(result: ComparisonRecord) -> str:
    table = result.table
    wrong = table[table["wrong"]].drop_duplicates("site")
    rows = [
        (line["site"], line["backend"], line["token"], _share(line["own"]), _share(line["limit"]))
        for line in wrong.head(_MOST_LINES).to_dict("records")
    ]
    more = len(wrong) - _MOST_LINES
    html = markup.table(["site", "backend", "worst token", "own error", "limit"], rows)
    return html + f"<p>And {more:,} more.</p>" * (more > 0) if rows else ""


def _text(result: ComparisonRecord) -> str:
    """The prompt and the new text of the row that the error map shows."""
    if not result.texts:
        return ""
    errors = ErrorMap(result)
    texts, length = result.texts[errors.worst_row()], errors.prompt_length
    prompt, generated = (join_tokens(part) for part in (texts[:length], texts[length:]))
    if len(prompt) > _MOST_CHARACTERS:
        prompt = f"{prompt[: _MOST_CHARACTERS // 2]} … {prompt[-_MOST_CHARACTERS // 2 :]}"
    return markup.text(generated, prompt) if generated else markup.text(prompt)


def _coverage(result: ComparisonRecord) -> str:
    """A line for the sites that were recorded in the same units and ran alike."""
    units: dict[tuple[str, str], list[Unit]] = {}
    for site, _, backend, device, dtype, _ in (s for step in result.steps for s in step.values()):
        how = ", ".join(filter(None, (backend, dtype, device)))
        units.setdefault((site.local, how), []).append(site.unit)
    lines: dict[tuple[str, str], list[str]] = {}
    for (name, how), where in units.items():
        lines.setdefault((selector_for(dict.fromkeys(where)), how), []).append(name)
    rows = [(*key, ", ".join(names)) for key, names in lines.items()]
    return markup.table(["units", "ran as", "sites"], rows)


def _share(error: float) -> str:
    return percent(error) if math.isfinite(error) else "not finite"
