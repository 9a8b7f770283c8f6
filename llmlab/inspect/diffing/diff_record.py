"""The data of a module that was compared with its reference. Users get it wrapped in a `Diff`."""

import math
from dataclasses import dataclass

from llmlab import colours, markup
from llmlab.inspect.diffing.findings import ModuleFault, Row
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.wording import percent, spell_kl


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiffRecord:
    """The first five fields are public, and `Diff` describes them."""

    first: ModuleFault | None
    kl: float | None
    error: float
    onset: Onset | None
    notes: tuple[str, ...]
    title: str  # what was compared with what
    inputs: str  # a description of them, without their values
    doubts: tuple[str, ...]  # why there is no all-clear, even if no module is wrong
    faults: tuple[ModuleFault, ...]
    rows: tuple[Row, ...]  # one for each call of a submodule
    weights: tuple[str, ...]  # a sentence for each parameter or buffer that differs

    @property
    def passed(self) -> bool:
        return self.first is None and not self.doubts

    def headline(self) -> str:
        output = f"The output is off by {percent(self.error)}"
        if not math.isfinite(self.error):
            output = "The output is not finite, or has another shape"
        elif self.kl is not None:
            output = spell_kl(self.kl)
        if self.first is not None:
            others = len({fault.site for fault in self.faults}) - 1
            output *= self.error != 0  # which says nothing of integer outputs
            parts = [str(self.first), f"Other modules wrong: {others:,}" * bool(others), output]
        elif self.doubts:
            parts = list(self.doubts)
        else:
            count = len({row.site for row in self.rows})
            which = f"All {count:,} modules are" if count > 1 else "The module as a whole is"
            parts = [f"{which} within rounding in a forward pass on {self.inputs}", output]
        if self.onset is not None:
            parts.append(f"First non-finite value: {self.onset}")
        return ". ".join(filter(None, parts))

    def verdict(self) -> str:
        return ". ".join((self.headline(), *self.notes))

    def verdict_html(self) -> str:
        colour = colours.RED if self.first else colours.GREEN if self.passed else colours.ORANGE
        return markup.verdict(self.headline(), colour, ". ".join((self.title, *self.notes)))
