"""Causal attention, with its options and its inner results: `qk`, `scores` and `pattern`.

In order: the definition, its memory, its rounding rule, its conformance cases and its misreadings.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, nan
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32, dtype_name
from llmlab.kernels import masks
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import LONG, VERY_LONG, VIEWS, Case, Noise
from llmlab.kernels.contract.misreading import HALVES, BoundOp, Clues, Misreading, fixed, other_cap
from llmlab.kernels.contract.op import WIDE, Extent, Op
from llmlab.kernels.contract.rounding import U32, Intermediate, Precision, Truth, summing
from llmlab.kernels.ops.linear import product_dtype
from llmlab.kernels.ops.softmax import pattern_of, softmax_slack, with_sinks

INNER_RESULTS: tuple[Literal["qk", "scores", "pattern"], ...] = ("qk", "scores", "pattern")
FUSED_QUERIES = 256  # that share one explicit mask, in a fused kernel that needs one

# Which inner results stay in float32: neither, both, or the one named.
Upcast = bool | Literal["qk", "scores"]


class Tap(Protocol):
    """How an unfused attention kernel shows its inner results."""

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        """Report `"qk"`, `"scores"` or `"pattern"`. Go on with the tensor that comes back."""

    def softmax(self, scores: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Run the block's chosen softmax kernel, and report the result as `"pattern"`."""


def inner_dtype(result: str, dtype: torch.dtype, upcast: Upcast) -> torch.dtype:
    """The dtype of an inner result in a unit of `dtype`. The pattern has that of the scores."""
    stays_wide = upcast in (True, "qk" if result == "qk" else "scores")
    return at_least_float32(dtype) if stays_wide else dtype


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """`a [batch, heads, m, n] @ b [batch, kv_heads, n, p]`, without repeating a shared head."""
    batch, heads, m, n = a.shape
    dtype = product_dtype(a)
    out = a.reshape(batch, b.shape[1], -1, n).to(dtype) @ b.to(dtype)
    return out.view(batch, heads, m, -1).to(a.dtype)


def scale_scores(
    qk: Tensor, distance: Tensor, scale: float, slopes: Tensor | None, softcap: float | None
) -> Tensor:
    """Scores before the mask. ALiBi promotes them to float32."""
    scores = qk * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    return scores if slopes is None else scores + masks.alibi_bias(distance, slopes)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    padding: Tensor | None = None,
    window: int | None = None,
    slopes: Tensor | None = None,
    softcap: float | None = None,
    upcast: Upcast = False,
    sinks: Tensor | None = None,
    tap: Tap | None = None,
) -> Tensor:
    qk_dtype, scores_dtype = (inner_dtype(each, q.dtype, upcast) for each in ("qk", "scores"))
    qk = grouped_product(q.to(qk_dtype), k.to(qk_dtype).mT)  # [batch, heads, queries, keys]
    if tap is not None:
        qk = tap("qk", qk)

    distance = masks.distances(q.shape[2], k.shape[2], q.device)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = scale_scores(qk, distance, scale, slopes, softcap).to(scores_dtype)
    scores.masked_fill_(~masks.visible(distance, padding, window), -torch.inf)

    if tap is None:
        pattern = pattern_of(scores, sinks)
    else:  # a tap of a user's own need not know of sinks
        pattern = tap.softmax(tap("scores", scores), *([] if sinks is None else [sinks]))
    return grouped_product(pattern.to(v.dtype), v)


def _partly(call: OpCall, tokens: slice) -> Tensor:
    """The definition for some queries, from the last reported result to the one in question."""
    (q, k, v), upcast = call.args, call.options.get("upcast", False)
    distance, seen = visibility(call, tokens)
    found = {name: value[:, :, tokens] for name, value in call.reported.items()}
    if not found:
        dtype = inner_dtype("qk", q.dtype, upcast)
        found["qk"] = grouped_product(q[:, :, tokens].to(dtype), k.to(dtype).mT)
    if call.result != "qk" and found.keys() == {"qk"}:
        scores = _scaled(call, found["qk"], distance).to(inner_dtype("scores", q.dtype, upcast))
        found["scores"] = scores.masked_fill(~seen, -torch.inf)
    if call.result not in found and "pattern" not in found:
        found["pattern"] = pattern_of(found["scores"], call.options.get("sinks"))
    if call.result in found:
        return found[call.result]
    return grouped_product(found["pattern"].to(v.dtype), v)


