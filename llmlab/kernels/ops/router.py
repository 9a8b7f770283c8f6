"""The weight of each chosen expert, `[batch, tokens, k]` in float32."""

from collections.abc import Iterator
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import LONG, VIEWS, Case, Noise
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.contract.rounding import Precision, Truth, summing
from llmlab.kernels.ops.top_k import Score, other_score, scores_of


def router(
    logits: Tensor,
    chosen: Tensor,
    expert_scales: Tensor | None,
    *,
    score: Score = "softmax",
    renormalise: bool = False,
    eps: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    """The chosen scores. To `renormalise` is to divide them by their sum plus `eps`."""
    index = chosen.long()
    if score == "softmax" and renormalise and not eps:  # the same, and it cannot divide 0 by 0
        weights = scores_of(logits.gather(-1, index), score)
    else:
        weights = scores_of(logits, score).gather(-1, index)
        if renormalise:
            weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return weights * (scale if expert_scales is None else scale * expert_scales[index])


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    logits, chosen = (arg[..., tokens, :].double() for arg in call.args[:2])
    scales = None if call.args[2] is None else call.args[2].double()
    value = router(logits, chosen, scales, **call.options)
    share = p.chain + summing(logits.shape[-1]) + torch.zeros_like(value)
    if call.options.get("score", "softmax") == "softmax":  # what exp is given may be rounded
        below = logits.amax(-1, keepdim=True) - logits.gather(-1, chosen.long())
        share = share + p.u * below.clamp(max=1e3)
    return Truth(value, share * value.abs() + p.tiny * abs(call.options.get("scale", 1.0)))


def _cases() -> Iterator[Case]:
    """`size` is `k`."""
    case, norm = partial(Case, "router", optional=False), {"renormalise": True}
    sigmoid = {**norm, "score": "sigmoid", "eps": 1e-20, "scale": 2.5}
    yield case("one expert", (1, 1, 1), size=1)
    yield case("softmax", (2, 9, 33), quick=True)
    yield case("one token, 10 of 513", (1, 1, 513), size=10)
    yield case("large logits", (2, 3, 40), spread=100)
    yield case("thousands of tokens", (1, LONG, 8), long=True)
    for layout in VIEWS:
        yield case(f"{layout} view", (2, 3, 40), layout=layout)
    yield case("softmax, renormalised", (2, 9, 32), norm, size=8, quick=True)
    yield case("a scale for each expert", (2, 9, 32), norm, optional=True)
    yield case("scaled", (2, 9, 32), {"scale": 16.0})
    yield case("sigmoid", (2, 9, 33), {"score": "sigmoid"})
    yield case("sigmoid, all options", (2, 9, 33), sigmoid, quick=True)
    yield case("an epsilon that matters", (2, 9, 33), {**sigmoid, "eps": 1e-2}, mean=-5)
    yield case("float32 logits", (2, 9, 33), sigmoid, source=torch.float32)
    yield case("a row of NaN", (2, 3, 40), plant=(0, (1, 1), nan))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    chosen = noise(*case.shape).argsort(-1)[..., : case.size or 3].float()
    return [chosen, 1 + 0.3 * noise(case.shape[-1]) if case.optional else None]


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    yield other_score(op)
    right = op.options.get("renormalise", False)
    does = "are not divided by their sum, as the model's are"
    does = does if right else "are divided by their sum, which the model's are not"
    words = f"it matches router weights that {does}"
    yield fixed("router_norm", words, op.with_options(renormalise=not right))
    if (scale := op.options.get("scale", 1.0)) != 1:
        words = "it matches router weights scaled by {}, and the config says {right}"
        yield Misreading("scale_factor", words, lambda s: op.with_options(scale=s), (1.0,), scale)
    if op.constants.get("expert_scales") is not None:
        words = "it matches router weights without each expert's own scale"
        yield fixed("router_scales", words, op.with_constants(expert_scales=None))


OP = Op(
    name="router",
    arguments={"logits": "activation", "chosen": "activation", "expert_scales": "weight"},
    options={"score": "softmax", "renormalise": False, "eps": 0.0, "scale": 1.0},
    wide=True,
    wide_arguments=("chosen", "expert_scales"),
    definition=router,
    output_shape=lambda shapes: shapes[1],
    scratch=lambda extent: 8 * WIDE * extent.cells,
    rule=_rule,
    cases=tuple(_cases()),
    example=_example,
    tolerances=(2e-5, 3e-3, 2.4e-2),
    misreadings=_misreadings,
)
