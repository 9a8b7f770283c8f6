"""The formats of safetensors checkpoints, whose codes and scales are separate arrays.

Quantisers store one kind of numbers in many orders. A checkpoint's reader brings them into the one
order here: row by row, with the first code of a byte in its lowest bits.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from llmlab.kernels.formats import bits
from llmlab.kernels.formats.packed import Format, Part, Parts


def _by_group(values: Tensor, scales: Tensor, group: int) -> Tensor:
    """`values` times the scale of each `group` columns. The last group may be short."""
    if values.shape[1] % group:
        return values * scales.repeat_interleave(group, 1)[:, : values.shape[1]]
    return (torch.unflatten(values, 1, (-1, group)) * scales[..., None]).flatten(1)


@dataclass(frozen=True)
class Fp8(Format):
    """E4M3 codes, and a scale for each tile. By default a tile is one whole row."""

    tile_rows: int = 1
    tile_columns: int | None = None
    name: str = field(default="fp8", init=False)

    def parts(self, columns: int) -> tuple[Part, ...]:
        across = -(-columns // (self.tile_columns or columns))
        scales = Part("scales", torch.float32, across, self.tile_rows)
        return Part("codes", torch.uint8, columns), scales

    def widen(self, parts: Parts, columns: int) -> Tensor:
        codes = bits.from_e4m3(parts["codes"])
        return _by_group(codes, parts["scales"], self.tile_columns or columns)

    def pack(self, matrix: Tensor) -> Parts:
        assert self == Fp8()
        scales = matrix.abs().amax(1, keepdim=True) / bits.E4M3_MAX
        return {"codes": bits.to_e4m3(matrix / scales.where(scales != 0, 1)), "scales": scales}

    def in_runs(self, rows: int) -> Format:
        return replace(self, tile_rows=math.gcd(self.tile_rows, rows))


@dataclass(frozen=True)
class Nvfp4(Format):
    """E2M1 codes, an E4M3 scale for each 16, and one float32 scale for the matrix."""

    name: str = field(default="nvfp4", init=False)

    @property
    def block(self) -> int:
        return 16

    def parts(self, columns: int) -> tuple[Part, ...]:
        return (
            Part("codes", torch.uint8, columns // 2),
            Part("scales", torch.uint8, columns // 16),
            Part("scale", torch.float32, 1, None),
        )

    def widen(self, parts: Parts, columns: int) -> Tensor:
        scales = bits.from_e4m3(parts["scales"]) * parts["scale"]
        return _by_group(bits.from_e2m1(bits.in_order(parts["codes"], 4)), scales, 16)

    def pack(self, matrix: Tensor) -> Parts:
        groups = torch.unflatten(matrix, 1, (-1, 16))
        wanted = groups.abs().amax(2) / bits.E2M1[-1]
        scale = wanted.max().view(1, 1) / bits.E4M3_MAX
        scales = bits.to_e4m3(wanted / scale.where(scale != 0, 1))
        steps = (bits.from_e4m3(scales) * scale)[..., None]
        codes = bits.to_e2m1(groups / steps.where(steps != 0, 1)).flatten(1)
        return {"codes": bits.as_bytes(codes, 4), "scales": scales, "scale": scale}


@dataclass(frozen=True)
class Integers(Format):
    """`(code - zero) * scale`, with a scale for each `group` columns: GPTQ, AWQ and their like."""

    bits: int  # 2, 4 or 8
    group: int
    scale_dtype: torch.dtype = torch.float16
    zeros: bool = False  # each group has its own; otherwise it is the middle code
    reordered: bool = False  # a table gives each column's group, as after GPTQ's act-order
    name: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"int{self.bits}")

    @property
    def block(self) -> int:
        return 8 // self.bits

    def parts(self, columns: int) -> tuple[Part, ...]:
        groups = -(-columns // self.group)
        return (
            Part("codes", torch.uint8, columns // self.block),
            Part("scales", self.scale_dtype, groups),
            *[Part("zeros", torch.uint8, groups)] * self.zeros,
            *[Part("groups", torch.int32, columns, None)] * self.reordered,
        )

    def widen(self, parts: Parts, columns: int) -> Tensor:
        codes = bits.in_order(parts["codes"], self.bits).float()
        in_turn = torch.arange(columns, device=codes.device) // self.group
        groups = parts["groups"][0] if self.reordered else in_turn
        zeros = parts["zeros"][:, groups] if self.zeros else 2 ** (self.bits - 1)
        return (codes - zeros) * parts["scales"][:, groups].float()


@dataclass(frozen=True)
class Table(Format):
    """Four-bit indices into a table, times a scale for each `group` columns: bitsandbytes' kind."""

    name: str  # "nf4" or "fp4"
    group: int

    @property
    def block(self) -> int:
        return self.group

    def parts(self, columns: int) -> tuple[Part, ...]:
        return (
            Part("codes", torch.uint8, columns // 2),
            Part("scales", torch.float32, columns // self.group),
            Part("table", torch.float32, 16, None),
        )

    def widen(self, parts: Parts, columns: int) -> Tensor:
        values = parts["table"][0][bits.in_order(parts["codes"], 4).int()]
        return _by_group(values, parts["scales"], self.group)
