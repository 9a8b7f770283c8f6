"""A causal convolution of each channel over the last few tokens, whose inputs are its state."""

from collections.abc import Iterator
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import at_least_float32
from llmlab.kernels.contract import recurrence
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, Noise, by_row
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, dropped_bias, fixed
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import Precision, Truth


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    next_state: Tensor | None,
    *,
    silu: bool = False,
) -> Tensor:
    """`weight` is `[channels, taps]`, the state `[batch, 1, taps - 1, channels]`, oldest first."""
    return recurrence.keeping(_both(x, weight, bias, state, silu=silu), next_state)


def _both(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, *, silu: bool = False
) -> tuple[Tensor, Tensor]:
    (batch, tokens, channels), taps = x.shape, weight.shape[1]
    wide = x.to(at_least_float32(x.dtype))
    before = wide.new_zeros((batch, taps - 1, channels)) if state is None else state[:, 0]
    inputs, by_tap = torch.cat([before, wide], 1), weight.T.to(wide.dtype).contiguous()
    total = inputs[:, :tokens] * by_tap[0]
    for tap in range(1, taps):
        total.addcmul_(inputs[:, tap : tap + tokens], by_tap[tap])
    out = (total if bias is None else total + bias).to(x.dtype)
    return functional.silu(out) if silu else out, inputs[:, None, tokens:]


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    args = recurrence.in_float64(call)
    value, state = _both(*args, **call.options)
    x, weight = args[0].abs(), args[1].abs()
    bias, before = (None if arg is None else arg.abs() for arg in args[2:])
    size, _ = _both(x, weight + p.tiny / p.u, bias, before)  # SiLU's slope is at most 1.1
    output = Truth(value, p.chain * (size + value.abs()))
    return recurrence.asked_for(call, tokens, output, Truth(state, 2 * p.u * state.abs()))


def _cases() -> Iterator[Case]:
    """`size` is the number of taps."""
    yield from by_row("conv")
    yield Case("conv", "silu", (2, 7, 40), {"silu": True}, quick=True)
    yield Case("conv", "silu, decoding", (2, 1, 40), {"silu": True}, optional=False)
    yield Case("conv", "fewer tokens than taps", (2, 2, 40))
    yield Case("conv", "three taps", (2, 5, 33), size=3, optional=False)
    yield Case("conv", "NaN in the state", (2, 5, 40), plant=(3, (1, 0, 2, 7), nan))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    (batch, _, channels), taps = case.shape, case.size or 4
    state = case.spread * noise(batch, 1, taps - 1, channels)
    bias = case.spread * noise(channels) if case.optional else None
    return [noise(channels, taps) / 2, bias, state, torch.full_like(state, 7.0)]


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    yield from dropped_bias(op)
    flipped = op.with_constants(weight=op.constants["weight"].flip(1))
    yield fixed("conv_reversed", "it matches the convolution's taps in reverse order", flipped)
    silu = op.options.get("silu", False)
    words = f"it matches the convolution {'without its' if silu else 'with a'} SiLU"
    yield fixed("activation", words, op.with_options(silu=not silu))


OP = Op(
    name="conv",
    arguments={
        "x": "activation",
        "weight": "weight",
        "bias": "weight",
        "state": "carried",
        "next_state": "next",
    },
    options={"silu": False},
    definition=conv,
    state_shape=lambda shapes: (shapes[0][0], 1, shapes[1][1] - 1, shapes[1][0]),
    scratch=lambda extent: WIDE * (5 * extent.cells + 4 * torch.Size(extent.shapes[1]).numel()),
    rule=_rule,
    partly=partial(recurrence.run_whole, _both),
    cases=tuple(_cases()),
    example=_example,
    tolerances=(1e-5, 3e-3, 2.4e-2),
    misreadings=_misreadings,
)