def visibility(call: OpCall, tokens: slice) -> tuple[Tensor, Tensor]:
    """How far each key is from these queries, and whether they see it.

    The option `mask` stands for a faulty mask. It maps the distances and the right mask to its own.
    """
    q, k, _ = call.args
    distance = masks.distances(q.shape[2], k.shape[2], q.device, tokens)
    seen = masks.visible(distance, call.options.get("padding"), call.options.get("window"))
    return distance, call.options["mask"](distance, seen) if "mask" in call.options else seen


def _scale_of(call: OpCall) -> float:
    scale = call.options.get("scale")
    return float(call.args[0].shape[-1] ** -0.5 if scale is None else scale)


def _scaled(call: OpCall, qk: Tensor, distance: Tensor) -> Tensor:
    """The option `shift` is an error in the scores, which only a misreading has."""
    slopes = call.options.get("slopes")
    slopes = None if slopes is None else slopes.to(at_least_float32(qk.dtype))
    scores = scale_scores(qk, distance, _scale_of(call), slopes, call.options.get("softcap"))
    return scores + call.options["shift"] if "shift" in call.options else scores


def _moot(options: Mapping[str, Any], dtype: torch.dtype, width: int) -> Iterator[str]:
    if options.get("scale") == width**-0.5:
        yield "scale"
    if dtype == torch.float32:
        yield "upcast"


def _scratch(extent: Extent) -> int:
    """Beside the inner results themselves, which are sites."""
    (batch, heads, tokens, _), (_, kv_heads, keys, _), _ = extent.shapes
    has = extent.options.get
    widened = WIDE * (2 * extent.cells + 2 * torch.Size(extent.shapes[1]).numel())
    if extent.fused:  # a bias, or PyTorch's unfused path for shared KV heads, is for each head
        by_head = has("slopes") or kv_heads < heads
        mask = batch * min(tokens, FUSED_QUERIES) * keys * WIDE
        return widened + 3 * mask * (heads if by_head else 1)
    inner = WIDE if has("upcast") else extent.itemsize
    per_cell = 2 * WIDE if inner < WIDE or has("slopes") else 0  # the softmax's input and output
    per_cell += 2 * inner if has("softcap") or has("sinks") else 0
    return widened + batch * heads * tokens * keys * per_cell + tokens * keys * WIDE


# The rounding rule. An inner result that the kernel reported is taken as it was, so that each is
# judged on its own.


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    distance, seen = visibility(call, tokens)
    given = {name: value[:, :, tokens].double() for name, value in call.reported.items()}

    if "pattern" in given:
        return _mix(call, given["pattern"], None, p)
    doubt = None  # how far rounding can move each score
    if "scores" in given:
        scores = given["scores"]
    else:
        product = Truth(given["qk"], torch.zeros(())) if "qk" in given else _qk(call, tokens, p)
        if call.result == "qk":
            return Truth(product.value, 2 * product.slack + 2 * p.u * product.value.abs(), seen)
        scores, doubt = _scores(call, product, distance, p)
        if call.result == "scores":
            return Truth(scores, 3 * doubt, seen)
        scores, doubt = scores.masked_fill(~seen, -torch.inf), doubt.masked_fill(~seen, 0)

    keys = slice(scores.shape[-1])
    if (sinks := call.options.get("sinks")) is not None:  # a kernel may round them too
        doubt = with_sinks(torch.zeros_like(scores) if doubt is None else doubt, p.u * sinks.abs())
        scores = with_sinks(scores, sinks)
    pattern = scores.softmax(-1)
    moved = None if doubt is None else _pattern_range(scores, pattern, doubt)
    if call.result == "pattern":
        slack = softmax_slack(scores, pattern, p) + (0 if moved is None else moved)
        return Truth(pattern[..., keys], slack[..., keys])
    return _mix(call, pattern[..., keys], moved, p)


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
    value = grouped_product(q, k)
    terms = grouped_product(q.square(), k.square()).sqrt()
    return Truth(value, p.u * terms + summing(q.shape[-1]) / 2 * (terms + value.abs()))


