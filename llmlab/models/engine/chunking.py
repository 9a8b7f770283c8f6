"""Eager attention a few queries at a time, so that a long prompt's scores are never held whole.

The pass still takes the whole prompt at once. Rotary scaling sees its true length, and hooks see
whole tensors.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from llmlab.kernels.ops.attention import attention
from llmlab.kernels.taps import PlainTap
from llmlab.models.architecture.sites import Holds, Site
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Binding, Program, UnitProgram

MANY_SCORES = 2**24  # in one block's pass; more than this are taken in chunks
_CHUNK_SCORES = 2**21
_FEWEST_QUERIES = 16  # with fewer, reading the keys would take longer than the product


class Scores(NamedTuple):
    """One of attention's inner results, for consecutive queries and the keys up to the last."""

    site: Site
    value: Tensor  # [batch, heads, queries, keys]
    queries: slice  # of the pass's tokens
    padding: Tensor | None  # [batch, keys]
    window: int | None


Listener = Callable[[Scores], None]


def query_chunks(q: Tensor, k: Tensor) -> Iterator[slice]:
    rows, heads, tokens, _ = q.shape
    step = max(_FEWEST_QUERIES, _CHUNK_SCORES // (rows * heads * k.shape[2]))
    return (slice(start, min(start + step, tokens)) for start in range(0, tokens, step))


def in_chunks(
    program: Program, batch: Batch, hooked: Collection[str], listener: Listener | None
) -> Program:
    """The `eager` program for one pass. The scores of a chunked block go to `listener`.

    A block stays whole if its scores are few, or if one of their sites is `hooked`.
    """
    rows, tokens = batch.ids.shape
    chunked, changed = copy.copy(program), False
    chunked.units = dict(program.units)
    for name, unit in program.units.items():
        sites = [site for site in unit.sites.values() if site.axes == "scores"]
        many = any(rows * s.heads * tokens * (batch.past + tokens) > MANY_SCORES for s in sites)
        if many and not any(site.name in hooked for site in sites):
            whole = unit.kernel("attention")
            fn, options = partial(_attention, unit, listener), whole.options - {"tap"}
            binding = Binding(replace(whole, fn=fn, options=options), ())
            chunked.units[name] = replace(unit, bindings={**unit.bindings, "attention": binding})
            changed = True
    return chunked if changed else program


def _attention(
    unit: UnitProgram, listener: Listener | None, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    out, past = torch.empty_like(q), k.shape[2] - q.shape[2]
    padding, window = options.pop("padding"), options.get("window")
    for queries in query_chunks(q, k):
        keys = slice(
            max(0, past + queries.start + 1 - window) if window else 0, past + queries.stop
        )
        pads = None if padding is None else padding[:, keys]
        tap = _Tap(unit, listener, (queries, pads, window)) if listener else None
        out[:, :, queries] = attention(
            q[:, :, queries], k[:, :, keys], v[:, :, keys], **options, padding=pads, tap=tap
        )
    return out


class _Tap(PlainTap):
    def __init__(
        self, unit: UnitProgram, listener: Listener, where: tuple[slice, Tensor | None, int | None]
    ) -> None:
        self._unit, self._listener, self._where = unit, listener, where

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        self._listener(Scores(self._unit.site_holding(cast(Holds, stage)), value, *self._where))
        return value
