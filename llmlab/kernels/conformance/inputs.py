"""The seeded arguments of a case."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmlab.kernels.conformance.buffers import Guarded, lay_out
from llmlab.kernels.contract.cases import Case
from llmlab.kernels.formats import examples
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.ops import OPS


class Inputs(NamedTuple):
    args: list[Any]  # dense, on the CPU
    options: dict[str, Any]  # all of the op's but `tap`


def make_inputs(case: Case, dtype: torch.dtype, variant: int = 0) -> Inputs:
    """Each `variant` has other values in the same shapes."""
    seed = zlib.crc32(f"{case.op} {case.name}".encode(), variant)
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    op = OPS[case.op]
    options = {**op.defaults, **case.options}
    args = [case.mean + case.spread * noise(*case.shape), *op.example(case, noise, options)]
    if case.plant:
        argument, index, value = case.plant
        args[argument][index] = value
    dtypes = [op.argument_dtype(name, dtype) for name in op.arguments]
    dtypes[0] = case.source or dtypes[0]
    args = [a.to(d) if isinstance(a, Tensor) else a for a, d in zip(args, dtypes, strict=True)]
    if case.format:
        index = list(op.arguments).index("weight")
        args[index] = examples.like(case.format, args[index])
    return Inputs(args, options)


def place_inputs(case: Case, args: list[Any], device: torch.device) -> dict[int, Guarded]:
    """The tensors among `args`, by position, on `device` and in the case's layout."""
    op, placed = OPS[case.op], {}
    per_token = op.places("activation", "state", "output")
    for index, arg in enumerate(args):
        if isinstance(arg, Packed):
            placed[index] = lay_out(arg.data, "dense", device)
        elif isinstance(arg, Tensor):
            follows = index == 0 if case.layout == "far" else index in per_token
            layout = case.layout if follows or case.layout == "offset" else "dense"
            placed[index] = lay_out(arg, layout, device, output=index in op.filled)
    return placed
