"""The ways in which code is known to misread each op."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.replaying.operation import NORMS, Operation
from llmlab.kernels.eager import ACTIVATIONS


class Misreading(NamedTuple):
    kind: str
    words: str  # a clause. "{}" stands for the number, and "{right}" for the right one
    change: Callable[[float], Operation]
    guesses: Sequence[float] = ()  # none if there is no number
    right: float | None = None
    fit: Literal["linear", "log"] | None = None  # None takes the best guess as it is


class Clues(NamedTuple):
    """What the wrong values suggest."""

    token: int  # the first wrong one, counted among the keys
    offsets: Sequence[int] = ()  # of a rotary position


def misreadings(operation: Operation, clues: Clues) -> Iterator[Misreading]:
    of_op = {
        "rope": _rope,
        "attention": _attention,
        "linear": _linear,
        "activation": _activation,
        "embedding": _embedding,
        "softcap": _softcap,
        "add": _add,
        **dict.fromkeys(NORMS, _norm),
    }
    if operation.op in of_op:
        yield from of_op[operation.op](operation, clues)


def scalings(operation: Operation) -> Iterator[Misreading]:
    """A factor in a weight, such as a quantised one's scale, spares the bias."""
    name = operation.site.shown_as.removeprefix(f"blocks.{operation.site.block}.")
    changes = {name: lambda factor: replace(operation, after=lambda out: out * factor)}
    if operation.op == "linear" and operation.bias is not None:
        changes[f"the weight of {name}"] = lambda factor: replace(
            operation, before=lambda xs: [xs[0] * factor]
        )
    for what, change in changes.items():
        words = f"it matches {what} multiplied by {{}}"
        yield Misreading("scale_factor", words, change, (0.1, 0.5, 2, 10, 1000), 1.0, "linear")


def reordered(operation: Operation, order: Tensor) -> Misreading:
    start = ", ".join(map(str, order[:4].tolist()))
    words = f"it matches the right values with their channels in the order {start}, …"
    changed = replace(operation, after=lambda out: out[..., order])
    return _fixed("channel_order", words, changed)


def _fixed(kind: str, words: str, changed: Operation) -> Misreading:
    return Misreading(kind, words, lambda _: changed)