def _scores(call: OpCall, product: Truth, distance: Tensor, p: Precision) -> tuple[Tensor, Tensor]:
    options, slopes, scale = call.options, call.options.get("slopes"), _scale_of(call)
    scores = _scaled(call, product.value, distance)
    doubt = (product.slack + 2 * p.u * product.value.abs()) * abs(scale) + p.tiny
    if options.get("softcap") is not None:
        doubt = doubt + p.chain * scores.abs()
    if slopes is not None:  # the bias may be built in float32 from absolute positions
        positions = distance[:, :1]
        doubt = doubt + 2 * slopes.double().abs()[:, None, None] * (
            p.u * distance.abs() + U32 * positions
        )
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
    """The weighted sum of the values. `moved` is the doubt in the weights, a sink's included."""
    v = call.args[2].double()
    z, squares = grouped_product(pattern, v), v.square()
    weights = (pattern + p.tiny / p.u * (pattern != 0)).square()
    terms = grouped_product(weights, squares).sqrt()
    slack = p.of_sum(v.shape[2]) * (terms + z.abs())
    if "pattern" not in call.reported:  # the softmax's own rounding
        slack = slack + (p.u + 32 * U32) * (terms + z.abs())
    if moved is not None:
        m = moved.square()  # the weights still sum to 1, and a sink's value is zero
        of_keys = m[..., : v.shape[2]]
        spread = grouped_product(of_keys, squares) - 2 * z * grouped_product(of_keys, v)
        slack = slack.hypot((spread + z.square() * m.sum(-1, keepdim=True)).clamp(min=0).sqrt())
    # A non-finite key or value reaches the other tokens in a way that differs between kernels.
    sound = (call.args[1].isfinite() & call.args[2].isfinite()).flatten(1).all(1)
    return Truth(z, slack, sound[:, None, None, None])


def _intermediates(call: OpCall, tokens: slice) -> Iterator[Intermediate]:
    if "scores" in call.reported or "pattern" in call.reported:
        return
    q, k = call.args[0][:, :, tokens].double(), call.args[1].double().mT
    distance, seen = visibility(call, tokens)
    qk_dtype, scores_dtype = (
        inner_dtype(each, call.dtype, call.options.get("upcast", False))
        for each in ("qk", "scores")
    )
    product = grouped_product(q, k)
    qk = call.reported["qk"][:, :, tokens].double() if call.reported else product
    if call.result != "qk" and not call.reported:
        yield Intermediate("the product of q and k", product * seen, qk_dtype)
    if call.result not in ("qk", "scores"):
        yield Intermediate("the scaled score", _scaled(call, qk, distance) * seen, scores_dtype)
    if not call.reported:  # whether a partial sum overflows depends on the order of its terms
        terms = grouped_product(q.abs(), k.abs()) * seen
        yield Intermediate("the terms of q·k, added as magnitudes", terms, torch.float32)
    if call.result != "qk":
        words = "the product of q and a masked key, which this kernel lets through its mask"
        yield Intermediate(words, product * ~seen, qk_dtype, masked=True)


# Conformance.


