"""The ways in which an engine may hold other values inside a block, and compute the same."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.judging.fault import Explanation
from llmlab.inspect.replaying import clues
from llmlab.inspect.verifying.examination import Examination
from llmlab.kernels.positions import pairing_order
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import LatentAttention

_REORDERED = "has its channels in another order"

Arrays = Mapping[str, Tensor]  # one unit's, by local name


@dataclass(frozen=True, eq=False)
class Convention:
    """Sites go by their local names."""

    words: str
    orders: Mapping[str, Tensor] = field(default_factory=dict)  # that put channels back
    factors: Mapping[str, float] = field(default_factory=dict)
    sources: Mapping[str, str] = field(default_factory=dict)  # where a site's values are instead
    shift: Tensor | None = None  # of the rotary positions, for each row
    rotated: tuple[str, ...] = ()  # the sites that the shift concerns
    symmetric: bool = False  # it is made to q and k alike, and cannot change their product
    normalised: bool = False  # a norm follows, which takes a factor out

    def undo(self, arrays: Arrays) -> Arrays:
        """The arrays that it concerns, as the reference has them."""
        undone = {}
        for name in {*self.orders, *self.factors, *self.sources, *self.rotated} & arrays.keys():
            if (x := arrays.get(self.sources.get(name, name))) is not None:
                x = x[..., self.orders[name]] if name in self.orders else x
                undone[name] = x.float() / self.factors[name] if name in self.factors else x
        return undone


def conventions(exam: Examination, site: Site, found: Explanation | None) -> Iterator[Convention]:
    """Those that could account for the error at a site."""
    local, kind = site.local, found and found.kind
    got = exam.recorded[site.name]
    if site.block is None:
        if found and kind == "scale_factor" and found.value:
            yield Convention(_scaled(found.value), factors={local: found.value})
    elif site.holds in ("queries", "keys"):
        is_paired = local in _holding(exam, site, site.holds)
        if is_paired and kind in (
            None,
            "channel_order",
            "scale_factor",
            "position_offset",
            "rope_pairing",
        ):
            yield from _of_queries_and_keys(exam, site, got, exam.truth(site.name).value)
    elif kind == "channel_order":
        if (order := clues.channel_order(got, exam.truth(site.name).value)) is not None:
            groups = (("values", "z"), ("gate", "up", "hidden"))
            sharing = _holding(exam, site, *next((g for g in groups if site.holds in g), ()))
            yield Convention(_REORDERED, orders=dict.fromkeys(sharing, order.argsort()))
    elif found and kind == "scale_factor" and found.value:
        yield Convention(_scaled(found.value), factors={local: found.value})
        for first, then in (("values", "z"), ("up", "hidden")):  # the second is linear in the first
            if site.holds == first:
                group = _holding(exam, site, first, then)
                yield Convention(_scaled(found.value), factors=dict.fromkeys(group, found.value))
    elif kind == "gate_up_swapped" and site.holds in ("gate", "up"):
        gate, up = _holding(exam, site, "gate", "up")
        yield Convention(f"has changed names with {up}", sources={gate: up, up: gate})


def _holding(exam: Examination, site: Site, *holds: str) -> tuple[str, ...]:
    """The local names of the sites in `site`'s unit that hold one of these, in order."""
    sites = exam.reference.program.units[site.unit].sites.values()
    alike = [each for each in sites if each.part_of is None and each.routed == site.routed]
    if isinstance(exam.reference.spec.blocks[int(site.unit)].mixer, LatentAttention):
        # Only the rotated parts of its queries and keys come in pairs.
        rotated = {name for each in alike if each.op == "rope" for name in (each.name, *each.reads)}
        alike = [e for e in alike if e.holds not in ("queries", "keys") or e.name in rotated]
    return tuple(each.local for each in alike if each.holds in holds)


def _scaled(factor: float) -> str:
    return f"is multiplied by {factor:.4g}"


def _of_queries_and_keys(
    exam: Examination, site: Site, got: Tensor, right: Tensor
) -> Iterator[Convention]:
    """Another order of channels, other positions and a factor, alone or together."""
    start_at = _holding(exam, site, str(site.holds)).index(site.local)
    queries, keys = (_holding(exam, site, each)[start_at:] for each in ("queries", "keys"))
    for order in _orders(exam, site, got, right):
        start = Convention("", symmetric=True)
        if order is not None:
            start = replace(start, words=_REORDERED, orders=dict.fromkeys(queries + keys, order))
        ordered = got if order is None else got[..., order]
        for placed in _positions(exam, site, start, ordered, right):
            if placed.words:
                yield placed
            # A rotation keeps the size, so the factor does not depend on the positions.
            size = float(ordered.double().norm() / right.norm())
            if 0 < size < torch.inf and abs(size - 1) > 0.01:
                yield from _factors(exam, site, placed, size, queries, keys)


def _orders(exam: Examination, site: Site, got: Tensor, right: Tensor) -> Iterator[Tensor | None]:
    """Each puts channels back. Under a shift none can be read off, so the usual two are tried."""
    found = clues.channel_order(got * (right.norm() / got.double().norm()), right)
    if found is not None:
        yield found.argsort()
        return
    yield None
    if rotary := exam.reference.node(site).rotary:
        paired = pairing_order(site.width, rotary.dims)
        yield from (paired, paired.argsort())


def _positions(
    exam: Examination, site: Site, start: Convention, got: Tensor, right: Tensor
) -> Iterator[Convention]:
    yield start
    if site.op != "rope":
        return
    operation = next(op for op in exam.reference.unit(site.unit).theirs if op.site == site)
    rows = zip(got.split(1), right.split(1), strict=True)
    offsets = [clues.rotary_offset(operation, *row) for row in rows]
    if any(offsets):
        by = offsets[0] if len(set(offsets)) == 1 else "a number for each row"
        rotated = tuple(_holding(exam, site, each)[-1] for each in ("queries", "keys"))
        words = f"has positions that are off by {by}"
        yield _with(start, words, shift=torch.tensor(offsets), rotated=rotated)


def _factors(
    exam: Examination,
    site: Site,
    start: Convention,
    size: float,
    queries: tuple[str, ...],
    keys: tuple[str, ...],
) -> Iterator[Convention]:
    def having(factors: Mapping[str, float], **flags: bool) -> Convention:
        return _with(start, _scaled(size), factors=factors, **{"symmetric": False, **flags})

    own = dict.fromkeys(keys if site.holds == "keys" else queries, size)
    (qk,) = _holding(exam, site, "qk")
    yield having(own)
    yield having(own | {qk: size})  # the product may have been dumped with the factor in it
    if site.holds == "queries":
        both = own | dict.fromkeys(keys, size)
        yield having(both)
        yield having(both | {qk: size**2})
        yield having(own | dict.fromkeys(keys, 1 / size), symmetric=True)
    attention = exam.reference.spec.blocks[int(site.unit)].attention
    if site.op == "linear" and attention and attention.qk_norm:
        yield having({site.local: size}, normalised=True)


def _with(start: Convention, words: str, **changes: Any) -> Convention:
    return replace(start, words=f"{start.words} and {words}" if start.words else words, **changes)
