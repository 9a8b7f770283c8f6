"""The gated delta rule, the recurrent mixer of Qwen3.5. `kernels/scans.py` has the recurrence."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import at_least_float32
from llmlab.kernels import scans
from llmlab.kernels.contract import recurrence
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import VIEWS, Case, Noise
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed
from llmlab.kernels.contract.op import Extent, Op
from llmlab.kernels.contract.rounding import Precision, Truth


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    next_state: Tensor | None,
) -> Tensor:
    """`q` and `k` are already normalised and scaled. `decay` is a logarithm."""
    return recurrence.keeping(_both(q, k, v, decay, beta, state), next_state)


def _both(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    found = scans.run(scans.Scan.of(q, k, v, decay, beta, at_least_float32(q.dtype)), state)
    return found.output.to(q.dtype), found.state


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    q, k, v, decay, beta, state = recurrence.in_float64(call)
    scan = scans.Scan.of(q, k, v, decay, beta, torch.float64)
    return recurrence.asked_for(call, tokens, *scans.truths(scan, state, p))


def _scratch(extent: Extent) -> int:
    batch, heads, tokens, d_value = extent.shapes[2]
    return scans.scratch(batch, heads, tokens, extent.shapes[0][-1], d_value)


def _cases() -> Iterator[Case]:
    """`kv_heads` is the number of value heads, and `size` their width."""
    case = partial(Case, "delta_rule", spread=0.25)
    yield case("one element", (1, 1, 1, 1))
    yield case("prompt", (2, 3, 7, 16))
    yield case("decoding", (2, 2, 1, 16), kv_heads=6, size=24, quick=True)
    yield case("decoding, head size 128", (1, 1, 1, 128), kv_heads=2)
    yield case("shared key heads", (2, 2, 9, 16), kv_heads=4, size=24, quick=True)
    yield case("odd head sizes", (1, 2, 5, 21), size=11)
    yield case("past two chunks", (1, 2, 150, 16))
    yield case("from an empty state", (2, 2, 70, 16), optional=False)
    yield case("a decay that forgets all", (1, 2, 9, 16), plant=(3, (0, 4, 1), -200))
    for layout in VIEWS:
        yield case(f"{layout} view", (2, 2, 5, 16), layout=layout)
    yield case("thousands of tokens", (1, 2, 2_100, 16), long=True)
    yield case("NaN key", (2, 2, 9, 16), plant=(1, (1, 0, 4, 3), nan))
    yield case("+inf value", (2, 2, 9, 16), plant=(2, (0, 1, 4, 3), inf))
    yield case("NaN in the state", (2, 2, 1, 16), plant=(5, (0, 1, 4, 3), nan))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    batch, key_heads, tokens, d_key = case.shape
    heads, d_value = case.kv_heads or key_heads, case.size or d_key
    k, v = functional.normalize(noise(*case.shape), dim=-1), noise(batch, heads, tokens, d_value)
    rates = 0.01 * 30 ** (torch.arange(heads) % 2)  # every other head remembers past a chunk
    decay, beta = -rates * noise(batch, tokens, heads).abs(), noise(batch, tokens, heads).sigmoid()
    state = noise(batch, heads, d_key, d_value) * case.optional
    return [k, v, decay, beta, state, torch.full_like(state, 7.0)]


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    def tiled(xs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [*(x.repeat(1, xs[2].shape[1] // x.shape[1], 1, 1) for x in xs[:2]), *xs[2:]]

    words = "it matches key heads that are tiled (0, 1, 0, 1), and not repeated (0, 0, 1, 1)"
    yield fixed("kv_head_order", words, replace(op, before=tiled))
    forever = replace(op, before=lambda xs: [*xs[:3], torch.zeros_like(xs[3]), *xs[4:]])
    yield fixed("decay", "it matches a state that never decays", forever)


OP = Op(
    name="delta_rule",
    arguments={
        **dict.fromkeys(("q", "k", "v", "decay", "beta"), "activation"),
        "state": "carried",
        "next_state": "next",
    },
    wide_arguments=("decay",),
    definition=delta_rule,
    output_shape=lambda shapes: shapes[2],
    state_shape=lambda shapes: (*shapes[2][:2], shapes[0][-1], shapes[2][-1]),
    scratch=_scratch,
    rule=_rule,
    partly=partial(recurrence.run_whole, _both),
    cases=tuple(_cases()),
    example=_example,
    tolerances=(2e-5, 6e-3, 4.8e-2),
    non_finite="head",
    misreadings=_misreadings,
)
