"""What a misreading is made of."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from llmlab.inspect.replaying.operation import Operation

HALVES = (torch.bfloat16, torch.float16)


class Misreading(NamedTuple):
    kind: str
    words: str  # a clause. "{}" stands for the number, and "{right}" for the right one
    change: Callable[[float], Operation]
    guesses: Sequence[float] = ()  # none if there is no number
    right: float | None = None
    fit: Literal["linear", "log"] | None = None  # None takes the best guess as it is
    together: bool = False  # it is made at all the ops of a block that offer it, or at none


class Clues(NamedTuple):
    """What the wrong values suggest."""

    token: int  # the first wrong one, counted among the keys
    past: int  # tokens that come before those at hand
    offsets: Sequence[int] = ()  # of a rotary position


def fixed(kind: str, words: str, changed: Operation) -> Misreading:
    return Misreading(kind, words, lambda _: changed)


def caps(
    what: str, cap: float | None, change: Callable[[float], Operation]
) -> Iterator[Misreading]:
    words = f"it matches {what} capped at {{}}, and the model has " + (
        "{right}" if cap else "no cap"
    )
    yield Misreading("softcap", words, change, (0.5, 1.5, 5, 15, 50), cap, "log")
