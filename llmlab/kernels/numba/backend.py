"""The `numba` backend. Each op is one instruction, except long products, which go to the BLAS."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from llmlab.kernels import sdpa
from llmlab.kernels.formats.packed import TILE, Packed, Weight
from llmlab.kernels.heap import empty
from llmlab.kernels.numba import encoders, instructions, machine
from llmlab.kernels.numba.instructions import BadArgumentError
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import ANY_FORMAT, built_in

_MOST_QUERIES = 16

_buffers = threading.local()


def _as_kernel(encode: Callable[..., instructions.Instruction]) -> Callable[..., Tensor]:
    @wraps(encode)
    def kernel(*args: Any, **options: Any) -> Tensor:
        return _run(encode(*args, **options))

    return kernel


def _run(instruction: instructions.Instruction) -> Tensor:
    return machine.run(instruction, instruction.first_input.dtype)


for _op in (
    *("rms_norm", "layer_norm", "rope", "activation", "add", "normalize", "gated_norm"),
    *("clamped_swiglu", "sigmoid", "multiply", "gain", "top_k", "expert_sum"),
    *("conv", "time_step", "decay", "delta_rule", "ssm_scan"),
):
    built_in(_op, "numba", machine.unavailable)(_as_kernel(encoders.ENCODERS[_op]))


@built_in("linear", "numba", machine.unavailable, [ANY_FORMAT])
def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Packed):
        return _packed_linear(x, weight, bias)
    (features, width), dtype = weight.shape, x.dtype
    if x.numel() <= machine.native_rows() * x.shape[-1]:
        return machine.run(encoders.linear(x, weight, bias), dtype)
    if dtype == torch.float32 or weight.dtype != dtype:
        return functional.linear(x, weight, bias)

    wide, out = (
        _cast(x, torch.float32).view(-1, x.shape[-1]),
        empty((*x.shape[:-1], features), dtype),
    )
    step = max(1, TILE // width)
    for start in range(0, features, step):
        part = weight[start : start + step]
        tile = machine.run(instructions.convert(part, _buffer(part.shape)), dtype)
        tile_bias = None if bias is None else bias[start : start + step].float()
        product = functional.linear(wide, tile, tile_bias)
        machine.run(
            instructions.convert(product, out.view(-1, features)[:, start : start + step]), dtype
        )
    return out


def _packed_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """A long prompt goes to the BLAS a tile at a time, as does a format without native code."""
    features, width = len(weight), x.shape[-1]
    native = encoders.reads(weight)
    if native and x.numel() <= machine.native_rows() * width:
        return _run(encoders.linear(x, weight, bias))
    encoders.check_packed(weight, x.dtype, (features, width))
    if not native:
        return OPS["linear"].definition(x, weight, bias)
    wide, out = _cast(x, torch.float32), empty((*x.shape[:-1], features), x.dtype)
    step = max(1, TILE // width)
    for start in range(0, features, step):
        room = _buffer(torch.Size((min(step, features - start), width)))
        tile = machine.run(encoders.widen_rows(weight, start, room), torch.float32)
        tile_bias = None if bias is None else bias[start : start + step].float()
        out[..., start : start + step] = functional.linear(wide, tile, tile_bias)
    return out


@built_in("head_linear", "numba", machine.unavailable)
def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) * x.shape[2] > machine.native_rows():
        return OPS["head_linear"].definition(x, weight)
    return _run(encoders.head_linear(x, weight))


@built_in("router_linear", "numba", machine.unavailable)
def router_linear(x: Tensor, weight: Tensor) -> Tensor:
    if x.numel() > machine.NATIVE_ROWS * x.shape[-1]:
        return linear(_cast(x, torch.float32), weight, None)
    return _run(encoders.router_linear(x, weight))


@built_in("router", "numba", machine.unavailable)
def router(logits: Tensor, chosen: Tensor, expert_scales: Tensor | None, **options: Any) -> Tensor:
    instruction = encoders.router(logits, chosen, expert_scales, **options)
    expert_numbers(chosen, logits.shape[-1])
    return _run(instruction)


@built_in("expert_linear", "numba", machine.unavailable, [ANY_FORMAT])
def expert_linear(x: Tensor, chosen: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Each expert's rows get the bits that `linear` gives them, whichever others are stacked."""
    if not encoders.reads(weight):
        expert_numbers(chosen, len(weight))
        return OPS["expert_linear"].definition(x, chosen, weight, bias)
    most_rows = machine.native_rows()
    instruction = encoders.expert_linear(x, chosen, weight, bias, most_rows)
    counts = np.bincount(expert_numbers(chosen, len(weight)))
    out = _run(instruction)
    for expert in np.flatnonzero(counts > most_rows).tolist():
        cells = (chosen.mT == expert).nonzero(as_tuple=True)
        own = weight[expert]
        if isinstance(own, Tensor) and own.itemsize == 4 and own.data_ptr() % 64:
            own = own.clone()  # the BLAS's bits depend on alignment
        inputs = instruction.first_input[cells]
        out[cells] = linear(inputs, own, None if bias is None else bias[expert])
    return out


def expert_numbers(chosen: Tensor, n_experts: int) -> npt.NDArray[np.int64]:
    numbers = chosen.detach().numpy().ravel()
    valid = (numbers >= 0) & (numbers < n_experts) & (numbers == np.floor(numbers))
    if not valid.all():
        raise BadArgumentError(
            f"chosen has the value {numbers[~valid][0]:g}, where the experts are 0 to "
            f"{n_experts - 1}."
        )
    return numbers.astype(np.int64)


@built_in("attention", "numba", machine.unavailable)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if q.shape[2] > _MOST_QUERIES and softcap is None:
        wide = (_cast(x, torch.float32) for x in (q, k, v))
        return _cast(sdpa.attention(*wide, sinks=sinks, **options), q.dtype)
    return _run(encoders.attention(q, k, v, softcap=softcap, sinks=sinks, **options))


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """From half precision to float32, or back."""
    if x.dtype == dtype:
        return x
    half = dtype if x.dtype == torch.float32 else x.dtype
    return machine.run(instructions.convert(x, empty(x.shape, dtype)), half)


def _buffer(shape: torch.Size) -> Tensor:
    """This thread's float32 tile, which stays in the CPU's cache from one product to the next."""
    tile = getattr(_buffers, "tile", None)
    if tile is None or len(tile) < shape.numel():
        with torch.inference_mode(False):
            tile = torch.empty(max(TILE, shape.numel()), dtype=torch.float32, device="cpu")
        _buffers.tile = tile
    return tile[: shape.numel()].view(shape)
