"""What an op's known misreadings are written with.

A misreading is a way in which code is known to get an op wrong, such as another rotary base.
`verify` and `compare` run the op that way, and report it if that reproduces the wrong values.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from llmlab.kernels.positions import Rotary

HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Tokens:
    """Where the tokens of a run stand."""

    positions: Tensor  # [batch, tokens]
    padding: Tensor | None = None  # [batch, keys], True at padding
    prompt_length: int | None = None  # the keys after so many were decoded one at a time

    def first(self, n: int) -> "Tokens":
        padding = None if self.padding is None else self.padding[:, :n]
        return replace(self, positions=self.positions[:, :n], padding=padding)


@dataclass(frozen=True, kw_only=True, eq=False)
class BoundOp:
    """An op with all that it takes but its activations. A misreading is a changed copy of one."""

    op: str
    tokens: Tokens
    dtype: torch.dtype  # which sets how coarsely it may round
    n_inputs: int  # the activations that it is given
    width: int  # of its output, or of one head of that
    constants: Mapping[str, Any] = field(default_factory=dict)  # weights and numbers, by argument
    options: Mapping[str, Any] = field(default_factory=dict)
    rotary: Rotary | None = None

    # A misreading may change what goes in, and scale or reorder what comes out.
    before: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None
    after: Callable[[Tensor], Tensor] | None = None

    def with_options(self, **options: Any) -> Self:
        return replace(self, options={**self.options, **options})

    def with_constants(self, **constants: Any) -> Self:
        return replace(self, constants={**self.constants, **constants})

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        """With other positions for its tokens."""
        return replace(self, tokens=replace(self.tokens, positions=move(self.tokens.positions)))


class Misreading(NamedTuple):
    kind: str
    words: str  # a clause. "{}" stands for the number, and "{right}" for the right one
    change: Callable[[float], BoundOp]
    guesses: Sequence[float] = ()  # none if there is no number
    right: float | None = None
    fit: Literal["linear", "log"] | None = None  # None takes the best guess as it is
    together: bool = False  # it is made at all the ops of a block that offer it, or at none


class Clues(NamedTuple):
    """What the wrong values suggest."""

    token: int  # the first wrong one, counted among the keys
    past: int  # tokens that come before those at hand
    offsets: Sequence[int] = ()  # of a rotary position


def fixed(kind: str, words: str, changed: BoundOp) -> Misreading:
    """A misreading that has no number to fit."""
    return Misreading(kind, words, lambda _: changed)


def other_cap(what: str, cap: float | None, change: Callable[[float], BoundOp]) -> Misreading:
    has = "{right}" if cap else "no cap"
    words = f"it matches {what} capped at {{}}, and the model has {has}"
    return Misreading("softcap", words, change, (0.5, 1.5, 5, 15, 50), cap, "log")


def dropped_bias(op: BoundOp) -> Iterator[Misreading]:
    if op.constants.get("bias") is not None:
        words = "it matches the op without its bias"
        yield fixed("bias_dropped", words, op.with_constants(bias=None))


def other_eps(op: BoundOp) -> Misreading:
    return Misreading(
        "eps",
        "it matches an epsilon of {}, and the config says {right}",
        lambda eps: op.with_constants(eps=eps),
        (1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1),
        op.constants["eps"],
        "log",
    )


def of_norms(op: BoundOp, other_op: str, other_words: str) -> Iterator[Misreading]:
    """What both kinds of norm have. The other kind is one of the misreadings."""
    weight, right = op.constants["weight"], op.options.get("offset", 0.0)
    yield other_eps(op)
    yield Misreading(
        "norm_offset",
        "it matches a norm that adds {} to its weight, and the model adds {right}",
        lambda offset: op.with_constants(weight=weight + (offset - right)),
        (right - 1, right + 1),
        right,
    )
    other = replace(op.with_constants(weight=weight + right), op=other_op, options={})
    yield fixed("norm_kind", f"it matches {other_words} in its place", other)
    yield from dropped_bias(op)


def position_offsets(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    """What rotary and learned positions both have."""
    prompt = op.tokens.prompt_length or clues.token
    near = {*range(-8, 9), *clues.offsets, prompt, -prompt} - {0}
    words = "it matches positions that are off by {}"
    yield Misreading("position_offset", words, lambda n: op.moved(lambda at: at + int(n)), [*near])
    if op.tokens.padding is not None and not clues.past:
        counted = torch.arange(op.tokens.positions.shape[1])
        changed = op.moved(lambda at: counted.expand_as(at))
        yield fixed("position_offset", "it matches positions that count the padding", changed)
    if 0 < prompt < op.tokens.positions.shape[1]:
        decoded = torch.arange(op.tokens.positions.shape[1]) >= prompt
        yield Misreading(
            "position_offset",
            f"{words} from token {prompt} on",
            lambda n: op.moved(lambda at: at + int(n) * decoded),
            [*near],
        )
        yield fixed(
            "position_offset",
            f"it matches the position 0 for every token from {prompt} on",
            op.moved(lambda at: at * ~decoded),
        )
