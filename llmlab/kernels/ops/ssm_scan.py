"""Mamba-2's scan. `kernels/scans.py` has the recurrence, with `c` as query and `b` as key."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.kernels import scans
from llmlab.kernels.contract import recurrence
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import VIEWS, Case, Noise
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed
from llmlab.kernels.contract.op import Extent, Op
from llmlab.kernels.contract.rounding import Precision, Truth


def ssm_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    decay: Tensor,
    skip: Tensor,
    state: Tensor | None,
    next_state: Tensor | None,
) -> Tensor:
    """The state is `[batch, heads, d_state, d_head]`. `skip` is Mamba's D, one for each head."""
    return recurrence.keeping(_both(x, b, c, dt, decay, skip, state), next_state)


def _scan(x: Tensor, b: Tensor, c: Tensor, dt: Tensor, decay: Tensor) -> scans.Scan:
    dtype = at_least_float32(x.dtype)
    return scans.Scan.of(c, b, x.to(dtype) * scans.by_head(dt), decay, None, dtype)


def _both(
    x: Tensor, b: Tensor, c: Tensor, dt: Tensor, decay: Tensor, skip: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    found = scans.run(_scan(x, b, c, dt, decay), state)
    return (found.output + skip[:, None, None] * x).to(x.dtype), found.state


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, b, c, dt, decay, skip, state = recurrence.in_float64(call)
    read, after = scans.truths(_scan(x, b, c, dt, decay), state, p)
    skipped = skip[:, None, None] * x
    output = Truth(read.value + skipped, read.slack + p.chain * skipped.abs())
    return recurrence.asked_for(call, tokens, output, after)


def _scratch(extent: Extent) -> int:
    batch, heads, tokens, d_head = extent.shapes[0]
    return scans.scratch(batch, heads, tokens, extent.shapes[1][-1], d_head)


def _cases() -> Iterator[Case]:
    """`kv_heads` is the number of groups, and `size` the state's size."""
    case = partial(Case, "ssm_scan")
    yield case("one element", (1, 1, 1, 1))
    yield case("prompt", (2, 3, 7, 16))
    yield case("decoding", (2, 6, 1, 16), kv_heads=2, size=24, quick=True)
    yield case("decoding, state size 128", (1, 2, 1, 64), kv_heads=1, size=128)
    yield case("groups", (2, 4, 9, 16), kv_heads=2, size=24, quick=True)
    yield case("odd sizes", (1, 2, 5, 21), size=11)
    yield case("past a chunk of 256", (1, 2, 300, 16))
    yield case("from an empty state", (2, 2, 70, 16), optional=False)
    yield case("a decay that forgets all", (1, 2, 9, 16), plant=(4, (0, 4, 1), -200))
    for layout in VIEWS:
        yield case(f"{layout} view", (2, 2, 5, 16), layout=layout)
    yield case("thousands of tokens", (1, 2, 2_100, 16), long=True)
    yield case("NaN in b", (2, 2, 9, 16), plant=(1, (1, 0, 4, 3), nan))
    yield case("+inf", (2, 2, 9, 16), plant=(0, (0, 1, 4, 3), inf))
    yield case("NaN in the state", (2, 2, 1, 16), plant=(6, (0, 1, 4, 3), nan))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    batch, heads, tokens, d_head = case.shape
    d_state = case.size or d_head
    b, c = (noise(batch, case.kv_heads or heads, tokens, d_state) / d_state**0.25 for _ in "bc")
    dt = noise(batch, tokens, heads).abs()
    rates = 0.01 * 30 ** (torch.arange(heads) % 2)  # every other head remembers past a chunk
    state = noise(batch, heads, d_state, d_head) * case.optional
    return [b, c, dt, -rates * dt, noise(heads), state, torch.full_like(state, 7.0)]


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    def tiled(xs: Sequence[Tensor]) -> Sequence[Tensor]:
        heads = xs[0].shape[1]
        return [xs[0], *(x.repeat(1, heads // x.shape[1], 1, 1) for x in xs[1:3]), *xs[3:]]

    words = "it matches groups that are tiled (0, 1, 0, 1), and not repeated (0, 0, 1, 1)"
    yield fixed("kv_head_order", words, replace(op, before=tiled))
    without = op.with_constants(skip=torch.zeros_like(op.constants["skip"]))
    yield fixed("bias_dropped", "it matches the scan without its skip term D", without)
    forever = replace(op, before=lambda xs: [*xs[:4], torch.zeros_like(xs[4]), *xs[5:]])
    yield fixed("decay", "it matches a state that never decays", forever)


OP = Op(
    name="ssm_scan",
    arguments={
        **dict.fromkeys(("x", "b", "c", "dt", "decay"), "activation"),
        "skip": "weight",
        "state": "carried",
        "next_state": "next",
    },
    wide_arguments=("dt", "decay", "skip"),
    definition=ssm_scan,
    state_shape=lambda shapes: (*shapes[0][:2], shapes[1][-1], shapes[0][-1]),
    scratch=_scratch,
    rule=_rule,
    partly=partial(recurrence.run_whole, _both),
    cases=tuple(_cases()),
    example=_example,
    tolerances=(5e-5, 6e-3, 4.8e-2),
    non_finite="head",
    misreadings=_misreadings,
)
