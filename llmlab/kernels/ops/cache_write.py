"""Stores a pass's keys or values in their slots of the KV cache."""

import torch
from torch import Tensor

from llmlab.kernels.contract.cases import Case
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import exact_but_for_a_cast


def cache_write(x: Tensor, slots: Tensor) -> Tensor:
    return slots.copy_(x)


OP = Op(
    name="cache_write",
    arguments={"x": "activation", "slots": "output"},
    swappable=False,
    definition=cache_write,
    elementwise=True,
    rule=exact_but_for_a_cast,
    cases=(Case("cache_write", "into a cache", (2, 3, 5, 16), layout="cache"),),
    example=lambda case, noise, options: [torch.full(case.shape, 7.0)],
    non_finite="same",
)
