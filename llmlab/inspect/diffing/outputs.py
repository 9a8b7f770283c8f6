"""How far the two modules' final outputs are from each other."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from llmlab.inspect.diffing.measuring import (
    Layout,
    both_masked,
    gap,
    is_discrete,
    is_spoilt,
    share,
)
from llmlab.inspect.diffing.replaying import counterparts, fits
from llmlab.inspect.diffing.values import Key
from llmlab.inspect.records.divergence import NOTABLE_KL, kl_by_token
from llmlab.inspect.wording import percent, spell_kl

NOTABLE_ERROR = 0.1  # of an output that holds no logits


class Distance(NamedTuple):
    error: float  # of the worst output, as a share of its 2-norm
    kl: float | None
    is_finite: bool  # their output, padding apart
    missing: list[Key]  # the reference's outputs that have no counterpart

    @property
    def is_far(self) -> bool:
        return not (self.error <= NOTABLE_ERROR if self.kl is None else self.kl <= NOTABLE_KL)

    def __str__(self) -> str:
        return f"off by {percent(self.error)}" if self.kl is None else spell_kl(self.kl)


def distance(
    theirs: Mapping[Key, Tensor], ours: Mapping[Key, Tensor], layout: Layout, reference: nn.Module
) -> Distance:
    ours = {key: x.cpu() for key, x in ours.items()}
    errors, kl = [0.0], None
    for key, x in (paired := counterparts(theirs, ours, final=True)).items():
        if not fits(x, ours[key]):
            errors.append(torch.inf)
        elif not is_discrete(x):
            a, b = layout.rows(x), layout.rows(ours[key])
            error, size = gap(a, b)
            errors.append(float(share(error[0].norm(), size[0].norm())))
            if kl is None and _are_logits(key, x, reference):
                a, b = (y.reshape(1, -1, x.shape[-1]) for y in (a, b))
                if (masked := both_masked(a, b)).any():
                    a, b = (y.float().masked_fill(masked, -1e30) for y in (a, b))
                kl = float(kl_by_token(a, b).mean())
    is_finite = not any(is_spoilt(layout.rows(x)) for x in theirs.values())
    return Distance(max(errors), kl, is_finite, [key for key in ours if key not in paired])


def _are_logits(key: Key, x: Tensor, reference: nn.Module) -> bool:
    """By name, or because an unnamed output is as wide as the vocabulary."""
    if x.ndim not in (2, 3) or x.shape[-1] < 2 or x.is_complex():
        return False
    if key and isinstance(key[0], str):
        return key == ("logits",)
    tables = [part for part in reference.modules() if isinstance(part, nn.Embedding)]
    return bool(tables) and tables[0].embedding_dim != x.shape[-1] == tables[0].num_embeddings
