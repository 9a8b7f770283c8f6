"""What is known of a run whose passes are being made again and judged."""

import math
import statistics
from dataclasses import dataclass, field

from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.records.worst import Peaks


@dataclass
class Check:
    """It grows as `Checking` goes on. Until it is `done`, a lack of faults means nothing."""

    n_tokens: int  # that the run took in
    checked: int = 0  # the leading tokens that have been through every unit
    faults: list[Fault] = field(default_factory=list)  # the first of each unit, op and cause
    errors: list[Peaks] = field(default_factory=list)  # of each unit's output, by step
    kls: list[float] = field(default_factory=list)  # by position
    flips: int = 0  # as a `Comparison` has them
    choices: int = 0  # of experts, one for each token and block
    notes: list[str] = field(default_factory=list)  # on flips, formats, and what was not tested
    formats: list[str] = field(default_factory=list)  # whose cost is in the KL: "weights in q4_0"
    differs: str | None = None  # a site that did not get the values that it had in the run
    failure: str = ""  # why the check could not go on

    @property
    def done(self) -> bool:
        return self.checked == self.n_tokens and not self.failure

    @property
    def kl(self) -> float:
        """The mean: infinite if the run is not finite, and else NaN if the reference is not."""
        return math.inf if math.inf in self.kls else statistics.fmean(self.kls or [math.nan])
