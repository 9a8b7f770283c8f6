"""How many bytes each unit takes, worked out from the decoder's outline. It reads no weights."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import torch

from llmlab.dtypes import DTYPES
from llmlab.kernels.contract.op import WIDE, Extent
from llmlab.kernels.formats.packed import TILE
from llmlab.kernels.ops.attention import inner_dtype
from llmlab.models.architecture.layout import TABLES
from llmlab.models.architecture.outline import CacheShape, Node, Outline, outline_of
from llmlab.models.architecture.param import Param, Params
from llmlab.models.architecture.spec import Spec
from llmlab.models.forward.cache_formats import cache_format
from llmlab.models.forward.state import state_bytes
from llmlab.models.program.events import CHUNK
from llmlab.models.program.settings import Settings
from llmlab.models.weights import packing
from llmlab.placement.planner import Need


def unit_needs(
    spec: Spec, params: Params, settings: Settings, context: int, batch: int, *, fused: bool
) -> list[Need]:
    """The needs of a pass over `batch` prompts of `context` tokens, with a cache of that size."""
    params = {
        unit: packing.held(own, outline_of(spec, unit), settings.formats[unit])
        for unit, own in params.items()
    }
    embedding = params["embed"]["embed.weight"]
    # A pass keeps its rotary tables and its padding mask to the end.
    tables = batch * context * (1 + sum(2 * WIDE * rotary.dims for rotary in spec.rotaries))
    needs = []
    for unit, name in settings.dtypes.items():
        dtype = DTYPES[name]
        sizes = {param: param.nbytes(dtype) for param in params[unit].values()}
        fetched = {
            param: sizes[param]
            for role, param in params[unit].items()
            if role not in TABLES and not param.routed
        }
        routed = {role: param for role, param in params[unit].items() if param.routed}
        by_op: Counter[str] = Counter()  # an op takes a weight and its bias
        for role, param in routed.items():
            by_op[role.rpartition(".")[0]] += sizes[param]
        shares = unit == "head" and name == settings.dtypes["embed"]
        # The unit's input, before and after a transfer.
        stream = 2 * batch * context * spec.width_into(unit) * dtype.itemsize
        outline = outline_of(spec, unit)
        inside = _working(outline, dtype, context, batch, fused)
        tile = max((_unpacking(p, batch * context, r) for r, p in params[unit].items()), default=0)
        cached = cache_format(settings.caches[unit], dtype)
        if outline.cache and cached != dtype:
            inside += batch * context * _rounding(outline.cache, dtype)
        needs.append(
            Need(
                weights=sum(sizes.values()),
                cache=state_bytes(spec, unit, batch, context, cached),
                working=tables + stream + inside + tile,
                streamed=sum(fetched.values()),
                largest=max((n + _widening(p, dtype) for p, n in fetched.items()), default=0),
                tied=sizes.get(embedding, 0) if shares else 0,
                experts=by_op.total(),
                experts_working=_experts_working(outline, dtype, context, batch)
                + tile * bool(routed),
                experts_fetched=max(by_op.values(), default=0),
                experts_read=max(map(_one_expert, routed.values()), default=0),
            )
        )
    return needs


def outgrows_a_plan(spec: Spec, params: Params, settings: Settings, dtype: str) -> bool:
    """Whether formats make some unit larger than in a plan, which has the checkpoint's own."""
    now = settings.with_dtype(dtype)
    planned = now.with_format(None).with_cache(None)
    if now == planned:
        return False
    needs = (unit_needs(spec, params, each, 1, 1, fused=True) for each in (now, planned))
    return any(a.weights > b.weights or a.cache > b.cache for a, b in zip(*needs, strict=True))


def _widening(param: Param, dtype: torch.dtype) -> int:
    """The float32 tensor that a quantised parameter is cast or cut from."""
    whole = dtype == torch.float32 and not param.part and not param.paired_heads
    return (
        math.prod(param.stored_shape) * WIDE
        if param.widened and not whole and not param.format
        else 0
    )


