"""Misreadings of rotary and learned positions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.replaying.clues import pairing_order
from llmlab.inspect.replaying.misreadings.common import HALVES, Clues, Misreading, fixed
from llmlab.inspect.replaying.operation import Operation
from llmlab.models.architecture.positions import frequencies_of


def of_rope(op: Operation, clues: Clues) -> Iterator[Misreading]:
    rotary = op.rotary
    assert rotary is not None
    pairs = ["the two halves of each head", "neighbouring channels"]
    right, other = pairs[::-1] if op.options["interleaved"] else pairs
    words = f"it matches a rotation that pairs {other}, and the model pairs {right}"
    yield fixed("rope_pairing", words, op.with_options(interleaved=not op.options["interleaved"]))
    order = pairing_order(op.site.width, rotary.dims)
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
    exact = frequencies_of(rotary, 0)
    for dtype in HALVES:  # as `module.to(dtype)` does to transformers' buffer
        divisors = frequencies_of(plain, 0) / exact.to(dtype)
        changed = replace(op, rotary=replace(rotary, divisors=tuple(divisors.tolist())))
        words = f"it matches rotary frequencies that were rounded to {dtype_name(dtype)}"
        yield fixed("rope_precision", words, changed)
        words = f"it matches positions that were rounded to {dtype_name(dtype)}"
        yield fixed("rope_precision", words, _moved(op, partial(Tensor.to, dtype=dtype)))
    yield fixed("rope_missing", "it matches no rotation at all", _moved(op, lambda at: at * 0))
    yield fixed("rope_sign", "it matches a rotation the other way round", _moved(op, Tensor.neg))
    sizes = {op.site.width, op.site.width // 4 * 2, op.site.width // 8 * 2} - {0, rotary.dims}
    yield Misreading(
        "rope_dims",
        "it matches a rotation of {} channels of each head, and the config says {right}",
        lambda dims: replace(op, rotary=replace(plain, dims=int(dims))),
        sorted(sizes),
        rotary.dims,
    )
    yield from _offsets(op, clues)


def _moved(op: Operation, move: Callable[[Tensor], Tensor]) -> Operation:
    return replace(op, tokens=replace(op.tokens, positions=move(op.tokens.positions)))


def _offsets(op: Operation, clues: Clues) -> Iterator[Misreading]:
    prompt = op.tokens.prompt_length or clues.token
    near = {*range(-8, 9), *clues.offsets, prompt, -prompt} - {0}
    words = "it matches positions that are off by {}"
    yield Misreading(
        "position_offset", words, lambda n: _moved(op, lambda at: at + int(n)), [*near]
    )
    if op.tokens.padding is not None and not clues.past:
        counted = torch.arange(op.tokens.positions.shape[1])
        changed = _moved(op, lambda at: counted.expand_as(at))
        yield fixed("position_offset", "it matches positions that count the padding", changed)
    if 0 < prompt < op.tokens.positions.shape[1]:
        decoded = torch.arange(op.tokens.positions.shape[1]) >= prompt
        yield Misreading(
            "position_offset",
            f"{words} from token {prompt} on",
            lambda n: _moved(op, lambda at: at + int(n) * decoded),
            [*near],
        )
        yield fixed(
            "position_offset",
            f"it matches the position 0 for every token from {prompt} on",
            _moved(op, lambda at: at * ~decoded),
        )


def of_embedding(op: Operation, clues: Clues) -> Iterator[Misreading]:
    if op.weight is not None and op.weight.ndim == 2:
        yield from _offsets(op, clues)
