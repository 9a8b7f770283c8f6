"""Consecutive passes that are judged together.

Judging an op costs about as much for one token as for fifty, since most of the work is reading and
widening its weights. The model still ran them one at a time, with the shapes that `generate` has.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch

from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program

EVERY = slice(None)


@dataclass(frozen=True)
class Window:
    """A slice picks some of its passes."""

    program: Program
    batches: Sequence[Batch]

    @cached_property
    def starts(self) -> list[int]:
        """Where each pass's tokens start among the window's, and then their number."""
        return [0, *accumulate(batch.ids.shape[1] for batch in self.batches)]

    def tokens(self, passes: slice) -> slice:
        first, end, _ = passes.indices(len(self.batches))
        return slice(self.starts[first], self.starts[end])

    def pass_of(self, token: int) -> int:
        return max(index for index, start in enumerate(self.starts) if start <= token)

    def merged(self, passes: slice = EVERY) -> Batch:
        """The passes as one over all their tokens."""
        batches = self.batches[passes]
        if len(batches) == 1:
            return batches[0]
        if len(batches) == len(self.batches):
            return self._whole
        return _merged(batches)

    @cached_property
    def _whole(self) -> Batch:
        return _merged(self.batches)


def follows_on(earlier: Batch, batch: Batch) -> bool:
    """Whether two passes may share a window. One that runs the sequence again stands alone."""
    return not earlier.repeated and not batch.repeated


def _merged(batches: Sequence[Batch]) -> Batch:
    idle = [torch.zeros_like(each.ids) > 0 if each.idle is None else each.idle for each in batches]
    return replace(
        batches[0],
        ids=torch.cat([batch.ids for batch in batches], 1),
        positions=torch.cat([batch.positions for batch in batches], 1),
        padding=batches[-1].padding,
        idle=torch.cat(idle, 1) if any(batch.idle is not None for batch in batches) else None,
    )
