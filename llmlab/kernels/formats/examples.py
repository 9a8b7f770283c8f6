"""Seeded weights in each format, for checking and timing kernels."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from llmlab.kernels.formats import PACKABLE, bits
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Format, Packed
from llmlab.kernels.formats.scaled import Fp8, Integers, Table

# Where a block has its float16 scales, for the formats that llmlab reads and cannot make.
_SCALES_AT = {
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
    "iq4_nl": (0,),
    "iq4_xs": (0,),
}

# Those that the conformance check has cases for, by the name that it gives them.
FORMATS: Mapping[str, Format] = {
    **PACKABLE,
    **{name: Blocks(name) for name in _SCALES_AT},
    "fp8 in tiles": Fp8(16, 64),
    "int8": Integers(8, 32),
    "int4": Integers(4, 32, torch.bfloat16),
    "int4 with zeros, reordered": Integers(4, 32, zeros=True, reordered=True),
    "nf4": Table("nf4", 64),
}


def like(format: Format, weight: Tensor) -> Packed:
    """A packed weight that has the shape of `weight`, about its magnitude, and depends on it."""
    if format in PACKABLE.values():
        return replace(Packed.nearest(format, weight), dtype=weight.dtype)
    shape, size = tuple(weight.shape), float(weight.float().std())
    generator = torch.Generator().manual_seed(
        int(weight.flatten()[:8].double().abs().sum() * 2**30)
    )
    n_bytes = (*shape[:-2], format.nbytes(*shape[-2:]))
    data = torch.randint(256, n_bytes, generator=generator, dtype=torch.uint8)
    packed = Packed(format, shape, data, weight.dtype)
    parts = packed.parts

    def scales(shape: torch.Size, largest_code: int) -> Tensor:
        return (1 + torch.rand(shape, generator=generator)) * size / largest_code

    if isinstance(format, Blocks) and format.name not in _SCALES_AT:
        return replace(packed, data=_usual_blocks(format, size, data.shape, generator))
    if isinstance(format, Blocks):
        blocks = data.view(-1, format.nbytes(1, format.block))
        for at in _SCALES_AT[format.name]:
            blocks[:, at : at + 2] = scales(blocks[:, :1].shape, 1000).half().view(torch.uint8)
        return packed
    largest_code = 2 ** (format.bits - 1) if isinstance(format, Integers) else 1
    parts["scales"].copy_(scales(parts["scales"].shape, largest_code))
    if isinstance(format, Fp8):
        parts["codes"].copy_(bits.to_e4m3(weight.float() / size))
    elif isinstance(format, Table):
        parts["table"].copy_(torch.linspace(-1.2, 1.2, 16).sinh())
    elif isinstance(format, Integers) and format.reordered:
        parts["zeros"].remainder_(2**format.bits)
        parts["groups"].copy_(torch.randperm(shape[-1], generator=generator) // format.group)
    return packed


def _usual_blocks(
    format: Blocks, size: float, shape: torch.Size, generator: torch.Generator
) -> Tensor:
    """Wherever a format has its scales, some random blocks have values of about this size."""
    n_bytes = format.nbytes(1, format.block)
    pool = torch.randint(256, (2048, n_bytes), generator=generator, dtype=torch.uint8)
    sizes = format.widen({"blocks": pool}, format.block).std(1)
    nearest = (sizes / size).log().abs().nan_to_num(torch.inf).argsort(stable=True)[:64]
    chosen = torch.randint(64, (shape.numel() // n_bytes,), generator=generator)
    return pool[nearest][chosen].view(shape)