def _cases() -> Iterator[Case]:
    op = "attention"
    yield Case(op, "one element", (1, 1, 1, 1))
    yield Case(op, "prompt", (2, 3, 7, 16))
    yield Case(op, "odd head size", (1, 2, 5, 21))
    yield Case(op, "head size 256", (1, 2, 5, 256), kv_heads=1)
    yield Case(op, "long prompt", (1, 1, 150, 64), quick=True)
    yield Case(op, "shared KV heads", (2, 6, 5, 16), kv_heads=2, quick=True)
    yield Case(op, "one KV head", (1, 3, 5, 16), kv_heads=1)
    yield Case(op, "decoding", (2, 4, 1, 16), layout="cache", size=70, kv_heads=2, quick=True)
    yield Case(op, "decoding, many keys", (1, 2, 1, 16), layout="cache", size=1100, kv_heads=1)
    yield Case(op, "decoding, 18 heads to a KV head", (1, 18, 1, 16), size=9, kv_heads=1)
    yield Case(op, "several queries after a cache", (1, 2, 4, 16), layout="cache", size=67)
    for layout in VIEWS:
        yield Case(op, f"{layout} view", (1, 2, 5, 16), layout=layout)
    yield Case(op, "offsets past 2^31", (3, 1, 2, 16), layout="far")
    yield Case(op, "large scores", (1, 2, 3, 16), spread=400)
    yield Case(op, "tiny scores", (1, 2, 5, 16), spread=1e-4)

    options: dict[str, Any] = {
        "scale": 0.37,
        "padding": (0, 3),
        "window": 8,
        "slopes": True,
        "softcap": 2.0,
        "upcast": True,
    }
    for name, value in options.items():
        yield Case(op, f"{name}, prompt", (2, 2, 20, 16), {name: value}, kv_heads=1)
        yield Case(op, f"{name}, decoding", (2, 2, 1, 16), {name: value}, "cache", size=20)
    yield Case(op, "all options", (2, 4, 9, 16), options, size=14, kv_heads=2, quick=True)
    yield Case(op, "all options, decoding", (2, 4, 1, 16), options, size=14, kv_heads=2)
    yield Case(op, "sinks, prompt", (2, 4, 20, 16), {"sinks": True}, kv_heads=2)
    yield Case(op, "sinks, decoding", (2, 4, 1, 16), {"sinks": True}, "cache", size=70, kv_heads=2)
    masked = {"sinks": True, "window": 8, "padding": (0, 3)}
    yield Case(op, "sinks, window and padding", (2, 4, 20, 16), masked, kv_heads=2, quick=True)
    far_back = {"window": 70, "padding": (0, 90)}
    yield Case(op, "decoding, many masked keys", (2, 1, 1, 16), far_back, "cache", size=140)
    yield Case(op, "a window past the first tile", (1, 1, 140, 16), {"window": 40})
    yield Case(op, "padding past the first tile", (2, 1, 3, 16), {"padding": (0, 70)}, size=80)
    yield Case(op, "slopes past 256 tokens", (1, 2, 3, 16), {"slopes": True}, size=1100)

    for n_keys in (3, 20):  # PyTorch's CPU kernels take another path for few keys
        shape, last = (1, 2, 1, 16), (0, 1, n_keys - 1, 4)
        yield Case(
            op, f"NaN query, {n_keys} keys", shape, size=n_keys, plant=(0, (0, 1, 0, 4), nan)
        )
        yield Case(op, f"NaN key, {n_keys} keys", shape, size=n_keys, plant=(1, last, nan))
        yield Case(op, f"NaN value, {n_keys} keys", shape, size=n_keys, plant=(2, last, nan))
        yield Case(
            op, f"+inf query, {n_keys} keys", shape, size=n_keys, plant=(0, (0, 1, 0, 4), inf)
        )
    yield Case(op, "NaN in the first key", (1, 2, 5, 16), plant=(1, (0, 0, 0, 4), nan))
    yield from _long_cases()


def _long_cases() -> Iterator[Case]:
    """Each option has cases of its own, since a kernel may support any subset of them.

    A whole prompt costs the square of its length, so the longest cases have few queries.
    """
    case = partial(Case, "attention", long=True)
    # Mild scores, or the unluckiest of thousands of rows would use up bfloat16's tolerance.
    prompt = partial(case, spread=0.7)
    yield prompt("a prompt of thousands", (1, 1, 4_200, 16))
    for name, value in {"window": 2_100, "padding": (1_100,), "slopes": True}.items():
        yield prompt(f"{name}, a prompt of thousands", (1, 1, 2_300, 16), {name: value})

    options = {"scale": 0.2, "window": 4_200, "padding": (0, 4_300), "slopes": True, "softcap": 2.0}
    chosen = {f"{name}, ": {name: value} for name, value in options.items()}
    for prefix, each in {"": {}, **chosen, "all options, ": options}.items():
        cached = partial(case, options=each, layout="cache", size=LONG, kv_heads=1)
        yield cached(f"{prefix}decoding after thousands", (2, 16, 1, 16))
        yield cached(f"{prefix}queries after thousands", (2, 2, 20, 16))

    cached = partial(case, layout="cache", kv_heads=1)
    yield cached("decoding after tens of thousands", (1, 16, 1, 16), size=VERY_LONG)
    yield cached("decoding after thousands, 2 KV heads", (1, 6, 1, 128), size=4_200, kv_heads=2)
    yield cached("hundreds of queries after thousands", (1, 4, 270, 64), size=2_300, kv_heads=2)
    yield cached("NaN far back in the keys", (1, 2, 1, 16), size=LONG, plant=(1, (0, 0, 9, 4), nan))
    for name, at in (("an early", 5), ("a late", LONG - 50)):
        peak = partial(cached, size=LONG, plant=(1, (0, 0, at, 3), 4_000))
        yield peak(f"{name} peak, decoding", (1, 16, 1, 16))
        yield peak(f"{name} peak, several queries", (1, 1, 20, 16))


