"""A matrix product with a weight, and an optional bias."""

from collections.abc import Callable, Iterator
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import at_least_float32
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, Noise, by_row, nan_in_second_argument
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, dropped_bias
from llmlab.kernels.contract.op import WIDE, Extent, Op
from llmlab.kernels.contract.rounding import Precision, Truth
from llmlab.kernels.formats.examples import FORMATS
from llmlab.kernels.formats.packed import TILE, Weight, rows_of

_JUDGED_TILE = 2**17  # the same, in float64


def product_dtype(x: Tensor) -> torch.dtype:
    """On a CPU, half-precision products are slow. Widen and round, which is what a GPU does."""
    return at_least_float32(x.dtype) if x.device.type == "cpu" else x.dtype


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """A packed weight is widened a tile at a time, as is one of half precision on a CPU."""
    dtype = product_dtype(x)
    if isinstance(weight, Tensor) and weight.dtype == dtype:
        return functional.linear(x, weight, bias)
    wide = x.to(dtype)
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    rows = max(1, TILE // weight.shape[1])
    for start in range(0, weight.shape[0], rows):
        tile = slice(start, start + rows)
        tile_bias = None if bias is None else bias[tile].to(dtype)
        out[..., tile] = functional.linear(wide, rows_of(weight, tile).to(dtype), tile_bias)
    return out


def _scratch(extent: Extent) -> int:
    """The widened input, one tile of the weight, and that tile's product."""
    features, width = extent.shapes[1]
    rows = min(features, max(1, TILE // width))
    return WIDE * (extent.cells + rows * (width + extent.cells // width))


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, weight, bias = call.args
    x = x[..., tokens, :].double()
    squares = x.square()
    value = x.new_empty((*x.shape[:-1], len(weight)))
    terms = torch.empty_like(value)
    rows = max(1, _JUDGED_TILE // weight.shape[1])
    for start in range(0, len(weight), rows):
        tile = rows_of(weight, slice(start, start + rows)).to(torch.float64, copy=True)
        value[..., start : start + rows] = x @ tile.T
        terms[..., start : start + rows] = squares @ tile.square_().T
    size = terms.sqrt_() + value.abs()
    if bias is not None:
        value, size = value + bias.double(), size + bias.double().abs()
    underflow = p.tiny * squares.sum(-1, keepdim=True).sqrt()  # of the weights
    return Truth(value, p.of_sum(weight.shape[1]) * size + underflow)


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    features, width = case.size or 19, case.shape[-1]
    weight, bias = noise(features, width) / width**0.5, case.spread * noise(features)
    return [weight, bias if case.optional else None]


def packed_cases(op: str) -> Iterator[Case]:
    """For the kernels that take a format."""
    for name, format in FORMATS.items():
        case, width = partial(Case, op, format=format), max(format.block, 32)
        yield case(f"{name}, one token", (1, 1, 5 * width), size=131, quick=True)
        yield case(f"{name}, one block", (2, 3, width), optional=False)
        yield case(f"{name}, many tokens", (1, 67, 3 * width), size=37)
        yield case(f"{name}, rows view", (2, 3, 2 * width), layout="rows")
        yield case(f"{name}, one huge channel", (2, 3, 2 * width), plant=(0, (0, 1, 5), 5000))
        yield case(f"{name}, NaN", (2, 3, 2 * width), plant=(0, (1, 1, 39), nan))


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    weight, words = op.constants["weight"], "it matches the weight transposed"
    yield from dropped_bias(op)
    flips = {words: lambda: weight.T}
    if len(weight) != weight.shape[1]:
        flips = {
            f"{words} after it is reshaped": lambda: weight.view(weight.shape[::-1]).T,
            f"{words} before it is reshaped": lambda: weight.T.reshape(weight.shape),
        }
    for clause, flip in flips.items():  # the copy is made only if the misreading is tried
        yield Misreading("weight_transposed", clause, partial(_with_weight, op, flip))


def _with_weight(op: BoundOp, make: Callable[[], Tensor], _: float) -> BoundOp:
    return op.with_constants(weight=make())


OP = Op(
    name="linear",
    arguments={"x": "activation", "weight": "weight", "bias": "weight"},
    packable=True,
    definition=linear,
    output_shape=lambda shapes: (*shapes[0][:-1], shapes[1][0]),
    scratch=_scratch,
    rule=_rule,
    cases=(
        *by_row("linear"),
        Case("linear", "no bias", (2, 3, 40), optional=False),
        nan_in_second_argument("linear", (2, 7)),
        Case("linear", "many features", (1, 2, 64), size=515),
        Case("linear", "a vocabulary of features", (1, 2, 16), size=70_001, long=True),
        *packed_cases("linear"),
    ),
    example=_example,
    tolerances=(1e-5, 1.5e-3, 1.2e-2),
    misreadings=_misreadings,
)
