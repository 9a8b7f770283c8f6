"""Rotary position embedding of queries or keys."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import LONG, VIEWS, Case, Noise
from llmlab.kernels.contract.misreading import (
    HALVES,
    BoundOp,
    Clues,
    Misreading,
    fixed,
    position_offsets,
)
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import Precision, Truth
from llmlab.kernels.positions import frequencies_of, pairing_order, rotary_tables


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates the first `2 * cos.shape[-1]` dimensions of each head and passes the rest."""
    half = cos.shape[-1]
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        first, second = slice(0, half), slice(half, 2 * half)
    cos, sin = cos[:, None], sin[:, None]  # [batch, 1, tokens, half]
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, cos, sin = (arg[..., tokens, :].double() for arg in call.args)
    sums = (rope(x.abs(), cos.abs() + p.tiny / p.u, s, **call.options) for s in (sin, -sin))
    size = torch.maximum(*(each.abs() for each in sums))  # |x cos| + |y sin|
    return Truth(rope(x, cos, sin, **call.options), (p.chain - 2 * p.u) * size)


def _cases() -> Iterator[Case]:
    for style, options in (("half-split", {}), ("interleaved", {"interleaved": True})):
        yield Case("rope", f"{style}, one pair", (1, 1, 1, 2), options)
        for dim, rotated in ((6, 0), (64, 0), (64, 16), (11, 6)):
            name = f"{style}, {rotated or dim} of {dim}"
            yield Case("rope", name, (2, 3, 5, dim), options, size=rotated, quick=bool(rotated))
        for layout in VIEWS:
            yield Case("rope", f"{style}, {layout} view", (2, 3, 5, 16), options, layout)
        yield Case("rope", f"{style}, NaN", (2, 3, 5, 8), options, plant=(0, (1, 2, 3, 1), nan))
        yield Case("rope", f"{style}, thousands of tokens", (1, 2, LONG, 16), options, long=True)
    yield Case("rope", "many wide heads", (1, 130, 2, 264))
    yield Case("rope", "one token", (2, 3, 1, 16), layout="transposed")
    yield Case("rope", "offsets past 2^31", (3, 1, 2, 16), layout="far")
    yield Case("rope", "large values", (1, 2, 3, 16), spread=1000)
    yield Case("rope", "tiny values", (1, 2, 3, 16), spread=1e-3)
    yield Case("rope", "+inf", (1, 2, 3, 16), plant=(0, (0, 1, 2, 9), inf))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    batch, _, tokens, width = case.shape
    angles = 3 * noise(batch, tokens, (case.size or width) // 2)
    return [angles.cos(), angles.sin()]


def _tables(op: BoundOp) -> Sequence[Tensor]:
    """Where the cosines and sines depend on the length so far, each pass has its own."""
    assert op.rotary is not None
    positions, prompt = op.tokens.positions, op.tokens.prompt_length
    if op.rotary.threshold is None or prompt is None or prompt >= positions.shape[1]:
        return rotary_tables(op.rotary, positions)
    passes = [positions[:, :prompt], *positions[:, prompt:].split(1, 1)]
    tables = [rotary_tables(op.rotary, each) for each in passes]
    return [torch.cat(each, 1) for each in zip(*tables, strict=True)]


def _with_whole_ends(divisors: Sequence[float]) -> tuple[float, ...]:
    """YaRN slows a share of each frequency, which rises in a line. This ends that on pairs."""
    factor = max(divisors, default=1.0)
    blended = [pair for pair, divisor in enumerate(divisors) if 1 + 1e-6 < divisor < factor]
    if not blended or factor == inf:
        return ()
    first, last = blended[0] - 1, blended[-1] + 1
    shares = (min(max((pair - first) / (last - first), 0), 1) for pair in range(len(divisors)))
    return tuple(1 / (1 - share + share / factor) for share in shares)


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    rotary = op.rotary
    assert rotary is not None
    pairs = ["the two halves of each head", "neighbouring channels"]
    right, other = pairs[::-1] if op.options["interleaved"] else pairs
    words = f"it matches a rotation that pairs {other}, and the model pairs {right}"
    yield fixed("rope_pairing", words, op.with_options(interleaved=not op.options["interleaved"]))
    order = pairing_order(op.width, rotary.dims)
    yield fixed(
        "rope_pairing",
        "it matches a rotation of halves on weights that were permuted for neighbouring pairs",
        replace(op, before=lambda xs: [xs[0][..., order]], after=lambda x: x[..., order.argsort()]),
    )

    plain = replace(rotary, divisors=(), amplitude=1.0, threshold=None)
    bases = [10 ** (power / 3) for power in range(5, 23)]
    words = "it matches a rotary base of {}, and the config says {right}"
    for start in dict.fromkeys([rotary, plain]):
        yield Misreading(
            "rope_base",
            words if start is rotary else "it matches a rotary base of {} with no scaling",
            lambda base, start=start: replace(op, rotary=replace(start, base=base)),  # type: ignore[misc]
            bases,
            rotary.base,
            "log",
        )
    if plain != rotary:
        words = "it matches a rotation without the scaling that the config asks for"
        yield fixed("rope_scaling", words, replace(op, rotary=plain))
    yield Misreading(
        "rope_scaling",
        "it matches rotary positions divided by {}",
        lambda by: replace(op, rotary=replace(plain, divisors=(by,) * (rotary.dims // 2))),
        [2 ** (power / 2) for power in range(-4, 11)],
        1.0,
        "log",
    )
    if divisors_of_whole := _with_whole_ends(rotary.divisors):
        words = "it matches YaRN with the ends of its blend rounded to whole pairs (`truncate`)"
        changed = replace(op, rotary=replace(rotary, divisors=divisors_of_whole))
        yield fixed("rope_scaling", words, changed)
    exact = frequencies_of(rotary, 0)
    for dtype in HALVES:  # as `module.to(dtype)` does to transformers' buffer
        divisors = frequencies_of(plain, 0) / exact.to(dtype)
        changed = replace(op, rotary=replace(rotary, divisors=tuple(divisors.tolist())))
        words = f"it matches rotary frequencies that were rounded to {dtype_name(dtype)}"
        yield fixed("rope_precision", words, changed)
        words = f"it matches positions that were rounded to {dtype_name(dtype)}"
        yield fixed("rope_precision", words, op.moved(partial(Tensor.to, dtype=dtype)))
    yield fixed("rope_missing", "it matches no rotation at all", op.moved(lambda at: at * 0))
    yield fixed("rope_sign", "it matches a rotation the other way round", op.moved(Tensor.neg))
    sizes = {op.width, op.width // 4 * 2, op.width // 8 * 2} - {0, rotary.dims}
    yield Misreading(
        "rope_dims",
        "it matches a rotation of {} channels of each head, and the config says {right}",
        lambda dims: replace(op, rotary=replace(plain, dims=int(dims))),
        sorted(sizes),
        rotary.dims,
    )
    yield from position_offsets(op, clues)


OP = Op(
    name="rope",
    arguments={"x": "activation", "cos": "table", "sin": "table"},
    options={"interleaved": False},
    definition=rope,
    scratch=lambda extent: 2 * extent.itemsize * extent.cells,
    rule=_rule,
    cases=tuple(_cases()),
    timed_cases=(Case("rope", "32 × 4096 × 128", (1, 32, 4096, 128), layout="transposed"),),
    example=_example,
    tolerances=(1e-6, 2e-3, 1.6e-2),
    tables=_tables,
    misreadings=_misreadings,
)
