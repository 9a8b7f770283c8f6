"""What other tools found out about a run, for its pictures and its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records.worst import Peaks
from llmlab.inspect.repairing.result import Repair

if TYPE_CHECKING:
    from llmlab.inspect.tracing.trace import Trace


@dataclass(frozen=True, kw_only=True)
class Findings:
    """A trace knows only whether its values are finite. This holds the rest, where it is known."""

    baseline: "Trace | None" = None
    of_baseline: "Findings | None" = None  # if the baseline was checked too
    verdict: str = ""  # of a check of the numbers; it takes the place of the trace's
    mood: str = ""  # of that verdict: a key of `colours.MOODS`
    notes: Sequence[str] = ()  # to go under that verdict, in place of the trace's
    fault: Fault | None = None
    errors: Sequence[Peaks] = ()  # for the leading steps, against the check's reference
    against: str = ""  # a sentence that names that reference
    repair: Repair | None = None

    def failures(self, trace: "Trace") -> list[Onset | Fault]:
        """The trace's onset, and the fault if that is at another site."""
        onset, fault = trace.onset, self.fault
        if onset and fault and (onset.site, onset.row) == (fault.site, fault.row):
            return [onset]
        return [failure for failure in (onset, fault) if failure]
