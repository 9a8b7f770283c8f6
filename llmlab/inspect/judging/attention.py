"""The truth and the rounding allowance for attention and for each of its inner results.

An inner result that the kernel reported is taken as it was, so each stage is judged on its own.
"""

import math

import torch
from torch import Tensor

from llmlab.inspect.judging.opcall import OpCall
from llmlab.inspect.judging.rounding import U32, Precision, Truth, softmax_slack, summing
from llmlab.kernels import eager, masks


def attention(call: OpCall, tokens: slice, p: Precision) -> Truth:
    distance, seen = visibility(call, tokens)
    given = {name: value[:, :, tokens].double() for name, value in call.stages.items()}

    if "pattern" in given:
        return _mix(call, given["pattern"], None, p)
    doubt = None  # how far rounding can move each score
    if "scores" in given:
        scores = given["scores"]
    else:
        product = Truth(given["qk"], torch.zeros(())) if "qk" in given else _qk(call, tokens, p)
        if call.stage == "qk":
            return Truth(product.value, 2 * product.slack + 2 * p.u * product.value.abs(), seen)
        scores, doubt = _scores(call, product, distance, p)
        if call.stage == "scores":
            return Truth(scores, 3 * doubt, seen)
        scores, doubt = scores.masked_fill(~seen, -torch.inf), doubt.masked_fill(~seen, 0)

    pattern = scores.softmax(-1)
    moved = None if doubt is None else _pattern_range(scores, pattern, doubt)
    if call.stage == "pattern":
        return Truth(pattern, softmax_slack(scores, pattern, p) + (0 if moved is None else moved))
    return _mix(call, pattern, moved, p)


def visibility(call: OpCall, tokens: slice) -> tuple[Tensor, Tensor]:
    """How far each key is from these queries, and whether they see it.

    The option `mask` stands for a faulty mask. It maps the distances and the right mask to its own.
    """
    q, k, _ = call.args
    distance = masks.distances(q.shape[2], k.shape[2], q.device)[tokens]
    seen = masks.visible(distance, call.options.get("padding"), call.options.get("window"))
    return distance, call.options["mask"](distance, seen) if "mask" in call.options else seen


def align_scores(scores: Tensor, truth: Truth, call: OpCall) -> tuple[Tensor, Truth]:
    """Set aside what the softmax cannot see, and bring in the masked cells that it can."""
    assert truth.counted is not None
    seen, value, slack = truth.counted, truth.value, truth.slack
    if call.options.get("slopes") is not None:  # ALiBi may count from any position
        error = torch.where(seen, scores - value, 0).nan_to_num(0.0, 0.0, 0.0)
        own_key = seen & (seen.flip(-1).cumsum(-1).flip(-1) == 1)
        scores = scores - (error * own_key).sum(-1, keepdim=True)
        slack = slack + torch.where(own_key, slack, 0).sum(-1, keepdim=True)
    ceiling = value.masked_fill(~seen, -torch.inf).amax(-1, keepdim=True) + math.log(U32)
    leaks = ~seen & ~(scores <= ceiling)
    return scores, Truth(torch.where(seen, value, ceiling), slack * seen, seen | leaks)


def _qk(call: OpCall, tokens: slice, p: Precision) -> Truth:
    """The product before it is rounded. A kernel may round q or k again, when it scales them."""
    q, k = call.args[0][:, :, tokens].double(), call.args[1].double().mT
    value = eager.grouped_product(q, k)
    terms = eager.grouped_product(q.square(), k.square()).sqrt()
    return Truth(value, p.u * terms + summing(q.shape[-1]) / 2 * (terms + value.abs()))


def _scores(call: OpCall, product: Truth, distance: Tensor, p: Precision) -> tuple[Tensor, Tensor]:
    options, slopes = call.options, call.options.get("slopes")
    scale = options.get("scale")
    scale = call.args[0].shape[-1] ** -0.5 if scale is None else scale
    slopes = None if slopes is None else slopes.double()
    scores = eager.scale_scores(product.value, distance, scale, slopes, options.get("softcap"))
    scores = scores + options.get("shift", 0.0)  # only a misreading has one
    doubt = (product.slack + 2 * p.u * product.value.abs()) * abs(scale) + p.tiny
    if options.get("softcap") is not None:
        doubt = doubt + p.chain * scores.abs()
    if slopes is not None:  # the bias may be built in float32 from absolute positions
        positions = distance[:, :1]
        doubt = doubt + 2 * slopes.abs()[:, None, None] * (p.u * distance.abs() + U32 * positions)
    return scores, doubt


def _pattern_range(scores: Tensor, pattern: Tensor, doubt: Tensor) -> Tensor:
    """How far each weight can move when its score goes one way and all the others go the other."""

    def extreme(own: Tensor, others: Tensor) -> Tensor:
        top = others.amax(-1, keepdim=True)
        weights = (others - top).exp()
        rest = (weights.sum(-1, keepdim=True) - weights).clamp(min=0)
        # The largest weight may have swallowed the rest of its row in that sum.
        first = torch.zeros_like(others, dtype=torch.bool).scatter(-1, others.argmax(-1, True), 1)
        without = others.masked_fill(first, -torch.inf).logsumexp(-1, keepdim=True)
        return torch.sigmoid(own - torch.where(first, without, rest.log() + top))

    high, low = scores + doubt, scores - doubt
    return torch.maximum(extreme(high, low) - pattern, pattern - extreme(low, high))


def _mix(call: OpCall, pattern: Tensor, moved: Tensor | None, p: Precision) -> Truth:
    """The weighted sum of the values. `moved` is the doubt in the weights, which still sum to 1."""
    v = call.args[2].double()
    z, squares = eager.grouped_product(pattern, v), v.square()
    weights = (pattern + p.tiny / p.u * (pattern != 0)).square()
    terms = eager.grouped_product(weights, squares).sqrt()
    slack = p.of_sum(v.shape[2]) * (terms + z.abs())
    if "pattern" not in call.stages:  # the softmax's own rounding
        slack = slack + (p.u + 32 * U32) * (terms + z.abs())
    if moved is not None:
        m = moved.square()
        spread = eager.grouped_product(m, squares) - 2 * z * eager.grouped_product(m, v)
        slack = slack.hypot((spread + z.square() * m.sum(-1, keepdim=True)).clamp(min=0).sqrt())
    # A non-finite key or value reaches the other tokens in a way that differs between kernels.
    sound = (call.args[1].isfinite() & call.args[2].isfinite()).flatten(1).all(1)
    return Truth(z, slack, sound[:, None, None, None])