def _rope(op: Operation, clues: Clues) -> Iterator[Misreading]:
    rotary = op.rotary
    assert rotary is not None
    pairs = ["the two halves of each head", "neighbouring channels"]
    right, other = pairs[::-1] if op.options["interleaved"] else pairs
    words = f"it matches a rotation that pairs {other}, and the model pairs {right}"
    yield _fixed("rope_pairing", words, op.with_options(interleaved=not op.options["interleaved"]))
    order = torch.arange(op.site.width)
    order[: rotary.dims] = order[: rotary.dims].view(2, -1).T.flatten()
    yield _fixed(
        "rope_pairing",
        "it matches a rotation of halves on weights that were permuted for neighbouring pairs",
        replace(op, before=lambda xs: [xs[0][..., order]], after=lambda x: x[..., order.argsort()]),
    )

    plain = replace(rotary, divisors=(), amplitude=1.0, threshold=None)
    bases = [10 ** (power / 3) for power in range(5, 23)]
    words = "it matches a rotary base of {}, and the config says {right}"
    for start in dict.fromkeys([rotary, plain]):
        yield Misreading(
            "rope_base",
            words if start is rotary else "it matches a rotary base of {} with no scaling",
            lambda base, start=start: replace(op, rotary=replace(start, base=base)),  # type: ignore[misc]
            bases,
            rotary.base,
            "log",
        )
    if plain != rotary:
        words = "it matches a rotation without the scaling that the config asks for"
        yield _fixed("rope_scaling", words, replace(op, rotary=plain))
    yield Misreading(
        "rope_scaling",
        "it matches rotary positions divided by {}",
        lambda by: replace(op, rotary=replace(plain, divisors=(by,) * (rotary.dims // 2))),
        [2 ** (power / 2) for power in range(-4, 11)],
        1.0,
        "log",
    )
    yield _fixed("rope_missing", "it matches no rotation at all", _moved(op, lambda at: at * 0))
    yield _fixed("rope_sign", "it matches a rotation the other way round", _moved(op, Tensor.neg))
    sizes = {op.site.width, op.site.width // 4 * 2, op.site.width // 8 * 2} - {0, rotary.dims}
    yield Misreading(
        "rope_dims",
        "it matches a rotation of {} channels of each head, and the config says {right}",
        lambda dims: replace(op, rotary=replace(plain, dims=int(dims))),
        sorted(sizes),
        rotary.dims,
    )
    yield from _offsets(op, clues)


def _moved(op: Operation, move: Callable[[Tensor], Tensor]) -> Operation:
    return replace(op, tokens=replace(op.tokens, positions=move(op.tokens.positions)))


def _offsets(op: Operation, clues: Clues) -> Iterator[Misreading]:
    prompt = op.tokens.prompt_length or clues.token
    near = {*range(-8, 9), *clues.offsets, prompt, -prompt} - {0}
    words = "it matches positions that are off by {}"
    yield Misreading(
        "position_offset", words, lambda n: _moved(op, lambda at: at + int(n)), [*near]
    )
    if 0 < prompt < op.tokens.positions.shape[1]:
        decoded = torch.arange(op.tokens.positions.shape[1]) >= prompt
        yield Misreading(
            "position_offset",
            f"{words} from token {prompt} on",
            lambda n: _moved(op, lambda at: at + int(n) * decoded),
            [*near],
        )
        yield _fixed(
            "position_offset",
            f"it matches the position 0 for every token from {prompt} on",
            _moved(op, lambda at: at * ~decoded),
        )


def _embedding(op: Operation, clues: Clues) -> Iterator[Misreading]:
    if op.weight is not None and op.weight.ndim == 2:
        yield from _offsets(op, clues)


def _attention(op: Operation, clues: Clues) -> Iterator[Misreading]:
    options, heads = op.options, op.site.heads

    def tiled(xs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [xs[0], *(x.repeat(1, heads // x.shape[1], 1, 1) for x in xs[1:3]), *xs[3:]]

    words = "it matches KV heads that are tiled (0, 1, 0, 1), and not repeated (0, 0, 1, 1)"
    yield _fixed("kv_head_order", words, replace(op, before=tiled))
    yield Misreading(
        "attention_scale",
        "it matches an attention scale of {}, and the model's is {right}",
        lambda scale: op.with_options(scale=scale),
        [options["scale"] * 2**power for power in (-5, -3, -2, -1, 1, 2, 3, 5)],
        options["scale"],
        "log",
    )
    cap = options.get("softcap")
    yield from _caps("scores", cap, lambda value: op.with_options(softcap=value))
    if cap:
        words = f"it matches scores without their cap of {cap:g}"
        yield _fixed("softcap", words, op.with_options(softcap=None))
    if options.get("slopes") is not None:
        yield _fixed("alibi", "it matches scores without ALiBi", op.with_options(slopes=None))
    yield from _masks(op, clues)


def _masks(op: Operation, clues: Clues) -> Iterator[Misreading]:
    window, padding = op.options.get("window"), op.tokens.padding
    real = True if padding is None else ~padding[:, None, None]
    words = "it matches attention that also sees later tokens"
    yield _fixed("not_causal", words, op.with_options(mask=lambda d, seen: seen | (d < 0) & real))
    if padding is not None:
        unmasked = replace(op, tokens=replace(op.tokens, padding=None))
        yield _fixed("padding", "it matches attention that also sees the padding", unmasked)
    if window:
        words = f"it matches attention without its window of {window}"
        yield _fixed("window", words, op.with_options(window=None))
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
    known = op.tokens.prompt_length
    for prompt in [known] if known else range(max(1, clues.token - 2), clues.token + 1):
        yield from _stale(op, prompt)


def _stale(op: Operation, prompt: int) -> Iterator[Misreading]:
    def hiding(hidden: Callable[[Tensor, Tensor], Tensor]) -> Operation:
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
        yield _fixed(
            "stale_cache", f"from token {prompt} on, it matches a cache that {words}", changed
        )


def _caps(
    what: str, cap: float | None, change: Callable[[float], Operation]
) -> Iterator[Misreading]:
    words = f"it matches {what} capped at {{}}, and the model has " + (
        "{right}" if cap else "no cap"
    )
    yield Misreading("softcap", words, change, (0.5, 1.5, 5, 15, 50), cap, "log")


def _softcap(op: Operation, clues: Clues) -> Iterator[Misreading]:
    words = f"it matches logits without their cap of {op.number:g}"
    yield _fixed("softcap", words, replace(op, op="scale", number=1.0))
    yield from _caps("logits", op.number, lambda cap: replace(op, number=cap))


def _norm(op: Operation, clues: Clues) -> Iterator[Misreading]:
    weight = op.weight
    assert weight is not None
    yield Misreading(
        "eps",
        "it matches an epsilon of {}, and the config says {right}",
        lambda eps: replace(op, number=eps),
        (1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1),
        op.number,
        "log",
    )
    right = op.options.get("offset", 0.0)
    yield Misreading(
        "norm_offset",
        "it matches a norm that adds {} to its weight, and the model adds {right}",
        lambda offset: replace(op, weight=weight + (offset - right)),
        (right - 1, right + 1),
        right,
    )
    other = "layer_norm" if op.op == "rms_norm" else "rms_norm"
    words = f"it matches {'a layer' if other == 'layer_norm' else 'an RMS'} norm in its place"
    yield _fixed("norm_kind", words, replace(op, op=other, options={}, weight=weight + right))
    yield from _bias(op)


def _bias(op: Operation) -> Iterator[Misreading]:
    if op.bias is not None:
        yield _fixed("bias_dropped", "it matches the op without its bias", replace(op, bias=None))


def _linear(op: Operation, clues: Clues) -> Iterator[Misreading]:
    weight = op.weight
    assert weight is not None
    yield from _bias(op)
    if op.site.unit == "head":  # a copy of its matrix would double the memory
        return
    words = "it matches the weight transposed"
    if len(weight) == weight.shape[1]:
        yield _fixed("weight_transposed", words, replace(op, weight=weight.T))
    else:
        for order, flipped in (
            ("after", weight.view(weight.shape[::-1]).T),
            ("before", weight.T.reshape(weight.shape)),
        ):
            clause = f"{words} {order} it is reshaped"
            yield _fixed("weight_transposed", clause, replace(op, weight=flipped))


def swapped(gate: Operation, up: Operation) -> Misreading:
    words = "it matches the gate and up projections in each other's place"
    return _fixed("gate_up_swapped", words, replace(gate, weight=up.weight, bias=up.bias))


def _activation(op: Operation, clues: Clues) -> Iterator[Misreading]:
    quick = replace(
        op.with_options(kind="silu"),
        before=lambda xs: [1.702 * xs[0], *xs[1:]],
        after=lambda out: out / 1.702,
    )
    squared = replace(
        op.with_options(kind="relu"),
        before=lambda xs: [xs[0], xs[0] * xs[1] if xs[1:] else xs[0]],
    )
    others = {kind: op.with_options(kind=kind) for kind in ACTIVATIONS}
    for kind, changed in (others | {"quick_gelu": quick, "relu²": squared}).items():
        if kind != op.options["kind"]:
            words = f"it matches the activation {kind}, and the config says {op.options['kind']}"
            yield _fixed("activation", words, changed)
    if len(op.reads) == 2:
        words = "it matches the activation of the up projection, and not of the gate"
        yield _fixed("gate_up_swapped", words, replace(op, before=lambda xs: xs[::-1]))


def _add(op: Operation, clues: Clues) -> Iterator[Misreading]:
    if op.site.unit != "embed" and op.site.part_of is None:
        words = "it matches the sublayer's output alone, without the residual stream"
        yield _fixed("residual_dropped", words, replace(op, before=lambda xs: [xs[0], 0 * xs[1]]))