def _unpacking(param: Param, tokens: int, role: str) -> int:
    """The steps of widening one tile of a packed matrix, or a table's rows for so many tokens."""
    if param.format is None:
        return 0
    rows, width = param.shape[-2:]
    return 5 * WIDE * width * (tokens if role in TABLES else min(rows, max(1, TILE // width)))


def _rounding(cache: CacheShape, dtype: torch.dtype) -> int:
    """For one token: its key and value as attention gets them, and the steps of rounding one."""
    in_blocks = cache.d_head + -cache.d_head % 32
    return cache.kv_heads * (2 * cache.d_head * dtype.itemsize + 8 * WIDE * in_blocks)


def _one_expert(param: Param) -> int:
    """Its stored values, then those unpacked or cast, neither wider than float32."""
    return 2 * WIDE * math.prod(param.stored_shape[not param.scattered :])


@lru_cache(maxsize=256)
def _experts_working(outline: Outline, dtype: torch.dtype, context: int, batch: int) -> int:
    """The same bound as `_working`, for experts on a device of their own, with their inputs."""
    nodes = [node for node in outline.nodes.values() if node.site.routed]
    alive = {name for node in nodes for name in (node.site.name, *node.site.reads)}
    outputs = sum(_output_bytes(outline.nodes[name], dtype, context, batch) for name in alive)
    temporaries = (n for node in nodes for n in _temporaries(node, dtype, context, batch, False))
    return outputs + max(temporaries, default=0)


@lru_cache(maxsize=256)
def _working(outline: Outline, dtype: torch.dtype, context: int, batch: int, fused: bool) -> int:
    """An upper bound on the activations that are alive at once inside a unit.

    Every op's output counts, since a trace on a GPU holds them all so as to measure them in one
    launch. An op's temporaries are gone before the next op starts, so only the largest count.
    """
    # sdpa has no cap on the scores, so on a GPU such a block may come down to eager.
    fused = fused and not any(node.options.get("softcap") for node in outline.nodes.values())
    nodes = [
        node
        for node in outline.nodes.values()
        if node.site.op and not (fused and node.site.axes == "scores")
    ]
    tokens = batch * context
    outputs = sum(_output_bytes(node, dtype, context, batch) for node in nodes)
    copies = sum(outline.joined)
    if cache := outline.cache:  # keys and values with their padding zeroed, and a cache that grows
        copies += 4 * cache.kv_heads * cache.d_head
    temporaries = (n for node in nodes for n in _temporaries(node, dtype, context, batch, fused))
    return outputs + tokens * copies * dtype.itemsize + max(temporaries)


def _output_bytes(node: Node, dtype: torch.dtype, context: int, batch: int) -> int:
    site = node.site
    if site.axes == "scores":
        dtype = inner_dtype(str(site.holds), dtype, node.options.get("upcast", False))
    tokens, itemsize = 1 if site.axes == "state" else context, WIDE if site.wide else dtype.itemsize
    return batch * site.heads * tokens * (site.width or context) * itemsize


def _temporaries(
    node: Node, dtype: torch.dtype, context: int, batch: int, fused: bool
) -> Iterator[int]:
    """Those of the node's op, and those of a trace that measures its output."""
    site, op = node.site, node.op
    if site.axes not in ("scores", "state"):
        per_token = op.places("activation", "state", "table")
        shapes = [
            (batch, *shape[1:-2], context, shape[-1]) if index in per_token and shape else shape
            for index, shape in enumerate(node.shapes)
        ]
        # A recurrent op gets copies of its inputs, with their padding zeroed.
        zeroed = WIDE * sum(math.prod(shapes[i]) for i in per_token) if op.state_shape else 0
        yield zeroed + op.scratch(Extent(shapes, dtype.itemsize, node.options, fused))
    cells = batch * site.heads * (site.width or context)  # at one token
    masked = batch > 1 or site.axes == "scores"  # then it is measured in a copy
    statistics = 4 * WIDE * min((1 if site.axes == "state" else context) * cells, max(CHUNK, cells))
    yield statistics + masked * _output_bytes(node, dtype, context, batch)
