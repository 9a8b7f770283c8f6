"""Rotary tables and ALiBi slopes, in float32 on the CPU."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    """Pair i turns by `position / (base ** (2 * i / dims) * divisors[i])`."""

    dims: int  # how many of a head's dimensions rotate
    base: float = 10_000.0
    interleaved: bool = False
    # One for each pair, or none. They are many, and a pass looks its tables up by this hash.
    divisors: tuple[float, ...] = field(default=(), hash=False)
    amplitude: float = 1.0  # multiplies the cosines and sines

    # A row of more than `threshold` tokens takes other divisors, or a base that grows with it.
    threshold: int | None = None
    long_divisors: tuple[float, ...] = field(default=(), hash=False)
    dynamic_factor: float | None = None

    # With (beta, length), the tables are multiplied by 1 + beta * ln(1 + position // length).
    growth: tuple[float, int] | None = None


@dataclass(frozen=True)
class Alibi:
    bias_max: float = 8.0
    factor: float = 1.0  # on every slope, for a family that scales the bias along with the scores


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
    if rotary.growth:
        beta, length = rotary.growth
        gain = rotary.amplitude * (
            1 + beta * (positions[..., None].abs() // length).float().log1p()
        )
        return angles.cos() * gain, angles.sin() * gain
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


def pairing_order(width: int, dims: int) -> Tensor:
    """Makes neighbours of the channels that rotate together, out of a head's two halves."""
    order = torch.arange(width)
    order[:dims] = order[:dims].view(2, -1).T.flatten()
    return order


def alibi_slopes(alibi: Alibi, n_heads: int) -> Tensor:
    """A geometric series for the largest power of two of heads; the rest fall between its terms."""
    whole = 1 << (n_heads.bit_length() - 1)
    steps = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(n_heads - whole)]
    slopes = [2 ** (-alibi.bias_max * step / whole) for step in steps]
    return torch.tensor(slopes, dtype=torch.float32, device="cpu") * alibi.factor
