"""Small codes within bytes, and the small floats that several formats share."""

from functools import cache

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits; the fourth is the sign
E4M3_MAX = 448.0


def fields(raw: Tensor, bits: int, axis: int) -> Tensor:
    """Each byte's fields of so many bits, lowest first, along a new axis."""
    shifts = [raw >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(shifts, axis)


def in_order(raw: Tensor, bits: int) -> Tensor:
    """The codes of each row, where neighbours share a byte and the first is lowest."""
    return raw if bits == 8 else fields(raw, bits, -1).flatten(-2)


def as_bytes(codes: Tensor, bits: int) -> Tensor:
    """The reverse of `in_order`."""
    grouped = torch.unflatten(codes.to(torch.uint8), -1, (-1, 8 // bits))
    raw = grouped[..., 0]
    for place in range(1, 8 // bits):
        raw = raw | grouped[..., place] << place * bits
    return raw


def from_e2m1(codes: Tensor) -> Tensor:
    return _e2m1_table(codes.device)[codes.int()]


def to_e2m1(values: Tensor) -> Tensor:
    """The nearest code, and at a tie the even one. Larger values saturate."""
    sizes, table = values.abs(), torch.tensor(E2M1, device=values.device)
    edges = (table[1:] + table[:-1]) / 2
    below, above = (torch.bucketize(sizes, edges, right=right) for right in (False, True))
    return (torch.where(below % 2 == 0, below, above) + 8 * (values < 0)).to(torch.uint8)


def from_e4m3(raw: Tensor) -> Tensor:
    return raw.view(torch.float8_e4m3fn).float()


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


@cache
def _e2m1_table(device: torch.device) -> Tensor:
    return torch.tensor([*E2M1, *(-each for each in E2M1)], dtype=torch.float32, device=device)
