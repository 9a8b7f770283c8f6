"""Dequantises bitsandbytes' layers from their stored codes, without running its kernels."""

from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.engines.transformers.adapters import Unreadable


def format_of(layer: Any) -> str | None:
    """`"NF4"`, `"FP4"` or `"int8"`; `None` for any other layer."""
    weight: Any = getattr(layer, "_parameters", {}).get("weight")
    if state := getattr(weight, "quant_state", None):
        return str(state.quant_type).upper()
    return "int8" if hasattr(weight, "SCB") and weight.dtype == torch.int8 else None


def compute_dtype(layer: Any) -> torch.dtype | None:
    """What a 4-bit layer casts its input and its dequantised weight to."""
    state = getattr(layer.weight, "quant_state", None)
    if getattr(state, "packing_format_for_cpu", False):
        return torch.bfloat16
    return getattr(layer, "compute_dtype", None)


def input_rounding(layer: Any) -> str | None:
    """An 8-bit layer rounds each token's input too, apart from the outliers past its threshold."""
    if format_of(layer) != "int8":
        return None
    return "int8_row_below_6" if 0 < layer.state.threshold <= 6 else "int8_row"


def dequantised(layer: Any) -> Tensor:
    """`[out, in]` in float32 on the CPU."""
    weight = layer.weight
    if weight.is_meta:
        raise Unreadable
    codes: Tensor = weight.data.cpu()
    if format_of(layer) == "int8":  # the scales move to the layer's state at its first call
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        return codes.float() * (_plain(scales)[:, None] / 127)
    state, pairs = weight.quant_state, codes.view(torch.uint8)
    scales = _plain(state.absmax)
    if state.nested:
        inner = state.state2
        scales = _scaled(_plain(inner.code)[scales.long()], _plain(inner.absmax), inner.blocksize)
        scales += _plain(state.offset)
    if getattr(state, "packing_format_for_cpu", False):
        nibbles, scales = _from_tiles(pairs, *state.shape), scales.T.flatten()
    else:
        nibbles = torch.stack([pairs.flatten() >> 4, pairs.flatten() & 15], -1)
    values = _plain(state.code)[nibbles.flatten()[: state.shape.numel()].int()]
    return _scaled(values, scales, state.blocksize).view(state.shape)


def _from_tiles(pairs: Tensor, rows: int, columns: int) -> Tensor:
    """On a CPU with AVX512-BF16, codes are repacked in tiles of 32 rows by 2 columns."""
    tiles = torch.cat([pairs.view(-1, 32) & 15, pairs.view(-1, 32) >> 4], -1)
    return tiles.view(rows // 32, columns // 2, 32, 2).transpose(1, 2)


def _scaled(values: Tensor, scales: Tensor, block: int) -> Tensor:
    return values * scales.repeat_interleave(block)[: len(values)]


def _plain(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float32)
