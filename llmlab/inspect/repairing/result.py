"""The result of `llmlab.repair`."""

import html
import json
from dataclasses import dataclass

from llmlab.inspect.words import spell_kl
from llmlab.models.settings import Settings
from llmlab.sizes import format_size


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
    rest on devices. If no setting helps, `found` is false, `settings` is `None`, and `reason` says
    why.
    """

    settings: Settings | None
    changes: list[Change]
    kl: float
    kl_before: float
    extra_bytes: int
    reason: str | None = None

    @property
    def found(self) -> bool:
        """Whether there are `settings` that work."""
        return self.settings is not None

    def __repr__(self) -> str:
        if not self.found:
            return f"# No setting helps: {self.reason}"
        if not self.changes:
            return f"# Nothing to repair: {spell_kl(self.kl)}"
        memory = format_size(self.extra_bytes) if self.extra_bytes > 0 else "no"
        summary = (
            f"# From {spell_kl(self.kl_before)} to {spell_kl(self.kl)}, with {memory} extra memory"
        )
        return "\n".join([summary, *map(repr, self.changes)])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'
