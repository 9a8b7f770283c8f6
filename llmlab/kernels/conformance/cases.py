"""The one table of cases. Apart from those that plant NaN or Inf, `eager` is finite on them all."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import inf, nan
from typing import Any

import torch

from llmlab.dtypes import DTYPES
from llmlab.kernels.conformance.buffers import Layout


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
    optional: bool = True  # whether it has a bias or a gate
    source: torch.dtype | None = None  # what `copy` converts from
    quick: bool = False  # part of the check that "auto" makes before it trusts a GPU kernel


_VIEWS: tuple[Layout, ...] = ("offset", "rows", "columns", "transposed")


def _by_row(op: str) -> Iterator[Case]:
    """What every op over `[..., width]` must handle."""
    yield Case(op, "one element", (1, 1, 1))
    for width in (2, 7, 33, 64, 769, 4104):
        yield Case(op, f"width {width}", (2, 3, width), quick=width in (33, 64))
    yield Case(op, "a wide row", (1, 2, 8456))
    yield Case(op, "one token", (1, 1, 96))
    yield Case(op, "many rows", (1, 67, 40))
    for layout in _VIEWS:
        yield Case(op, f"{layout} view", (2, 3, 40), layout=layout)
    yield Case(op, "rows view, odd width", (2, 3, 37), layout="rows")
    yield Case(op, "offsets past 2^31", (3, 1, 16), layout="far")
    yield Case(op, "large values", (2, 3, 72), spread=1000)
    yield Case(op, "tiny values", (2, 3, 72), spread=1e-4)
    yield Case(op, "one huge channel", (2, 3, 72), plant=(0, (0, 1, 5), 5000))
    yield Case(op, "a row of zeros", (2, 3, 24), plant=(0, (0, 1), 0))
    yield Case(op, "NaN", (2, 3, 40), plant=(0, (1, 1, 39), nan))
    yield Case(op, "+inf", (2, 3, 40), plant=(0, (0, 2, 3), inf))


def _row_ops() -> Iterator[Case]:
    for op in ("linear", "rms_norm", "layer_norm", "softmax", "activation", "add", "copy"):
        yield from _by_row(op)
    for op in ("linear", "layer_norm"):
        yield Case(op, "no bias", (2, 3, 40), optional=False)
    for op in ("linear", "rms_norm", "layer_norm", "activation", "add"):
        index = {"linear": (2, 7), "rms_norm": 7, "layer_norm": 7}.get(op, (1, 0, 7))
        yield Case(op, "NaN in the second argument", (2, 3, 40), plant=(1, index, nan))
    for op in ("softmax", "add", "copy"):
        yield Case(op, "-inf", (2, 3, 40), plant=(0, (0, 1, slice(0, 33)), -inf))
    yield Case("linear", "many features", (1, 2, 64), size=515)

    yield Case("rms_norm", "offset", (2, 3, 40), {"offset": 1.0})
    yield Case("rms_norm", "weight before the cast", (2, 3, 40), {"cast_first": False})
    yield Case("rms_norm", "both options", (2, 3, 33), {"offset": 1.0, "cast_first": False})
    for op in ("rms_norm", "layer_norm"):  # as a norm of q or k is called
        yield Case(op, "by head", (2, 3, 5, 16), layout="transposed", quick=True)
    yield Case("layer_norm", "large mean", (2, 3, 264), mean=30)

    yield Case("softmax", "scores", (2, 3, 5, 9))
    yield Case("softmax", "all very negative", (2, 3, 40), mean=-500)
    yield Case("softmax", "a row of -inf", (2, 3, 9), plant=(0, (0, 1), -inf))
    yield Case(
        "softmax", "wide, mostly masked", (1, 2, 9001), plant=(0, (0, 1, slice(0, 8500)), -inf)
    )

    yield Case("activation", "no gate", (2, 3, 40), optional=False)
    for kind in ("gelu", "gelu_tanh", "relu"):
        options = {"kind": kind}
        yield Case("activation", kind, (2, 3, 40), options, spread=2, optional=False, quick=True)
        yield Case("activation", f"{kind}, gated", (2, 3, 33), options, spread=2)
        yield Case("activation", f"{kind}, large values", (2, 3, 40), options, spread=1000)
        yield Case("activation", f"{kind}, NaN", (2, 3, 40), options, plant=(0, (1, 1, 2), nan))

    for name, dtype in DTYPES.items():
        yield Case("copy", f"from {name}", (2, 3, 64), source=dtype, quick=True)
        yield Case("copy", f"from {name}, columns view", (2, 3, 33), layout="columns", source=dtype)
        yield Case("copy", f"from {name}, subnormal", (2, 3, 64), source=dtype, spread=1e-6)
        yield Case("copy", f"from {name}, NaN", (1, 2, 8), source=dtype, plant=(0, (0, 1, 3), nan))


def _rope() -> Iterator[Case]:
    for style, options in (("half-split", {}), ("interleaved", {"interleaved": True})):
        yield Case("rope", f"{style}, one pair", (1, 1, 1, 2), options)
        for dim, rotated in ((6, 0), (64, 0), (64, 16), (11, 6)):
            name = f"{style}, {rotated or dim} of {dim}"
            yield Case("rope", name, (2, 3, 5, dim), options, size=rotated, quick=bool(rotated))
        for layout in _VIEWS:
            yield Case("rope", f"{style}, {layout} view", (2, 3, 5, 16), options, layout)
        yield Case("rope", f"{style}, NaN", (2, 3, 5, 8), options, plant=(0, (1, 2, 3, 1), nan))
    yield Case("rope", "one token", (2, 3, 1, 16), layout="transposed")
    yield Case("rope", "offsets past 2^31", (3, 1, 2, 16), layout="far")
    yield Case("rope", "large values", (1, 2, 3, 16), spread=1000)
    yield Case("rope", "tiny values", (1, 2, 3, 16), spread=1e-3)
    yield Case("rope", "+inf", (1, 2, 3, 16), plant=(0, (0, 1, 2, 9), inf))


def _attention() -> Iterator[Case]:
    op = "attention"
    yield Case(op, "one element", (1, 1, 1, 1))
    yield Case(op, "prompt", (2, 3, 7, 16))
    yield Case(op, "odd head size", (1, 2, 5, 21))
    yield Case(op, "head size 256", (1, 2, 5, 256), kv_heads=1)
    yield Case(op, "long prompt", (1, 1, 150, 64), quick=True)
    yield Case(op, "shared KV heads", (2, 6, 5, 16), kv_heads=2, quick=True)
    yield Case(op, "one KV head", (1, 3, 5, 16), kv_heads=1)
    yield Case(op, "decoding", (2, 4, 1, 16), layout="cache", size=70, kv_heads=2, quick=True)
    yield Case(op, "decoding, many keys", (1, 2, 1, 16), layout="cache", size=1100, kv_heads=1)
    yield Case(op, "decoding, 18 heads to a KV head", (1, 18, 1, 16), size=9, kv_heads=1)
    yield Case(op, "several queries after a cache", (1, 2, 4, 16), layout="cache", size=67)
    for layout in _VIEWS:
        yield Case(op, f"{layout} view", (1, 2, 5, 16), layout=layout)
    yield Case(op, "offsets past 2^31", (3, 1, 2, 16), layout="far")
    yield Case(op, "large scores", (1, 2, 3, 16), spread=400)
    yield Case(op, "tiny scores", (1, 2, 5, 16), spread=1e-4)

    options: dict[str, Any] = {
        "scale": 0.37,
        "padding": (0, 3),
        "window": 8,
        "slopes": True,
        "softcap": 2.0,
        "upcast": True,
    }
    for name, value in options.items():
        yield Case(op, f"{name}, prompt", (2, 2, 20, 16), {name: value}, kv_heads=1)
        yield Case(op, f"{name}, decoding", (2, 2, 1, 16), {name: value}, "cache", size=20)
    yield Case(op, "all options", (2, 4, 9, 16), options, size=14, kv_heads=2, quick=True)
    yield Case(op, "all options, decoding", (2, 4, 1, 16), options, size=14, kv_heads=2)
    far_back = {"window": 70, "padding": (0, 90)}
    yield Case(op, "decoding, many masked keys", (2, 1, 1, 16), far_back, "cache", size=140)
    yield Case(op, "a window past the first tile", (1, 1, 140, 16), {"window": 40})
    yield Case(op, "padding past the first tile", (2, 1, 3, 16), {"padding": (0, 70)}, size=80)
    yield Case(op, "slopes past 256 tokens", (1, 2, 3, 16), {"slopes": True}, size=1100)

    for n_keys in (3, 20):  # PyTorch's CPU kernels take another path for few keys
        shape, last = (1, 2, 1, 16), (0, 1, n_keys - 1, 4)
        yield Case(
            op, f"NaN query, {n_keys} keys", shape, size=n_keys, plant=(0, (0, 1, 0, 4), nan)
        )
        yield Case(op, f"NaN key, {n_keys} keys", shape, size=n_keys, plant=(1, last, nan))
        yield Case(op, f"NaN value, {n_keys} keys", shape, size=n_keys, plant=(2, last, nan))
        yield Case(
            op, f"+inf query, {n_keys} keys", shape, size=n_keys, plant=(0, (0, 1, 0, 4), inf)
        )
    yield Case(op, "NaN in the first key", (1, 2, 5, 16), plant=(1, (0, 0, 0, 4), nan))


CASES = (*_row_ops(), *_rope(), *_attention())

# For timing: Llama-7B's widths, at 4,096 tokens.
LARGE_CASES = (
    *(Case(op, "4096 × 4096", (1, 4096, 4096)) for op in ("rms_norm", "layer_norm", "add", "copy")),
    Case("activation", "gated, 4096 × 11008", (1, 4096, 11008)),
    Case("rope", "32 × 4096 × 128", (1, 32, 4096, 128), layout="transposed"),
    Case("softmax", "8 × 4096 × 4096", (1, 8, 4096, 4096)),
    Case("attention", "prompt, 32 × 4096 × 128", (1, 32, 4096, 128)),
    Case("attention", "decoding, 32 × 4096 × 128", (1, 32, 1, 128), size=4096),
)
