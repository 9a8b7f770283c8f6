"""The place where values go wrong."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.judging.saved_calls import Case
from llmlab.nodes.travel import Left, fetched

Kind = Literal["nan", "+inf", "-inf", "changed"]
Cause = Literal[
    "hook",
    "weights",
    "overflow",
    "underflow",
    "cache",
    "transfer",
    "undefined",
    "kernel",
    "input",
    "unknown",
]
Phase = Literal["forward", "backward", "optimizer"]


@dataclass(frozen=True, repr=False, kw_only=True)
class Onset:
    """An op that made finite inputs non-finite, or a transfer or a cache that changed a value.

    `token` indexes the token axis of the trace, padding included. It is `None` only where `watch`
    finds no token axis in an op's output. Sites with heads give `head`, the others `channel`.
    Where an expert went wrong, `expert` is its number, and the token is one that was routed to it.
    `count` is the number of values affected, and `value` the true value behind an overflow.
    `phase` is `"forward"`, except under `watch(module, backward=True)`, where it can be
    `"backward"` or `"optimizer"`. It prints as one sentence.
    """

    step: int
    block: int | None
    site: str
    op: str | None
    backend: str | None
    device: str
    dtype: str
    kind: Kind
    row: int
    token: int | None
    head: int | None
    channel: int | None
    count: int
    absorbed: bool
    cause: Cause
    value: float | None
    phase: Phase = "forward"
    expert: int | None = None
    _sentence: str = field(compare=False)
    _case: Case | Left[Case] | None = field(default=None, compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the op, its inputs and its true output as safetensors, for `llmlab.replay`."""
        if self._case is None:
            raise LlmlabError(
                f"The onset at {self.site} has no call to save. Only a kernel's call has one, in a "
                "trace made in this process, at `trace.onset` and at the first few `trace.onsets`."
            )
        fetched(self._case).save(path, self.site, self.backend, self._sentence)

    def __repr__(self) -> str:
        return self._sentence + (" (absorbed: it goes no further)" if self.absorbed else "")


def sentence_of(onset: Onset) -> str:
    """The onset as it prints, without the remark that it was absorbed."""
    return onset._sentence


def with_remark(onset: Onset, remark: str) -> Onset:
    """The same onset, with more words at the end of its sentence."""
    return replace(onset, _sentence=onset._sentence + remark)


def without_call(onset: Onset) -> Onset:
    """The same onset, without its copy of the failing call."""
    return replace(onset, _case=None) if onset._case else onset


def first_unabsorbed(onsets: Iterable[Onset]) -> Onset | None:
    return next((onset for onset in onsets if not onset.absorbed), None)


def verdict_of(onsets: Sequence[Onset]) -> str:
    """The first onset that is not absorbed, or else what there is to say."""
    if onset := first_unabsorbed(onsets):
        return str(onset)
    if onsets:
        first = onsets[0]._sentence
        return f"The output is finite. Onsets absorbed: {len(onsets)}, the first {first}"
    return "All finite"


class Cell(NamedTuple):
    """An index into `[batch, heads or 1, tokens, width]`, with `token` counted within the pass."""

    row: int
    head: int
    token: int
    column: int


def first_cell(mask: Tensor) -> Cell:
    """The earliest token; at that token the lowest row, then head, then column."""
    token = int(mask.any(3).any(1).any(0).nonzero()[0])
    row, head, column = mask[:, :, token].nonzero()[0].tolist()
    return Cell(row, head, token, column)


def kind_of(value: float) -> Kind:
    return "nan" if math.isnan(value) else "+inf" if value > 0 else "-inf"
