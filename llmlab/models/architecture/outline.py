"""What the decoder does in a unit, found by running it on shapes in place of tensors.

It runs once for each kind of unit. The sites, the shapes of the weights, the ops and options that
kernels must have, and the planner's bound on working memory all come from the result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from llmlab.kernels.contract.op import Op, Shape
from llmlab.kernels.ops import OPS
from llmlab.kernels.positions import Rotary, alibi_slopes
from llmlab.models.architecture import decoder
from llmlab.models.architecture.machine import At, Index, Opaque
from llmlab.models.architecture.sites import Axes, Holds, Site
from llmlab.models.architecture.spec import Block, Spec
from llmlab.placement.units import Unit

_INPUT = ""  # stands for the last site of the unit before


@dataclass(frozen=True, eq=False)
class Node:
    """How one site is computed. Shapes are for one token of one row."""

    site: Site  # with names that are local to its unit
    shapes: tuple[Shape, ...] = ()  # of the op's arguments
    weights: Mapping[str, str] = field(default_factory=dict)  # each weight argument's role
    numbers: Mapping[str, float] = field(default_factory=dict)  # by argument
    options: Mapping[str, Any] = field(default_factory=dict)
    rotary: Rotary | None = None  # that its tables are made from
    index: Index | None = None  # of an embedding

    @property
    def op(self) -> Op:
        """The pattern's op is a softmax, but it is computed as part of attention's call."""
        return OPS["attention" if self.site.axes == "scores" else self.site.op or ""]

    def slopes(self) -> torch.Tensor | None:
        """Attention's ALiBi slopes, on the CPU."""
        alibi = self.options.get("slopes")
        return alibi_slopes(alibi, self.site.heads) if alibi else None

    def needs(self, dtype: torch.dtype) -> list[str]:
        """The options without which a kernel would compute something else."""
        return self.op.needs(self.options, dtype, self.shapes[0][-1])


class CacheShape(NamedTuple):
    kv_heads: int
    d_head: int
    window: int | None
    planes: int = 2  # 1 if the keys serve as the values too


@dataclass(frozen=True, eq=False)
class Outline:
    nodes: Mapping[str, Node]  # by the site's local name, in execution order
    weights: Mapping[str, Shape]  # by role, with every bias that a model could have
    cache: CacheShape | None
    joined: tuple[int, ...]  # the width of each copy that joins heads
    attended: tuple[str, ...]  # the sites that attention takes as q, k and v, if there is any
    carried: Mapping[str, Shape]  # each recurrent state of one row, by its site
    wide: frozenset[str]  # the weights that stay in float32
    routed: frozenset[str]  # the weights that have an axis of experts


def outline_of(spec: Spec, unit: Unit) -> Outline:
    kind = spec.blocks[unit] if isinstance(unit, int) else unit
    return _outline(replace(spec, blocks=()), kind)


def unit_sites(
    spec: Spec, unit: Unit, previous: str | None, *, transfer: bool, fused: bool
) -> tuple[Site, ...]:
    """A unit's sites in execution order. `previous` is the last site of the unit before."""
    transferred = spec.width_into(unit) if transfer else 0
    return _placed(outline_of(spec, unit), unit, previous, transferred, fused)


@lru_cache(maxsize=1024)
def _outline(spec: Spec, kind: Block | str) -> Outline:
    riders = kind.riders_in if isinstance(kind, Block) else ()
    m, x = _Outliner(), _Value((1, 1, spec.d_model + sum(n for _, n in riders)), _INPUT)
    if isinstance(kind, Block):
        decoder.block(m, spec, kind, x)
    elif kind == "embed":
        decoder.embed(m, spec)
    else:
        decoder.head(m, spec, x)
    roles = frozenset(m.wide), frozenset(m.routed)
    return Outline(m.nodes, m.weights, m.cache, tuple(m.joined), m.attended, m.carried, *roles)


@lru_cache(maxsize=1024)
def _placed(
    outline: Outline, unit: Unit, previous: str | None, transferred: int, fused: bool
) -> tuple[Site, ...]:
    """The sites under their full names, after a transfer of so many channels, if there is one."""
    prefix, sites = f"blocks.{unit}." if isinstance(unit, int) else "", []
    entering = (previous,) if previous else ()
    if transferred:
        name = f"{prefix or f'{unit}.'}transfer"
        sites.append(Site(name, "transfer", unit, "copy", entering, transferred, holds="residual"))
        entering = (name,)
    for local, node in outline.nodes.items():
        site, reads = node.site, list[str]()
        for read in site.reads:
            reads += entering if read == _INPUT else [prefix + read]
        placed = replace(
            site,
            name=prefix + local,
            unit=unit,
            reads=tuple(reads),
            hidden=fused and site.axes == "scores",
            part_of=site.part_of and prefix + site.part_of,
        )
        sites.append(placed)
    return tuple(sites)


@dataclass(frozen=True, eq=False)
class _Value(Opaque):
    size: Shape
    source: str | None = None  # the site, if it is an activation
    role: str | None = None  # if it is a weight, or rows of one
    made_from: Rotary | Index | None = None  # if it is a table


