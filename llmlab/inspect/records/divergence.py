"""How far a run's predictions are from a reference's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llmlab.models.program.events import Batch

NOTABLE_KL = 0.05  # what a comparison remarks on, and a repair aims for by default
_TOKENS = 64  # taken to float64 at a time


def kl_by_token(logits: Tensor, reference: Tensor) -> Tensor:
    """KL(reference ‖ run) in nats, `[batch, tokens]`.

    It is infinite where the run is not finite, and otherwise NaN where the reference is not.
    """
    parts = []
    for ours, theirs in zip(logits.split(_TOKENS, 1), reference.split(_TOKENS, 1), strict=True):
        q, p = (x.cpu().double().log_softmax(-1) for x in (ours, theirs))
        kl = (p.exp() * (p - q)).sum(-1).clamp(min=0)
        parts.append(kl.masked_fill(~ours.isfinite().all(-1).cpu(), torch.inf))
    return torch.cat(parts, 1)


def counted(values: Tensor, batch: Batch) -> Tensor:
    """`[batch, tokens, ...]` as `[n, ...]`, without padding or the tokens after a row's end."""
    return values.flatten(0, 1) if batch.idle is None else values[~batch.idle.to(values.device)]


def mean_kl(
    logits: Sequence[Tensor], reference: Sequence[Tensor], batches: Sequence[Batch]
) -> float:
    steps = zip(logits, reference, batches, strict=True)
    parts = []
    for ours, theirs, batch in steps:
        kl = kl_by_token(batch.fresh(ours), batch.fresh(theirs))
        parts.append(kl.flatten() if batch.idle is None else kl[~batch.fresh(batch.idle)])
    return float(torch.cat(parts).mean())
