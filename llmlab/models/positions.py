"""Rotary tables and ALiBi slopes, in float32 on the CPU."""

import torch
from torch import Tensor

from llmlab.models.spec import Rotary


def rotary_tables(rotary: Rotary, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each `[batch, tokens, rotary.dims / 2]`."""
    exponents = torch.arange(0, rotary.dims, 2, dtype=torch.float32, device="cpu") / rotary.dims
    angles = positions[..., None].float() * (1.0 / rotary.base**exponents)
    return angles.cos(), angles.sin()


def alibi_slopes(n_heads: int, bias_max: float) -> Tensor:
    """A geometric series for the largest power of two of heads; the rest fall between its terms."""
    whole = 1 << (n_heads.bit_length() - 1)
    steps = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(n_heads - whole)]
    return torch.tensor(
        [2 ** (-bias_max * step / whole) for step in steps], dtype=torch.float32, device="cpu"
    )