class _Outliner:
    """The `Machine` that computes nothing, and takes notes."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.weights: dict[str, Shape] = {}
        self.cache: CacheShape | None = None
        self.joined: list[int] = []
        self.attended: tuple[str, ...] = ()
        self.carried: dict[str, Shape] = {}
        self.wide: set[str] = set()
        self.routed: set[str] = set()

    def run(self, at: At, op: str, *args: _Value | float | None, **options: Any) -> _Value:
        named = dict(zip(OPS[op].arguments, args, strict=True))
        values = {name: arg for name, arg in named.items() if isinstance(arg, _Value)}
        shapes = _shapes(OPS[op], args)
        size = OPS[op].output_shape(shapes)
        if at.heads and len(size) == 3:
            size = (1, at.heads, 1, size[-1] // at.heads)
        table = next((value.made_from for value in values.values() if value.made_from), None)
        roles = {name: value.role for name, value in values.items() if value.role}
        self.wide.update(roles[name] for name in OPS[op].wide_arguments if name in roles)
        self.nodes[at.name] = Node(
            self._site(at, op or None, list(values.values()), size),
            shapes,
            weights={"weight": roles["rows"]} if op == "embedding" else roles,
            numbers={name: arg for name, arg in named.items() if isinstance(arg, int | float)},
            options=options,
            rotary=table if isinstance(table, Rotary) else None,
            index=table if isinstance(table, str) else None,
        )
        return _Value(size, at.name)

    def attend(
        self, at: At, inner: tuple[At, ...], q: _Value, k: _Value, v: _Value, **options: Any
    ) -> _Value:
        shapes, inputs, weights = (q.size, k.size, v.size), [q, k], {}
        self.attended = tuple(str(value.source) for value in (q, k, v))
        if sinks := options.get("sinks"):
            options, weights = options | {"sinks": True}, {"sinks": sinks.role}
            self.wide.add(sinks.role)
        for each in inner:
            op = "softmax" if each.holds == "pattern" else "attention"
            site = self._site(each, op, inputs, (*q.size[:3], 0))
            self.nodes[each.name] = Node(site, shapes, weights, options=options)
            inputs = [_Value((), each.name)]
        site = self._site(at, "attention", [*inputs, v], q.size)
        self.nodes[at.name] = Node(site, shapes, weights, options=options)
        if self.cache:
            self.cache = self.cache._replace(window=options.get("window"))
        return _Value(q.size, at.name)

    def carry(self, at: At, state: At, op: str, *args: _Value | None, **options: Any) -> _Value:
        state_shape = OPS[op].state_shape
        assert state_shape is not None
        held = _Value(state_shape(_shapes(OPS[op], args)))
        out = self.run(at, op, *args, held, held, **options)
        _, heads, n, m = held.size
        site = self._site(state, op, [arg for arg in args if arg], (1, heads, 1, n * m))
        site = replace(site, axes="state", wide=True)
        self.nodes[state.name] = replace(self.nodes[at.name], site=site)
        self.carried[state.name] = heads, n, m
        return out

    def show(self, at: At, x: _Value) -> _Value:
        return self.run(at, "", x)

    def remember(self, k: _Value, v: _Value) -> tuple[_Value, _Value]:
        self.cache = CacheShape(k.size[1], k.size[3], None, 1 if v is k else 2)
        for name in (str(k.source), str(v.source)):
            node = self.nodes[name]
            self.nodes[name] = replace(node, site=replace(node.site, cached=True))
        return k, v

    def weight(self, role: str, *shape: int) -> _Value:
        self.weights[role] = shape
        return _Value(shape, role=role)

    def experts(self, role: str, chosen: _Value, *shape: int) -> _Value:
        self.routed.add(role)
        return self.weight(role, *shape)

    def rows(self, role: str, index: Index, *shape: int) -> _Value:
        self.weights[role] = shape
        return _Value((1, 1, shape[-1]), role=role, made_from=index)

    def rotary_tables(self, rotary: Rotary) -> tuple[_Value, _Value]:
        table = _Value((1, 1, rotary.dims // 2), made_from=rotary)
        return table, table

    def rounded(self, number: float) -> float:
        return number

    def join_heads(self, x: _Value) -> _Value:
        self.joined.append(x.size[1] * x.size[3])
        return _Value((1, 1, self.joined[-1]), x.source)

    def width(self, x: _Value) -> int:
        return x.size[-1]

    def _site(self, at: At, op: str | None, inputs: list[_Value], size: Shape) -> Site:
        reads = tuple(value.source for value in inputs if value.source is not None)
        holds: Holds | None = at.holds or self.nodes[reads[0]].site.holds
        axes: Axes = "channels" if len(size) == 3 else "heads" if size[-1] else "scores"
        return Site(
            *(at.name, at.name, "", op, reads, size[-1], axes),
            heads=size[1] if len(size) == 4 else 1,
            part_of=at.part_of,
            holds=holds,
            words=at.words,
            routed=at.routed,
            wide=OPS[op or ""].wide,
        )


def _shapes(op: Op, args: Sequence[object]) -> tuple[Shape, ...]:
    return tuple(
        arg.size if isinstance(arg, _Value) else op.shape_of(name, arg)
        for name, arg in zip(op.arguments, args, strict=False)
    )
