"""Misreadings of how a router, its experts and a shared expert work together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.replaying.wiring import computing
from llmlab.kernels.contract.misreading import Misreading, fixed
from llmlab.kernels.ops.top_k import scores_of


def misreadings(op: Operation, by_name: Mapping[str, Operation]) -> Iterator[Misreading]:
    """`by_name` has the ops around it, by their sites."""
    if op.op == "router":
        if (scale := op.options["scale"]) != 1:
            words = "it matches router weights scaled by {}, and the config says {right}"
            guesses = (1.0, 1 / scale, scale**2)
            yield Misreading(
                "scale_factor", words, lambda s: op.with_options(scale=s), guesses, scale, "linear"
            )
        choice = by_name.get(op.reads[1])
        if choice and (bias := choice.constants.get("bias")) is not None:
            words = "it matches router weights that include the bias, which is only for the choice"
            yield fixed("router_bias", words, computing(op, lambda xs: _biased(op, bias, *xs)))
    if op.op == "add" and op.site.holds == "update" and op.site.part_of is None:
        words = "it matches the routed experts alone, without the shared expert"
        yield fixed("shared_expert", words, replace(op, before=lambda xs: [xs[0], 0 * xs[1]]))
        words = "it matches the shared expert alone, without the routed experts"
        yield fixed("skipped", words, replace(op, before=lambda xs: [0 * xs[0], xs[1]]))


def _biased(op: Operation, bias: Tensor, logits: Tensor, chosen: Tensor) -> Tensor:
    weights = (scores_of(logits, op.options["score"]) + bias).gather(-1, chosen.long())
    if op.options["renormalise"]:
        weights = weights / (weights.sum(-1, keepdim=True) + op.options["eps"])
    scaled: Tensor = weights * op.options["scale"]
    return scaled


def is_routed_scale(op: Operation, chain: Sequence[Operation]) -> bool:
    """Whether a factor on its output is also another scale in the router, and is reported as that.

    That goes for the linear ops after the router's weights, and for a projection into the experts.
    """
    linear_in: set[str] = set()
    for each in chain:
        if (each.op == "router" and each.options["scale"] != 1) or (
            each.op in ("expert_sum", "linear") and not linear_in.isdisjoint(each.reads)
        ):
            linear_in.add(each.site.name)
    feeds_experts = any(each.site.routed and each.reads[0] == op.site.name for each in chain)
    return op.site.name in linear_in or (bool(linear_in) and op.op == "linear" and feeds_experts)