def _example(case: Case, noise: Noise, options: dict[str, Any]) -> list[Any]:
    batch, heads, tokens, width = case.shape
    n_keys = case.size or tokens
    k, v = (noise(batch, case.kv_heads or heads, n_keys, width) for _ in "kv")
    options["scale"] = options["scale"] or width**-0.5
    if case.long:
        _make_far_keys_count(k, v, options)
    if options["slopes"]:
        head = torch.arange(heads, dtype=torch.float32)
        # A steep slope would hide all but the last few keys of a long case.
        options["slopes"] = 3 / n_keys * 2 ** (head % 4) if case.long else 0.7 ** (head + 1)
    if options["sinks"]:
        options["sinks"] = 2 + noise(heads)
    if options["padding"]:
        options["padding"] = torch.arange(n_keys) < torch.tensor(options["padding"])[:, None]
        k, v = (x.masked_fill(options["padding"][:, None, :, None], 0) for x in (k, v))
    return [k, v]


def _make_far_keys_count(k: Tensor, v: Tensor, options: Mapping[str, Any]) -> None:
    """Over thousands of random keys, all tiles look alike and one key is lost in the rounding.

    So the scores drift with position, up for some queries and down for others, which moves a tiled
    kernel's running maximum. And the keys at each edge get values that show in the output.
    """
    n_keys = k.shape[2]
    k[..., 0] += torch.linspace(-3, 3, n_keys)
    edges = {0, n_keys, *(options["padding"] or ()), n_keys - (options["window"] or 0)}
    edges |= {2**power for power in range(8, n_keys.bit_length())}
    beside = {key for edge in edges for key in (edge - 1, edge) if 0 <= key < n_keys}
    v[:, :, sorted(beside)] *= n_keys**0.5 / 2


