"""The seeded arguments of a case."""

import zlib
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.conformance.buffers import Guarded, lay_out
from llmlab.kernels.conformance.cases import Case
from llmlab.kernels.ops import KERNEL_OPS


def make_inputs(case: Case, dtype: torch.dtype) -> tuple[list[Any], dict[str, Any]]:
    """Dense arguments on the CPU, and all of the op's options but `tap`."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{case.op} {case.name}".encode()))

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    shape, width = case.shape, case.shape[-1]
    options = {**KERNEL_OPS[case.op].defaults, **case.options}
    args: list[Any] = [case.mean + case.spread * noise(*shape)]
    match case.op:
        case "linear":
            features = case.size or 19
            args += [noise(features, width) / width**0.5, case.spread * noise(features)]
        case "rms_norm":
            args += [1 + 0.3 * noise(width), 1e-5]
        case "layer_norm":
            args += [1 + 0.3 * noise(width), 0.3 * noise(width), 1e-5]
        case "activation":
            args.append(noise(*shape))
        case "add":
            args.append(case.spread * noise(*shape))
        case "copy":
            args.append(torch.full(shape, 7.0))
        case "rope":
            angles = 3 * noise(shape[0], shape[2], (case.size or width) // 2)
            args += [angles.cos(), angles.sin()]
        case "attention":
            n_keys = case.size or shape[2]
            args += [noise(shape[0], case.kv_heads or shape[1], n_keys, width) for _ in "kv"]
            options["scale"] = options["scale"] or width**-0.5
            if options["slopes"]:
                options["slopes"] = 0.7 ** torch.arange(1, shape[1] + 1, dtype=torch.float32)
            if options["padding"]:
                options["padding"] = (
                    torch.arange(n_keys) < torch.tensor(options["padding"])[:, None]
                )
                for keys_or_values in args[1:]:
                    keys_or_values.masked_fill_(options["padding"][:, None, :, None], 0)
    if not case.optional:
        args[1 if case.op == "activation" else 2] = None
    if case.plant:
        argument, index, value = case.plant
        args[argument][index] = value
    dtypes = [case.source or dtype, *[dtype] * (len(args) - 1)]
    return [
        a.to(d) if isinstance(a, Tensor) else a for a, d in zip(args, dtypes, strict=True)
    ], options


def place_inputs(case: Case, args: list[Any], device: torch.device) -> dict[int, Guarded]:
    """The tensors among `args`, by position, on `device` and in the case's layout."""
    placed = {}
    for index, arg in enumerate(args):
        if isinstance(arg, Tensor):
            per_token = index < KERNEL_OPS[case.op].activations or case.op == "copy"
            follows = case.layout == "offset" or (index == 0 if case.layout == "far" else per_token)
            is_dst = case.op == "copy" and index == 1
            placed[index] = lay_out(arg, case.layout if follows else "dense", device, output=is_dst)
    return placed
