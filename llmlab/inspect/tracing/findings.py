"""What other tools found out about a run, for its pictures and its report."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records.repair import Repair
from llmlab.inspect.records.worst import Peaks
from llmlab.inspect.tracing.trace_record import TraceRecord


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What is known of a run beyond its trace, which shows only whether the values are finite."""

    baseline: TraceRecord | None = None
    of_baseline: "Findings | None" = None  # if the baseline was checked too
    verdict: str = ""  # from a check against a reference; shown in place of the trace's own
    mood: str = ""  # that verdict's colour, as a key of `colours.MOODS`
    notes: Sequence[str] = ()  # to go under that verdict, in place of the trace's
    fault: Fault | None = None
    errors: Sequence[Peaks] = ()  # against the check's reference, for the steps checked so far
    against: str = ""  # a sentence that names that reference
    repair: Repair | None = None

    def failures(self, trace: TraceRecord) -> list[Onset | Fault]:
        """The trace's onset, and the fault if that is at another site."""
        onset, fault = trace.onset, self.fault
        if onset and fault and (onset.site, onset.row) == (fault.site, fault.row):
            return [onset]
        return [failure for failure in (onset, fault) if failure]
