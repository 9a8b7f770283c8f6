"""The verdict on the run on display, from its trace and its check. Green needs both."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llmlab import colours, markup
from llmlab.inspect.comparing.check import Check
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.records.divergence import NOTABLE_KL
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.widgets.live.bench import Bench
from llmlab.widgets.words import progress_words, run_error

_ONSETS = {
    "overflow": "Overflow",
    "weights": "Bad weight",
    "hook": "Bad hook",
    "underflow": "Underflow",
    "cache": "Bad cache",
    "unknown": "Cause unknown",
    "transfer": "Bad transfer",
    "undefined": "Undefined op",
    "kernel": "Kernel fault",
}
_FAULTS = _ONSETS | {"hook": "Changed by a hook", "config": "Bad config"}


class Judgement(NamedTuple):
    mood: str  # "good", "doubt", "bad", or "none" while nothing is known
    label: str
    sentence: str
    notes: Sequence[str] = ()

    @property
    def words(self) -> str:
        return f"{self.label}: {self.sentence}"

    def html(self) -> str:
        return markup.verdict(self.words, colours.MOODS[self.mood], " ".join(self.notes))


def judgement(bench: Bench) -> Judgement:
    runner, trace, error = bench.runner, bench.runner.current, run_error(bench)
    if runner.running and runner.stale:
        return Judgement("none", "Running", f"{progress_words(bench)}…")
    if trace is None:
        if error:
            return Judgement("doubt", "No verdict", error)
        return Judgement("none", "No verdict", "Nothing has run under these settings. Press Run.")

    check = bench.check
    faults, notes = faults_of(trace, check), trace.notes() + [error] * bool(error)
    if trace.onset is not None:
        also = [f"Also: {fault}." for fault in faults[:1]] + _more(faults) + _unfinished(check)
        return Judgement(
            "bad", _ONSETS.get(trace.onset.cause, "Onset"), trace.verdict(), also + notes
        )
    if faults:
        also = _more(faults) + _unfinished(check) + [f"{trace.verdict()}."] * bool(trace.onsets)
        return Judgement("bad", _FAULTS[faults[0].cause], str(faults[0]), also + notes)
    if not trace.complete:
        return Judgement("doubt", "No verdict", trace.verdict(), notes)

    numbers = _of_numbers(bench, trace, check)
    if error:
        notes = [f"{trace.verdict()}. {numbers.sentence}", *trace.notes()]
        return Judgement("doubt", "Cut short", error, notes)
    if trace.onsets and numbers.mood != "doubt":
        return Judgement("doubt", "Absorbed", trace.verdict(), [numbers.sentence, *notes])
    ending = [f"{trace.verdict()}."] * bool(trace.onsets or (trace.planned and runner.stopped))
    return numbers._replace(notes=[*numbers.notes, *ending, *notes])


def faults_of(trace: TraceRecord, check: Check | None) -> list[Fault]:
    """Those that the check has found, apart from the trace's onset."""
    onset = trace.onset
    faults = [] if check is None else check.faults
    return [f for f in faults if onset is None or (math.isfinite(f.own) and f.site != onset.site)]


def outcome(trace: TraceRecord, check: Check | None) -> str:
    """The verdict in a few words, for any run."""
    if onset := trace.onset:
        return f"{onset.kind} at {onset.site}"
    if faults := faults_of(trace, check):
        return f"wrong at {faults[0].site}"
    if not trace.complete:
        return "cut short"
    so_far = " so far" * bool(trace.planned)
    if check is None or not check.done or check.differs:
        return f"finite{so_far}, not checked"
    if check.kl <= NOTABLE_KL:
        return "no fault, cost unknown" if check.formats and check.flips else f"checked{so_far}"
    return (
        "no fault, high cost" if check.formats and math.isfinite(check.kl) else "far from float32"
    )


def still_of_run(bench: Bench) -> str:
    """What a saved notebook says in place of a run, if there is none to show."""
    if bench.runner.current is not None:
        return ""
    return markup.verdict(run_error(bench) or "Nothing has run under these settings", colours.GREY)


def _of_numbers(bench: Bench, trace: TraceRecord, check: Check | None) -> Judgement:
    """For a finite run in which no fault has been found."""
    if bench.runner.running:
        return Judgement("none", "Finite so far", "The numbers are checked once the run has ended.")
    if check is not None and check.failure:
        return Judgement("doubt", "Finite, not checked", f"The check failed. {check.failure}")
    if check is not None and check.differs:
        sentence = (
            f"Run again for the check, {check.differs} had other values, so a kernel or a hook at "
            "or before it does not always give the same result."
        )
        return Judgement("doubt", "Does not repeat", sentence)
    if check is None or not check.done:
        if not bench.checker.on:
            return Judgement("none", "Finite, not checked", "Checking is switched off.")
        return Judgement("none", "Finite, not yet checked", "Each op is being checked.")
    if not math.isfinite(check.kl):
        sentence = "float32 with eager is not finite on these tokens, so it is no reference."
        return Judgement("doubt", "Finite, not checked", sentence)

    tokens = f"{check.n_tokens:,} token{'s' * (check.n_tokens > 1)}"
    kl = f"KL {check.kl:.2g} from float32 with eager"
    sound = f"Every op is finite and within rounding on this run's {tokens}. {kl}."
    if check.kl > NOTABLE_KL and check.formats:  # the check's notes name them
        sentence = f"{sound} Repair looks for formats and a precision that are closer."
        return Judgement("doubt", "No fault, high cost", sentence, _notes_of(check))
    if check.kl > NOTABLE_KL:
        sentence = (
            f"{kl} over {tokens}, although no op is at fault for its inputs. Repair looks for a "
            "precision that is closer."
        )
        return Judgement("doubt", "Far from float32", sentence, _notes_of(check))
    if check.formats and check.flips:  # a coarse format's flips can cost more than its rounding
        sentence = f"{sound} The formats may cost more: llmlab.scan counts flipped experts too."
        return Judgement("doubt", "No fault, cost unknown", sentence, _notes_of(check))
    edited = "Weights set through model.weights are the reference's too, so they are not checked."
    return Judgement(
        "good",
        "Checked so far" if trace.planned else "Checked",
        sound,
        [edited] * bool(trace.origin.checkpoint.get("edited")) + _notes_of(check),
    )


def _notes_of(check: Check) -> list[str]:
    """On the formats whose cost the KL has, on flipped experts, and on what was not tested."""
    return [f"{note.removesuffix('.')}." for note in check.notes]


def _unfinished(check: Check | None) -> list[str]:
    if check is None or not check.failure:
        return []
    return [f"The check failed, so there may be other faults. {check.failure}"]


def _more(faults: Sequence[Fault]) -> list[str]:
    if len(faults) < 2:
        return []
    named = ", ".join(f"{fault.site} ({fault.cause})" for fault in faults[1:4])
    return [f"Wrong as well: {named}{f' and {len(faults) - 4:,} more' * (len(faults) > 4)}."]
