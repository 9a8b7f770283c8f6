"""Runs one token of a recorded call again, on the CPU with `eager`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.inspect.onsets.onset import Cell
from llmlab.kernels import eager, masks, registry
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.taps import Stages
from llmlab.models.architecture.steps import STEPS
from llmlab.models.program.events import Call

_Fetch = Callable[[Tensor], Tensor]
# A masked half-precision product cannot hurt these.
_SELECT_OR_WIDEN = ("eager", "sdpa", "numba", "triton")


@dataclass
class Recomputed:
    output: Tensor  # [width], at the cell's row, head and token
    # What eager computes on the way: a description, the values, and the dtype that must hold them.
    intermediates: list[tuple[str, Tensor, torch.dtype]] = field(default_factory=list)


def recompute(call: Call, cell: Cell, *, exact: bool) -> Recomputed:
    """In float64 if `exact`, and otherwise in the call's own dtypes."""

    def fetch(tensor: Tensor) -> Tensor:
        return tensor.cpu().double() if exact else tensor.cpu()

    def at_token(tensor: Tensor) -> Tensor:
        return fetch(tensor[cell.row, None][..., cell.token, None, :])

    site, op = call.site, str(call.site.op)
    if site.axes == "scores" or op == "attention":
        return _attention(call, cell, at_token, fetch)

    if op in STEPS:
        return Recomputed(STEPS[op](at_token(call.args[0]), call.args[1]).flatten())

    n_per_token = 3 if op == "rope" else KERNEL_OPS[op].activations
    args: list[Any] = list(call.args)
    for index, arg in enumerate(args):
        if isinstance(arg, Tensor):  # `linear` widens a matrix itself, a tile at a time
            whole = Tensor.cpu if arg.ndim == 2 else fetch
            args[index] = at_token(arg) if index < n_per_token else whole(arg)
    if op == "copy":
        out = args[0] if exact else args[0].to(call.output.dtype)
    else:
        out = registry.get(op)(*args, **call.options)
    result = Recomputed(out.reshape(site.heads, -1)[cell.head])
    if op in ("rms_norm", "layer_norm"):
        x = (args[0][:, cell.head] if args[0].ndim == 4 else args[0]).flatten()
        x = x - x.mean() if op == "layer_norm" else x
        result.intermediates.append(("the sum of squares", x.square().sum()[None], torch.float32))
    return result


def _attention(call: Call, cell: Cell, at_token: _Fetch, fetch: _Fetch) -> Recomputed:
    """Reported inner sites are taken as they were, since a hook may have replaced them."""
    q, k, v = call.args
    target = call.site.local.removeprefix("attn.")
    stages = {name: at_token(value) for name, value in call.stages.items()}
    if target == "pattern" and "scores" in stages:
        return Recomputed(eager.softmax(stages["scores"])[0, cell.head, 0])
    if target == "z" and "pattern" in stages:
        values = fetch(v[cell.row, None])
        return Recomputed(
            eager.grouped_product(stages["pattern"].to(values.dtype), values)[0, cell.head, 0]
        )

    end = k.shape[2] - q.shape[2] + cell.token + 1  # the keys up to this query's own
    options = dict(call.options)
    if options["padding"] is not None:
        options["padding"] = options["padding"][cell.row, None, :end].cpu()
    if options["slopes"] is not None:
        options["slopes"] = options["slopes"].cpu()
    tap = Stages({name: value[..., :end] for name, value in stages.items()})
    keys, values = (fetch(x[cell.row, None, :, :end]) for x in (k, v))
    tap.found["z"] = eager.attention(at_token(q), keys, values, **options, tap=tap)

    distance = masks.distances(1, end, torch.device("cpu"))
    seen = masks.visible(distance, options["padding"], options["window"])[0, 0, 0]
    found = {name: value[0, cell.head, 0] for name, value in tap.found.items()}
    for name in ("qk", "scores", "pattern"):
        found[name] = torch.nn.functional.pad(
            found[name].masked_fill(~seen, 0), (0, k.shape[2] - end)
        )

    def holder(stage: str) -> torch.dtype:
        return at_least_float32(q.dtype) if options["upcast"] in (True, stage) else q.dtype

    result = Recomputed(found[target])
    order = list(found)
    for name, words in (("qk", "the product of q and k"), ("scores", "the scaled score")):
        if name not in stages and order.index(name) < order.index(target):
            result.intermediates.append((words, found[name], holder(name)))

    query = at_token(q)[0, cell.head, 0]
    every_key = fetch(k[cell.row, cell.head // (q.shape[1] // k.shape[1])])
    masked = torch.nn.functional.pad(~seen, (0, k.shape[2] - end), value=True)
    if "qk" not in stages:  # whether a partial sum overflows depends on the order of its terms
        terms = (every_key[~masked] * query).abs().sum(-1)
        result.intermediates.append(("the terms of q·k, added as magnitudes", terms, torch.float32))
    if target != "qk" and call.backend not in _SELECT_OR_WIDEN:
        words = "the product of q and a masked key, which this kernel lets through its mask"
        result.intermediates.append((words, (every_key[masked] * query).sum(-1), holder("qk")))
    return result
