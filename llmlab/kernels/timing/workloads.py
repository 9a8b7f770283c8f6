"""The calls of one op that a model makes, and the cases that stand for them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import torch

from llmlab.kernels.contract.cases import Case
from llmlab.kernels.contract.op import Shape
from llmlab.kernels.formats.packed import Format
from llmlab.kernels.ops import OPS

# A timed call is made on several copies of random weights, which must fit in memory.
_MOST_EXPERT_WEIGHTS = 2**27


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
    format: Format | None = None  # that its weight is packed in
    sink: bool = False  # a softmax has one more score than there are keys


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
                name = ", ".join(dict.fromkeys(sites)) + case.name
                # Tells apart the kinds of block, in a model that has a window in only some.
                name += f" (window {case.options['window']})" if "window" in case.options else ""
                name += f" ({case.format.name})" if case.format else ""
                yield phase, replace(case, name=name)


def _case(op: str, usage: Usage, queries: int, keys: int, dtype: torch.dtype) -> Case:
    first, *others = usage.shapes
    shape = (*first[:-2], queries, first[-1])
    options = {name: usage.options[name] for name in OPS[op].needs(usage.options, dtype, first[-1])}
    # Heads are views of a projection's output, which has the tokens first.
    by_head = len(shape) == 4 and not usage.routed
    case = Case(op, "", shape, options, "transposed" if by_head else "dense", format=usage.format)
    if usage.wide and op in ("top_k", "router"):
        case = replace(case, source=torch.float32)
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
            return replace(case, shape=(*shape[:-1], keys + usage.sink), layout="dense")
        case "attention":
            # Queries that give scores of unit variance, for which the tolerances were set.
            spread = first[-1] ** -0.5 / options.get("scale", first[-1] ** -0.5)
            return replace(case, layout="cache", spread=spread, size=keys, kv_heads=others[0][1])
        case "head_linear" | "router_linear":
            return replace(case, size=others[0][-2])
        case "sigmoid" | "gain":
            return replace(case, size=others[0][-1] if others[0] else 0, optional=bool(others[0]))
        case "top_k":
            return replace(case, size=others[1][0], optional=bool(others[0]))
        case "router":
            return replace(case, size=others[0][-1], optional=bool(others[1]))
        case "expert_linear":
            return _with_experts(case, others[0][-1], others[1], bias=bool(others[2]))
        case "conv":
            return replace(case, size=others[0][1], optional=bool(others[1]))
        case "delta_rule":
            return replace(
                case, spread=first[-1] ** -0.5, kv_heads=others[1][1], size=others[1][-1]
            )
        case "ssm_scan":
            return replace(case, kv_heads=others[0][1], size=others[0][-1])
    return case


def _with_experts(case: Case, k: int, weight: Shape, *, bias: bool) -> Case:
    """Of a large stack only some experts are made, and the case's name then says so."""
    experts, features, width = weight
    made = min(experts, max(k + 1, _MOST_EXPERT_WEIGHTS // (features * width)))
    name = f" ({made} of the {experts} experts)" if made < experts else ""
    return replace(case, name=name, kv_heads=made, size=features, choices=k, optional=bias)
