"""The `int8` backend, which rounds a product's input to eight bits as llama.cpp does on a CPU.

That changes the result by far more than float rounding, so "auto" never takes it. Where llama.cpp
does not round, as for a dense weight or one in FP8, this backend computes as `numba` does.
"""

import torch
from torch import Tensor

from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Format, Packed, Weight
from llmlab.kernels.numba import backend, encoders, machine
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import ANY_FORMAT, INT8, built_in


def rounded_input(x: Tensor, format: Format) -> Tensor:
    """The values that are multiplied by a weight in this format. If rounded, they are float32.

    The K and I types, whose blocks have 256 values, meet Q8_K, which has a float32 scale for each
    256. GGUF's other types meet Q8_0, which has a float16 scale for each 32. A block whose scale is
    not finite becomes NaN.
    """
    if not isinstance(format, Blocks):
        return x
    blocks = torch.unflatten(x.float(), -1, (-1, 256 if format.block == 256 else 32))
    largest = blocks.abs().amax(-1, keepdim=True)
    top = torch.full_like(largest, 127)  # PyTorch divides less exactly if one side is a number
    factor = top / largest
    scale = factor.reciprocal() if format.block == 256 else (largest / top).half().float()
    codes = (blocks * factor.where(factor.isfinite(), 0)).round()
    return (codes * scale.where(scale.isfinite(), torch.nan)).flatten(-2)


@built_in("linear", INT8, machine.unavailable, [ANY_FORMAT], rounded_input)
def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if not isinstance(weight, Packed) or not isinstance(weight.format, Blocks):
        return backend.linear(x, weight, bias)
    if encoders.reads(weight):
        return machine.run(encoders.linear(x, weight, bias, int8=True), x.dtype)
    return OPS["linear"].definition(rounded_input(x, weight.format), weight, bias).to(x.dtype)


@built_in("expert_linear", INT8, machine.unavailable, [ANY_FORMAT], rounded_input)
def expert_linear(x: Tensor, chosen: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if not isinstance(weight, Packed) or not isinstance(weight.format, Blocks):
        return backend.expert_linear(x, chosen, weight, bias)
    backend.expert_numbers(chosen, len(weight))
    if encoders.reads(weight):
        return machine.run(encoders.expert_linear(x, chosen, weight, bias, int8=True), x.dtype)
    rounded = rounded_input(x, weight.format)
    return OPS["expert_linear"].definition(rounded, chosen, weight, bias).to(x.dtype)
