"""What the views know of the run on display beyond its trace, for its maps and its report."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from llmlab.inspect.records.worst import Peaks
from llmlab.inspect.tracing.findings import Findings
from llmlab.inspect.tracing.plots import picture
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.wording import spell_kl
from llmlab.widgets.judgement import faults_of, judgement, outcome
from llmlab.widgets.live.bench import Bench

ROUTING = "experts"  # the map's one view that is no measure of the activations


class ErrorMap(NamedTuple):
    """Against the baseline if another run is pinned, and else against the check's reference."""

    against: str
    errors: Sequence[Peaks] = ()  # of the leading steps
    refusal: str = ""  # why there is none, and will be none


def error_map(bench: Bench) -> ErrorMap:
    if _baseline(bench) is None:
        check, against = bench.check, "float32 with eager"
        if check is not None and check.errors:
            return ErrorMap(against, check.errors)
        if check is not None and check.failure:
            return ErrorMap(against, refusal=f"The check failed. {check.failure}")
        off = "" if bench.checker.on else 'Switch on "Check each run", or pin a baseline'
        return ErrorMap(against, refusal=off)
    if (difference := bench.difference) is None:
        refusal = "There is no whole run to compare"
    elif not difference.errors:
        refusal = "This run and the baseline share no prompt"
    elif not difference.errors[0].sites.any():
        refusal = "These runs were too large to keep the blocks' outputs"
    else:
        return ErrorMap("the baseline", difference.errors)
    return ErrorMap("the baseline", refusal=f"{refusal}. Unpin to see the error against float32")


def shown_metric(bench: Bench, chosen: str) -> str:
    return "overview" if chosen == "error" and error_map(bench).refusal else chosen


def findings_of(bench: Bench, trace: TraceRecord) -> Findings:
    """`trace` is the current one."""
    said, check, against = judgement(bench), bench.check, ""
    if check is not None and check.errors:
        against = f"Against float32 with eager, over {check.checked:,} of {check.n_tokens:,} tokens"
        against += f": {spell_kl(check.kl)}"
    verdict = said.words.removesuffix(".")
    if trace.planned and trace.verdict() not in verdict:
        verdict += f". {trace.verdict()}"
    return Findings(
        baseline=_baseline(bench),
        verdict=verdict,
        mood=said.mood,
        notes=said.notes,
        fault=next(iter(faults_of(trace, check)), None),
        errors=() if check is None else list(check.errors),
        against=against,
        repair=bench.repairer.proposal,
        of_baseline=_of_baseline(bench),
    )


def picture_of(bench: Bench, trace: TraceRecord, kind: str) -> Figure:
    """`trace` is the current one. The experts' picture marks the token that the map does."""
    n_tokens = sum(step.ids.shape[1] for step in trace.steps)
    token = bench.token if bench.token is not None and bench.token < n_tokens else None
    return picture(trace, kind, findings=findings_of(bench, trace), token=token)


def _of_baseline(bench: Bench) -> Findings | None:
    if (baseline := _baseline(bench)) is None:
        return None
    check = bench.checker.of(baseline)
    fault = next(iter(faults_of(baseline, check)), None)
    return Findings(verdict=str(baseline.onset or fault or outcome(baseline, check)), fault=fault)


def _baseline(bench: Bench) -> TraceRecord | None:
    return None if bench.pinned else bench.baseline
