"""A matrix product with the weight of each expert that a token chose. It reads no other expert."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import VIEWS, Case, Noise
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, dropped_bias, fixed
from llmlab.kernels.contract.op import WIDE, Extent, Op
from llmlab.kernels.contract.rounding import Precision, Truth
from llmlab.kernels.formats.packed import Weight
from llmlab.kernels.ops import linear

_Cells = tuple[Tensor, ...]  # indices of rows, of places among the k, and of tokens


def expert_linear(x: Tensor, chosen: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """`weight` is `[experts, features, n]`, and the result `[batch, k, tokens, features]`.

    `x` is `[batch, tokens, n]`, or `[batch, k, tokens, n]` with an input for each choice.
    """
    out = x.new_empty(OP.shape_for((x, chosen, weight, bias)))
    for expert, cells in _by_expert(chosen):
        own_bias = None if bias is None else bias[expert]
        out[cells] = linear.linear(_inputs(x, cells), _aligned(weight[expert]), own_bias)
    return out


def _aligned(weight: Weight) -> Weight:
    """The BLAS's bits depend on alignment. A matrix that is widened first does not reach it."""
    if not isinstance(weight, Tensor) or weight.device.type != "cpu" or weight.itemsize == 2:
        return weight
    return weight.clone() if weight.data_ptr() % 64 else weight


def _by_expert(chosen: Tensor) -> Iterator[tuple[int, _Cells]]:
    """Each expert that was chosen, and where."""
    numbers = chosen.mT.flatten().long()
    order, (_, tokens, k) = numbers.argsort(stable=True), chosen.shape
    cells, start = torch.stack([order // (k * tokens), order // tokens % k, order % tokens]), 0
    for expert, count in enumerate(numbers.bincount().tolist()):
        if count:
            yield expert, cells[:, start : start + count].unbind()
        start += count


def _inputs(x: Tensor, cells: _Cells) -> Tensor:
    return x[cells] if x.ndim == 4 else x[cells[0], cells[2]]


def _scratch(extent: Extent) -> int:
    """As if every token chose one expert."""
    (batch, tokens, k), (_, features, n) = extent.shapes[1:3]
    one = extent._replace(shapes=[(batch * tokens, n), (features, n)])
    gathered = extent.itemsize * batch * tokens * (n + features)
    return linear.OP.scratch(one) + gathered + WIDE * (features * n + 24 * batch * tokens * k)


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    (x, chosen), (weight, bias) = (arg[..., tokens, :] for arg in call.args[:2]), call.args[2:]
    value = x.new_empty(OP.shape_for((x, chosen, weight, bias)), dtype=torch.float64)
    slack = torch.empty_like(value)
    for expert, cells in _by_expert(chosen):
        args = _inputs(x, cells), weight[expert], None if bias is None else bias[expert]
        value[cells], slack[cells] = linear.OP.rule(replace(call, args=args), slice(None), p)[:2]
    return Truth(value, slack)


def _cases() -> Iterator[Case]:
    """`kv_heads` is the number of experts, of which nobody chooses the last."""
    case = partial(Case, "expert_linear")
    yield case("one element", (1, 1, 1, 1), kv_heads=2)
    for width in (7, 64, 769):
        yield case(f"width {width}", (2, 5, width), quick=width == 64)
    yield case("one token", (1, 1, 96), size=67)
    yield case("an input for each choice", (2, 3, 5, 40), quick=True)
    yield case("an input for each choice, one token", (2, 8, 1, 33), kv_heads=33)
    yield case("no bias", (2, 5, 40), optional=False)
    yield case("hundreds of experts", (1, 40, 16), kv_heads=300)
    yield case("many tokens for one expert", (1, 1, 150, 24), kv_heads=2)
    yield case("thousands of tokens", (1, 4_200, 16), long=True)
    for layout in VIEWS:
        yield case(f"{layout} view", (2, 3, 5, 16), layout=layout)
    yield case("large values", (2, 3, 72), spread=1000)
    yield case("NaN", (2, 3, 40), plant=(0, (1, 1, 39), nan))
    yield case("+inf", (2, 3, 5, 40), plant=(0, (0, 2, 3, 1), inf))
    yield case("NaN in an expert", (2, 9, 40), plant=(2, (1, 2, 7), nan))
    yield case("NaN in an expert that nobody chose", (2, 9, 40), plant=(2, -1, nan))
    yield from linear.packed_cases("expert_linear")


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    batch, *slots, tokens, width = case.shape
    experts, features = case.kv_heads or 8, case.size or 19
    k = slots[0] if slots else case.choices or 3
    chosen = noise(batch, tokens, max(k, experts - 1)).argsort(-1)[..., :k].float()
    bias = case.spread * noise(experts, features) if case.optional else None
    return [chosen, noise(experts, features, width) / width**0.5, bias]


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    weight = op.constants["weight"]
    yield from dropped_bias(op)
    experts, features, n = weight.shape
    yield Misreading(
        "weight_transposed",
        "it matches each expert's weight transposed",
        lambda _: op.with_constants(weight=weight.reshape(experts, n, features).mT),
    )
    for shift, words in ((1, "next"), (-1, "one before")):
        moved = replace(op, before=lambda xs, by=shift: [xs[0], (xs[1] + by) % experts])  # type: ignore[misc]
        yield fixed("expert_order", f"it matches each expert's place taken by the {words}", moved)


OP: Op = Op(
    name="expert_linear",
    arguments={"x": "activation", "chosen": "activation", "weight": "weight", "bias": "weight"},
    wide_arguments=("chosen",),
    packable=True,
    definition=expert_linear,
    output_shape=lambda shapes: (shapes[1][0], shapes[1][2], shapes[1][1], shapes[2][1]),
    scratch=_scratch,
    rule=_rule,
    cases=tuple(_cases()),
    example=_example,
    tolerances=linear.OP.tolerances,
    misreadings=_misreadings,
)
