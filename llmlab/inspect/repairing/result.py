"""The result of `llmlab.repair`."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.wording import percent, spell_kl
from llmlab.models.program.settings import Settings
from llmlab.sizes import format_size

_TIGHT = 0.5  # of a dtype's range; with more in use, a repair warns of longer runs


class Tightest(NamedTuple):
    """The site that comes closest to overflowing, and the share of its dtype's range in use."""

    site: str
    dtype: str
    used: float


@dataclass(frozen=True, repr=False, kw_only=True)
class Change:
    """A `dtype`, or a `backend` for an `op`, for the units in `blocks`. It prints as its call."""

    blocks: str
    dtype: str | None = None
    op: str | None = None
    backend: str | None = None

    def __repr__(self) -> str:
        if self.dtype:
            return f'model.cast("{self.dtype}", blocks="{self.blocks}")'
        backend = json.dumps(self.backend)
        return f'model.use_kernels({backend}, op="{self.op}", blocks="{self.blocks}")'


@dataclass(frozen=True, repr=False, kw_only=True)
class Repair:
    """A change that was run and found to work. It prints as the calls that apply it.

    `kl` is the mean KL after it, and `kl_before` without it. `extra_bytes` counts the weights that
    rest on devices. `holds_for` names the prompt and the length that were run, and `headroom` is
    the share of its dtype's range that the tightest site had left. If no setting helps, `found` is
    false, `settings` is `None`, and `reason` says why.
    """

    settings: Settings | None
    changes: list[Change]
    kl: float
    kl_before: float
    extra_bytes: int
    reason: str | None = None
    holds_for: str | None = None
    _tightest: Tightest | None = None
    _faults: Sequence[Fault] = ()  # of the kernels that it takes back

    @property
    def headroom(self) -> float | None:
        """From 0, at the edge of overflow, to 1."""
        return None if self._tightest is None else 1 - self._tightest.used

    @property
    def found(self) -> bool:
        """Whether there are `settings` that work."""
        return self.settings is not None

    def _summary(self) -> str:
        if not self.found:
            return f"No setting helps: {self.reason}"
        if not self.changes:
            return f"Nothing to repair: {spell_kl(self.kl)}"
        memory = format_size(self.extra_bytes) if self.extra_bytes > 0 else "no"
        return f"From {spell_kl(self.kl_before)} to {spell_kl(self.kl)}, with {memory} extra memory"

    def _notes(self) -> list[str]:
        notes = []
        if self._faults:
            more = len(self._faults) - 1
            others = f" It is one of {more + 1} such ops." if more else ""
            notes.append(f"It takes back a faulty kernel. {self._faults[0]}.{others}")
        if self.holds_for:
            notes.append(f"It holds for {self.holds_for}. No other text or length was run.")
        if self._tightest:
            site, dtype, used = self._tightest
            left = "over 99%" if used < 0.01 else percent(1 - used)
            warning = " Another prompt or a longer run may overflow." * (used > _TIGHT)
            notes.append(f"Headroom left: {left} of {dtype}'s range, at {site}.{warning}")
        return notes

    def __repr__(self) -> str:
        lines = "\n".join([self._summary(), *self._notes()]).splitlines()
        return "\n".join([*(f"# {line}" for line in lines), *map(repr, self.changes)])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'
