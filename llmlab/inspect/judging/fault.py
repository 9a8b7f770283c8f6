"""What a comparison finds at one site."""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llmlab.errors import LlmlabError
from llmlab.inspect.judging.errors import Errors
from llmlab.inspect.judging.saved_calls import Case
from llmlab.models.architecture.sites import Site
from llmlab.nodes.travel import Left, fetched
from llmlab.placement.units import Unit

FaultCause = Literal[
    "hook",
    "weights",
    "config",
    "overflow",
    "underflow",
    "transfer",
    "cache",
    "kernel",
    "code",
    "unknown",
]


@dataclass(frozen=True, repr=False)
class Explanation:
    """What the faulty code does instead. Running the op that way reproduces its values.

    `kind` names the misreading, such as `"rope_base"`, and `value` is the fitted number, where
    there is one. It prints as a clause.
    """

    kind: str
    value: float | None
    _words: str = field(compare=False)

    def __repr__(self) -> str:
        return self._words


class SiteErrors(NamedTuple):
    site: Site
    op: str
    backend: str
    device: str
    dtype: str
    errors: Errors


@dataclass(frozen=True, repr=False, kw_only=True)
class Fault:
    """An op whose own error is more than rounding explains. It prints as one sentence.

    `token` is the earliest of the `count` tokens that are wrong in that pass. `own` is its error
    and `limit` the most that rounding explains, each as a share of the token's true output.
    `between` lists the sites before `site` that another engine did not record, any of which may
    be the wrong one. `explanation` is `None` unless one reproduces the wrong values.
    `expert` is the number of the expert that went wrong for that token, or `None`.
    """

    step: int
    block: int | None
    site: str
    op: str | None
    backend: str | None
    device: str
    dtype: str
    row: int
    token: int
    count: int
    own: float
    limit: float
    cause: FaultCause
    between: tuple[str, ...] = ()
    explanation: Explanation | None = None
    expert: int | None = None
    _unit: Unit = field(compare=False)
    _sentence: str = field(compare=False)
    _case: Case | Left[Case] | None = field(compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the op, its inputs and its true output as safetensors, for `llmlab.replay`."""
        if self._case is None:
            raise LlmlabError(
                f"No kernel made the error at {self.site}, so there is no call to save. Its cause "
                f"is {self.cause!r}: look there."
            )
        fetched(self._case).save(path, self.site, self.backend, self._sentence)

    def __repr__(self) -> str:
        return self._sentence


def unit_of(fault: Fault) -> Unit:
    """The unit that holds the fault. Unlike `block`, it tells the embedding from the head."""
    return fault._unit
