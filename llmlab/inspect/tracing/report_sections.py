"""The parts of a report that say what went wrong, how far, and what mends it. Each gives HTML."""

from dataclasses import replace
from html import escape

from llmlab import colours, markup
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.pictures.grid import spot_of
from llmlab.inspect.pictures.site_bars import site_bars
from llmlab.inspect.records.baseline import Difference
from llmlab.inspect.records.site_rows import site_rows
from llmlab.inspect.tracing import plots, tables
from llmlab.inspect.tracing.findings import Findings
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.placement.units import describe_unit, selector_for, spans


def verdict(trace: TraceRecord, findings: Findings) -> str:
    if not findings.verdict:
        return trace.verdict_html()
    colour = colours.MOODS[findings.mood or "doubt"]
    return markup.verdict(findings.verdict, colour, " ".join(findings.notes or trace.notes()))


def failing_block(trace: TraceRecord, findings: Findings) -> dict[str, str]:
    """Heading and HTML. If only the baseline fails, its block is shown: this run has mended it."""
    heading, failures = "The failing block", findings.failures(trace)
    if not failures and findings.baseline is not None:
        heading, trace = "The baseline's failing block", findings.baseline
        failures = (findings.of_baseline or Findings()).failures(trace)
    return {heading: "".join(_block(trace, failure) for failure in failures)}


def _block(trace: TraceRecord, failure: Onset | Fault) -> str:
    units = list(trace.settings.placement)
    unit = units[spot_of(failure, len(units)).depth]
    rows = site_rows(trace.steps, unit, failure.row)
    title = f"{trace.title()}{trace.row_words(failure.row)}: {describe_unit(unit)}"
    site = trace.sites.get(failure.site)
    wrong = site.local if site and isinstance(failure, Fault) else ""
    figure = site_bars(title, "", list(rows.values()), wrong)
    description = f"The largest magnitude at each site of {describe_unit(unit)}"
    return _paragraph(str(failure)) + markup.image(figure, description)


def repair(trace: TraceRecord, findings: Findings) -> str:
    if findings.repair is not None:
        return markup.text(repr(findings.repair))
    if findings.failures(trace):
        return _paragraph(
            "None was searched for. Press Repair in the Lab before Report, or pass "
            "repair=llmlab.repair(model, prompt) to report()."
        )
    return ""


def differences(trace: TraceRecord, findings: Findings) -> dict[str, str]:
    """Sections by heading, with one error map: against the baseline, or else the reference."""
    sections, mapped = {}, False
    if (baseline := findings.baseline) is not None:
        difference = Difference(baseline.steps).extend(trace.steps)
        html = _paragraph(f"{difference.words()}.") + _side_by_side(baseline, trace, findings)
        if mapped := bool(difference.errors and difference.errors[0].sites.any()):
            html += _error_map(trace, findings)
        elif difference.errors:
            html += _paragraph("No error map: the two runs kept no site in common.")
        sections["Against the baseline"] = html
    if findings.errors:
        picture = "" if mapped else _error_map(trace, replace(findings, baseline=None))
        sections["Against the reference"] = _paragraph(findings.against) + picture
    return sections


def _side_by_side(baseline: TraceRecord, trace: TraceRecord, findings: Findings) -> str:
    theirs = (findings.of_baseline or Findings()).verdict or baseline.verdict()
    rows: list[tuple[str, ...]] = [("verdict", theirs, findings.verdict or trace.verdict())]
    if baseline.name != trace.name:
        rows.append(("model", baseline.name, trace.name))
    if baseline.token_ids or trace.token_ids:
        rows.append(("new text", *(repr(run.text or run.token_ids) for run in (baseline, trace))))
    return markup.table(["", "baseline", "this run"], [*rows, *_changes(baseline, trace)])


def _changes(baseline: TraceRecord, trace: TraceRecord) -> list[tuple[str, str, str]]:
    """The devices, dtypes and backends that differ between the last steps."""
    before, after = (tables.what_ran(run.steps[-1]) for run in (baseline, trace))
    units, rows = {**before["dtype"], **after["dtype"]}, []
    for name in {**before, **after}:
        pair = before.get(name, {}), after.get(name, {})
        if changed := [unit for unit in units if pair[0].get(unit, "") != pair[1].get(unit, "")]:
            old, new = (spans({u: row.get(u) or "none" for u in changed}) for row in pair)
            where = "all units" if len(changed) == len(units) else selector_for(changed)
            rows.append((f"{name} in {where}", old, new))
    return rows


def _error_map(trace: TraceRecord, findings: Findings) -> str:
    figure = plots.picture(trace, "error", findings=findings)
    return markup.image(figure, "Relative error by block and token")


def _paragraph(words: str) -> str:
    return f"<p>{escape(words)}</p>"
