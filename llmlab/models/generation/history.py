"""Runs a whole sequence again at the step where its cached keys go out of date."""

import torch
from torch import Tensor

from llmlab.models.architecture.spec import Spec
from llmlab.models.program.events import Batch


class History:
    """When a row outgrows `longrope`'s threshold, every one of its positions turns differently."""

    def __init__(self, spec: Spec) -> None:
        self._thresholds: set[int | None] = set()
        self._ids: list[Tensor] = []
        self.include(spec)

    def include(self, spec: Spec) -> None:
        """Serve another model that is fed the same passes. Call it before the first."""
        self._thresholds |= {rotary.threshold for rotary in spec.rotaries if rotary.long_divisors}

    def extend(self, batch: Batch) -> Batch:
        """The pass to run for the next step: `batch`, or one over all the tokens so far."""
        if not self._thresholds:
            return batch
        self._ids.append(batch.ids)
        live = batch.positions if batch.idle is None else batch.positions[~batch.idle]
        if not batch.past or self._thresholds.isdisjoint(live.flatten().tolist()):
            return batch
        ids = torch.cat(self._ids, 1)
        positions = (batch.positions + torch.arange(-batch.past, 1, device="cpu")).clamp(min=0)
        idle = batch.padding
        if batch.idle is not None:  # a row that has ended counts nowhere in this pass
            idle = batch.idle.expand_as(ids) if idle is None else idle | batch.idle
        return Batch(batch.step, 0, ids, positions, batch.padding, idle, repeated=batch.past)