# Misreadings, of attention itself, its mask and its cache.


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    options = op.options

    def tiled(xs: Sequence[Tensor]) -> Sequence[Tensor]:
        heads = xs[0].shape[1]
        return [xs[0], *(x.repeat(1, heads // x.shape[1], 1, 1) for x in xs[1:3]), *xs[3:]]

    words = "it matches KV heads that are tiled (0, 1, 0, 1), and not repeated (0, 0, 1, 1)"
    yield fixed("kv_head_order", words, replace(op, before=tiled))
    yield Misreading(
        "attention_scale",
        "it matches an attention scale of {}, and the model's is {right}",
        lambda scale: op.with_options(scale=scale),
        [options["scale"] * 2**power for power in (-5, -3, -2, -1, 1, 2, 3, 5)],
        options["scale"],
        "log",
    )
    cap = options.get("softcap")
    yield other_cap("scores", cap, lambda value: op.with_options(softcap=value))
    if cap:
        words = f"it matches scores without their cap of {cap:g}"
        yield fixed("softcap", words, op.with_options(softcap=None))
    if options.get("sinks") is not None:
        yield fixed("sinks", "it matches attention without its sinks", op.with_options(sinks=None))
    if options.get("slopes") is not None:
        yield from _alibi(op, clues)
    yield from _masks(op, clues)


def _alibi(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    yield fixed("alibi", "it matches scores without ALiBi", op.with_options(slopes=None))
    if clues.past:  # the positions of the earlier keys are not at hand
        return
    slopes, keys = op.options["slopes"][:, None, None], op.tokens.positions[:, None, None]
    for dtype in HALVES:
        words = f"ALiBi counted from the start and rounded to {dtype_name(dtype)}"
        for what, each in ((words, slopes), (f"{words}, as its slopes are", slopes.to(dtype))):
            shift = (each * keys).to(dtype).float() - slopes * keys
            yield fixed("alibi", f"it matches {what}", op.with_options(shift=shift))


def _masks(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    window, padding = op.options.get("window"), op.tokens.padding
    real = True if padding is None else ~padding[:, None, None]
    words = "it matches attention that also sees later tokens"
    yield fixed("not_causal", words, op.with_options(mask=lambda d, seen: seen | (d < 0) & real))
    if prompt := op.tokens.prompt_length:  # later tokens are there only within the prompt

        def ahead(distance: Tensor, seen: Tensor) -> Tensor:
            return seen | (distance < 0) & real & (distance[:, :1] - distance < prompt)

        yield fixed("not_causal", f"{words} of the prompt", op.with_options(mask=ahead))
    if padding is not None:
        unmasked = replace(op, tokens=replace(op.tokens, padding=None))
        yield fixed("padding", "it matches attention that also sees the padding", unmasked)
    if window:
        words = f"it matches attention without its window of {window}"
        yield fixed("window", words, op.with_options(window=None))
    # A window of n first shows at token n, or a little later if rounding hides its start.
    pads = 0 if padding is None else int(padding.sum(1).max())
    sizes = {*range(clues.token - 12, clues.token + 1), clues.token - pads}
    sizes |= {2**power for power in range(clues.token.bit_length())}
    sizes |= {window + more for more in (-1, 1, 2, window)} if window else set()
    yield Misreading(
        "window",
        "it matches a window of {} keys, and the model has " + ("{right}" if window else "none"),
        lambda size: op.with_options(window=int(size)),
        sorted(size for size in sizes if size > 0 and size != window),
        window,
    )
    for start in [prompt] if prompt else range(max(1, clues.token - 2), clues.token + 1):
        yield from _stale(op, start)


def _stale(op: BoundOp, prompt: int) -> Iterator[Misreading]:
    def hiding(hidden: Callable[[Tensor, Tensor], Tensor]) -> BoundOp:
        def mask(distance: Tensor, seen: Tensor) -> Tensor:
            query = distance[:, :1]
            return seen & ~((query >= prompt) & hidden(distance, query - distance))

        return op.with_options(mask=mask)

    def zeroed(xs: Sequence[Tensor]) -> Sequence[Tensor]:
        old = (torch.arange(xs[1].shape[2]) < prompt)[:, None]
        return [xs[0], xs[1] * old, xs[2] * old, *xs[3:]]

    for words, changed in {
        "holds no earlier decoded token": hiding(lambda d, key: (key >= prompt) & (d > 0)),
        "holds no decoded token": hiding(lambda d, key: key >= prompt),
        "lacks the current token": hiding(lambda d, key: d == 0),
        "lacks the token before": hiding(lambda d, key: (key >= prompt) & (d == 1)),
        "has lost the prompt": hiding(lambda d, key: key < prompt),
        "has lost all earlier tokens": hiding(lambda d, key: d > 0),
        "holds zeros for the decoded tokens": replace(op, before=zeroed),
    }.items():
        yield fixed(
            "stale_cache", f"from token {prompt} on, it matches a cache that {words}", changed
        )


OP = Op(
    name="attention",
    arguments={"q": "activation", "k": "state", "v": "state"},
    options={
        "scale": None,
        "padding": None,
        "window": None,
        "slopes": None,
        "softcap": None,
        "upcast": False,
        "sinks": None,
        "tap": None,
    },
    # Naming `tap` marks a kernel as unfused. One that was written without `sinks` would drop them.
    must_name=("tap", "sinks"),
    definition=attention,
    moot=_moot,
    scratch=_scratch,
    rule=_rule,
    intermediates=_intermediates,
    partly=_partly,
    cases=tuple(_cases()),
    timed_cases=(
        Case("attention", "prompt, 32 × 4096 × 128", (1, 32, 4096, 128)),
        Case("attention", "decoding, 32 × 4096 × 128", (1, 32, 1, 128), size=4096),
    ),
    example=_example,
    tolerances=(2e-5, 6e-3, 4.8e-2),
    misreadings=_misreadings,
)
