"""The result of `llmlab.repair`. It is among the records because a trace's report shows it."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmlab.inspect.wording import percent, spell_kl
from llmlab.models.program.settings import Settings
from llmlab.sizes import format_size

_TIGHT = 0.5  # with more of a dtype's range in use than this, a repair warns of overflow


class Tightest(NamedTuple):
    """The site that comes closest to overflowing, and the share of its dtype's range in use."""

    site: str
    dtype: str
    used: float


@dataclass(frozen=True, repr=False, kw_only=True)
class Change:
    """A `dtype`, or a `backend` for an `op`, for the units in `blocks`. It prints as its call.

    Or it takes back a setting there: `undoes` is then `"quantize"` or `"cast_cache"`.
    """

    blocks: str
    dtype: str | None = None
    op: str | None = None
    backend: str | None = None
    undoes: str | None = None

    def __repr__(self) -> str:
        if self.undoes:
            return f'model.{self.undoes}(None, blocks="{self.blocks}")'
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
    _faults: Sequence[str] = ()  # a sentence on each faulty kernel that it replaces
    _unmeasured: str = ""  # what the reference shares with the run, so that the KL cannot show it

    @property
    def headroom(self) -> float | None:
        """From 0, at the edge of overflow, to 1."""
        return None if self._tightest is None else 1 - self._tightest.used

    @property
    def found(self) -> bool:
        """Whether there are `settings` that work."""
        return self.settings is not None

    def __repr__(self) -> str:
        lines = "\n".join([summary_of(self), *notes_of(self)]).splitlines()
        return "\n".join([*(f"# {line}" for line in lines), *map(repr, self.changes)])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'


def summary_of(repair: Repair) -> str:
    """One line: the KL before and after, and the memory that the repair costs."""
    if not repair.found:
        return f"No setting helps: {repair.reason}"
    if not repair.changes:
        return f"Nothing to repair: {spell_kl(repair.kl)}"
    memory = format_size(repair.extra_bytes) if repair.extra_bytes > 0 else "no"
    return f"From {spell_kl(repair.kl_before)} to {spell_kl(repair.kl)}, with {memory} extra memory"


def notes_of(repair: Repair) -> list[str]:
    """What else a user should know before applying it, a sentence each."""
    notes = [repair._unmeasured] if repair._unmeasured else []
    if repair._faults:
        more = len(repair._faults) - 1
        others = f" It is one of {more + 1} such ops." if more else ""
        notes.append(f"It takes back a faulty kernel. {repair._faults[0]}.{others}")
    if repair.holds_for:
        notes.append(f"It holds for {repair.holds_for}. No other text or length was run.")
    if repair._tightest:
        site, dtype, used = repair._tightest
        left = "over 99%" if used < 0.01 else percent(1 - used)
        warning = " Another prompt or a longer run may overflow." * (used > _TIGHT)
        notes.append(f"Headroom left: {left} of {dtype}'s range, at {site}.{warning}")
    return notes
