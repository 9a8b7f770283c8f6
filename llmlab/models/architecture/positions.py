"""Rotary tables and ALiBi slopes, in float32 on the CPU."""

import torch
from torch import Tensor

from llmlab.models.architecture.spec import Rotary


def rotary_tables(rotary: Rotary, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each `[batch, tokens, rotary.dims / 2]`.

    A row is scaled for its own length, so it does not depend on the others in its batch.
    """
    if rotary.threshold is None:
        frequencies = frequencies_of(rotary, 0)
    else:
        lengths = (positions[:, -1] + 1).tolist()
        frequencies = torch.stack([frequencies_of(rotary, length) for length in lengths])[:, None]
    angles = positions[..., None].float() * frequencies
    if rotary.amplitude == 1:
        return angles.cos(), angles.sin()
    return angles.cos() * rotary.amplitude, angles.sin() * rotary.amplitude


def frequencies_of(rotary: Rotary, length: int) -> Tensor:
    """Each pair's angle for one position, in a row of this length."""
    base, divisors, dims = rotary.base, rotary.divisors, rotary.dims
    if rotary.threshold is not None and length > rotary.threshold:
        divisors = rotary.long_divisors or divisors
        if rotary.dynamic_factor is not None and dims > 2:  # a single pair does not read the base
            stretch = 1 + rotary.dynamic_factor * (length / rotary.threshold - 1)
            base *= stretch ** (dims / (dims - 2))
    periods = base ** (torch.arange(0, dims, 2, dtype=torch.float32, device="cpu") / dims)
    return 1.0 / (periods * periods.new_tensor(divisors) if divisors else periods)


def alibi_slopes(n_heads: int, bias_max: float) -> Tensor:
    """A geometric series for the largest power of two of heads; the rest fall between its terms."""
    whole = 1 << (n_heads.bit_length() - 1)
    steps = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(n_heads - whole)]
    return torch.tensor(
        [2 ** (-bias_max * step / whole) for step in steps], dtype=torch.float32, device="cpu"
    )
