"""What an op's conformance cases are written with.

Apart from the cases that plant NaN or an infinity, an op's definition is finite on them all.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import inf, nan
from typing import Any, Literal

import torch
from torch import Tensor

from llmlab.kernels.formats.packed import Format

Noise = Callable[..., Tensor]  # gives seeded normal values of the shape that it is called with
Layout = Literal[
    "dense",
    "offset",  # starts one element past an aligned address
    "rows",  # a gap after each row, as in a slice of a fused projection
    "columns",  # a gap after each element
    "transposed",  # the two axes before the last are swapped, as heads and tokens are
    "cache",  # unused rows after each run of rows, as in a KV cache
    "far",  # the first axis reaches past 2**31 elements
]


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    shape: tuple[int, ...]  # of the first argument
    options: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout = "dense"  # of the activations
    spread: float = 1.0  # the first argument is `mean + spread * noise`
    mean: float = 0.0
    plant: tuple[int, Any, float] | None = None  # an argument, an index into it, and a value
    size: int = 0  # output features, rotated dimensions, or keys; 0 is the op's usual
    kv_heads: int = 0  # 0 is one for each head
    choices: int = 0  # the experts that a token chooses, where the shape does not tell
    optional: bool = True  # whether it has a bias or a gate
    source: torch.dtype | None = None  # what `copy` converts from
    format: Format | None = None  # that the argument `weight` is packed in
    quick: bool = False  # part of the check that "auto" makes before it trusts a GPU kernel
    long: bool = False  # longer than any real tile, window or table, and so the slowest to run


# Lengths just past the powers of two at which tiles, windows and tables tend to end.
LONG, VERY_LONG = 8_300, 33_001

VIEWS: tuple[Layout, ...] = ("offset", "rows", "columns", "transposed")


def by_row(op: str) -> Iterator[Case]:
    """What every op over `[..., width]` must handle."""
    yield Case(op, "one element", (1, 1, 1))
    for width in (2, 7, 33, 64, 769, 4104):
        yield Case(op, f"width {width}", (2, 3, width), quick=width in (33, 64))
    yield Case(op, "a wide row", (1, 2, 8456))
    yield Case(op, "one token", (1, 1, 96))
    yield Case(op, "many rows", (1, 67, 40))
    yield Case(op, "a very wide row", (1, 2, VERY_LONG), long=True)
    yield Case(op, "thousands of tokens", (1, LONG, 24), long=True)
    for layout in VIEWS:
        yield Case(op, f"{layout} view", (2, 3, 40), layout=layout)
    yield Case(op, "rows view, odd width", (2, 3, 37), layout="rows")
    yield Case(op, "offsets past 2^31", (3, 1, 16), layout="far")
    yield Case(op, "large values", (2, 3, 72), spread=1000)
    yield Case(op, "tiny values", (2, 3, 72), spread=1e-4)
    yield Case(op, "one huge channel", (2, 3, 72), plant=(0, (0, 1, 5), 5000))
    yield Case(op, "a row of zeros", (2, 3, 24), plant=(0, (0, 1), 0))
    yield Case(op, "NaN", (2, 3, 40), plant=(0, (1, 1, 39), nan))
    yield Case(op, "+inf", (2, 3, 40), plant=(0, (0, 2, 3), inf))


def nan_in_second_argument(op: str, index: Any) -> Case:
    return Case(op, "NaN in the second argument", (2, 3, 40), plant=(1, index, nan))


def minus_infinity(op: str) -> Case:
    return Case(op, "-inf", (2, 3, 40), plant=(0, (0, 1, slice(0, 33)), -inf))


def timed_rows(op: str) -> Case:
    return Case(op, "4096 × 4096", (1, 4096, 4096))
