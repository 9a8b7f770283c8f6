"""The calls of one op that a model makes, and the cases that stand for them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import torch

from llmlab.kernels.contract.cases import Case
from llmlab.kernels.contract.op import Shape
from llmlab.kernels.ops import OPS


@dataclass(frozen=True)
class Usage:
    """One place at which a model calls an op."""

    site: str
    # The arguments' shapes for one token of one row. A number, or an absent argument, has ().
    shapes: tuple[Shape, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    last_token_only: bool = False  # generating needs the logits of no other
    wide: bool = False  # the first argument is float32, whatever the unit's dtype
    routed: bool = False  # its second axis is a token's experts, and not heads


@dataclass(frozen=True)
class Workload:
    model: str
    usages: tuple[Usage, ...]  # empty if the model does not run the op
    dtype: torch.dtype | None = None
    device: torch.device | None = None


@runtime_checkable
class HasWorkloads(Protocol):
    """What `bench` needs of a model. This package cannot import `Model`, which is above it."""

    def _workload_(self, op: str) -> Workload: ...


_ROW, _QUERY, _KEY = (1, 1, 576), (1, 9, 1, 64), (1, 3, 1, 64)
_SMOLLM2 = {
    "linear": (
        Usage("attn.q, attn_out", (_ROW, (576, 576), ())),
        Usage("attn.k, attn.v", (_ROW, (192, 576), ())),
        Usage("mlp.pre, mlp.pre_linear", (_ROW, (1536, 576), ())),
        Usage("mlp_out", ((1, 1, 1536), (576, 1536), ())),
        Usage("logits", (_ROW, (49_152, 576), ()), last_token_only=True),
    ),
    "rms_norm": (Usage("ln1, ln2", (_ROW, (576,), ())),),
    "rope": (
        Usage("attn.rot_q", (_QUERY, (1, 1, 32), (1, 1, 32))),
        Usage("attn.rot_k", (_KEY, (1, 1, 32), (1, 1, 32))),
    ),
    "attention": (Usage("attn.z", (_QUERY, _KEY, _KEY)),),
    "softmax": (Usage("attn.pattern", (_QUERY, _KEY, _KEY)),),
    "activation": (Usage("mlp.post", ((1, 1, 1536), (1, 1, 1536))),),
    "add": (Usage("resid_mid, resid_post", (_ROW, _ROW)),),
    "copy": (Usage("transfer", (_ROW, _ROW)),),
}


def well_known(op: str) -> Workload:
    """Models that are small enough to time on a laptop. SmolLM2 has every op but one."""
    if op == "layer_norm":
        return Workload("GPT-2", (Usage("ln1, ln2", ((1, 1, 768), (768,), (768,), ())),))
    return Workload("SmolLM2-135M", _SMOLLM2[op])


def timed_cases(
    op: str, workload: Workload, tokens: int, dtype: torch.dtype
) -> Iterator[tuple[str, Case]]:
    """Each distinct call with its phase: a prompt of `tokens`, then one token with as many keys."""
    for phase, queries in (("prefill", tokens), ("decoding", 1)):
        usages = [u for u in workload.usages if phase == "decoding" or not u.last_token_only]
        cases = [_case(op, usage, queries, tokens, dtype) for usage in usages]
        for index, case in enumerate(cases):
            if case not in cases[:index]:
                sites = (u.site for u, other in zip(usages, cases, strict=True) if other == case)
                name = ", ".join(dict.fromkeys(sites))
                # Tells apart the kinds of block, in a model that has a window in only some.
                name += f" (window {case.options['window']})" if "window" in case.options else ""
                yield phase, replace(case, name=name)


def _case(op: str, usage: Usage, queries: int, keys: int, dtype: torch.dtype) -> Case:
    first, *others = usage.shapes
    shape = (*first[:-2], queries, first[-1])
    options = {name: usage.options[name] for name in OPS[op].needs(usage.options, dtype, first[-1])}
    # Heads are views of a projection's output, which has the tokens first.
    case = Case(op, "", shape, options, "transposed" if len(shape) == 4 else "dense")
    match op:
        case "linear":
            return replace(case, size=others[0][0], optional=bool(others[1]))
        case "layer_norm":
            return replace(case, optional=bool(others[1]))
        case "activation":
            return replace(case, optional=bool(others[0]))
        case "rope":
            return replace(case, size=2 * others[0][-1])
        case "softmax":  # its usage has the shapes of attention's arguments
            return replace(case, shape=(*shape[:-1], keys), layout="dense")
        case "attention":
            # Queries that give scores of unit variance, for which the tolerances were set.
            spread = first[-1] ** -0.5 / options.get("scale", first[-1] ** -0.5)
            return replace(case, layout="cache", spread=spread, size=keys, kv_heads=others[0][1])
    return case
