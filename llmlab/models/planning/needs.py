"""How many bytes each unit takes, from the spec alone."""

import math

import torch

from llmlab.dtypes import DTYPES
from llmlab.kernels.eager import TILE
from llmlab.kernels.sdpa import CHUNK as _FUSED_QUERIES
from llmlab.models.architecture.layout import Param, Params
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.events import CHUNK
from llmlab.models.program.settings import Settings
from llmlab.placement.planner import Need
from llmlab.placement.units import Unit

_WIDE = 4  # bytes in a float32, which is what kernels' temporaries are


def unit_needs(
    spec: Spec, params: Params, settings: Settings, context: int, batch: int, *, fused: bool
) -> list[Need]:
    """The needs of a pass over `batch` prompts of `context` tokens, with a cache of that size."""
    embedding = params["embed"]["embed.weight"]
    fused = fused and not spec.softcap  # sdpa has no cap, so on a GPU that may come down to eager
    needs = []
    for unit, name in settings.dtypes.items():
        dtype = DTYPES[name]
        sizes = {param: param.numel * dtype.itemsize for param in params[unit].values()}
        fetched = {p: n for p, n in sizes.items() if unit != "embed" or len(p.shape) == 1}
        shares = unit == "head" and name == settings.dtypes["embed"]
        cache = 2 * batch * context * spec.n_kv_heads * spec.d_head * dtype.itemsize
        needs.append(
            Need(
                weights=sum(sizes.values()),
                cache=cache if isinstance(unit, int) else 0,
                working=_working(spec, unit, dtype, context, batch, fused)
                + _scratch(spec, unit, context, batch, fused),
                streamed=sum(fetched.values()),
                largest=max((n + _widening(p, dtype) for p, n in fetched.items()), default=0),
                tied=sizes.get(embedding, 0) if shares else 0,
            )
        )
    return needs


def _widening(param: Param, dtype: torch.dtype) -> int:
    """The float32 tensor that a quantised parameter is cast or cut from."""
    whole = dtype == torch.float32 and not param.part and not param.paired_heads
    return math.prod(param.stored_shape) * _WIDE if param.widened and not whole else 0


def _working(
    spec: Spec, unit: Unit, dtype: torch.dtype, context: int, batch: int, fused: bool
) -> int:
    """An upper bound on the activations that are alive at once inside a unit."""
    size, tokens = dtype.itemsize, batch * context
    # The unit's input before and after its transfer, a norm's output and its wide temporaries,
    # two sublayer outputs, and this pass's rotary tables and padding mask.
    tables = spec.d_head * 2 * _WIDE * (2 if spec.window_rotary else 1)
    stream = tokens * (spec.d_model * (5 * size + 2 * _WIDE) + tables + 1)
    if unit == "embed":
        return stream
    if unit == "head":
        copies = 1 + (batch > 1) + bool(spec.logit_step)  # one masked, one before the cap or scale
        return stream + tokens * spec.vocab_size * size * copies

    # Queries, keys and values before and after rotation, z twice, and a cache as it doubles.
    heads = tokens * spec.d_head * (4 * spec.n_heads + 6 * spec.n_kv_heads) * size
    if spec.qk_norm:  # its outputs, and its wide temporaries for the queries
        heads += tokens * spec.d_head * (spec.n_heads + spec.n_kv_heads) * (size + 2 * _WIDE)
    if fused:  # a bias, or PyTorch's unfused path for shared KV heads, has a matrix for each head
        by_head = spec.alibi or spec.n_kv_heads < spec.n_heads
        masks = batch * min(context, _FUSED_QUERIES) * context * _WIDE
        scores = masks * (3 * spec.n_heads if by_head else 3)
    else:  # qk, scores and pattern, and the softmax's wide input and output
        inner = _WIDE if spec.upcast else size
        per_cell = 3 * inner + (2 * _WIDE if inner < _WIDE or spec.alibi else 0)
        per_cell += 2 * inner if spec.softcap else 0
        scores = tokens * context * spec.n_heads * per_cell + context * context * _WIDE
    mlp = tokens * spec.d_mlp * size * (4 if spec.gated else 2)
    # A trace on a GPU holds all of a block's results, so as to measure them in one launch.
    held = (5 if spec.post_norms else 3) * tokens * spec.d_model * size
    return stream + held + heads + scores + mlp


def _scratch(spec: Spec, unit: Unit, context: int, batch: int, fused: bool) -> int:
    """The larger of a trace's temporaries and those of a matrix product that widens in tiles."""
    tokens = batch * context
    width = {"embed": spec.d_model, "head": spec.vocab_size}.get(str(unit), spec.d_mlp)
    scores = spec.n_heads * context if isinstance(unit, int) and not fused else 0
    per_token = batch * max(width, scores)
    statistics = 4 * min(context * per_token, max(CHUNK, per_token))
    rows = min(width, max(1, TILE // spec.d_model))
    tiles = 0 if unit == "embed" else rows * (spec.d_model + tokens) + tokens * spec.d_mlp
    return _WIDE * max(statistics, tiles)
