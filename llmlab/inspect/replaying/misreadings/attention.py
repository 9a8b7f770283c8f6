"""Misreadings of attention, its mask and its cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.replaying.misreadings.common import HALVES, Clues, Misreading, caps, fixed
from llmlab.inspect.replaying.operation import Operation


def of_attention(op: Operation, clues: Clues) -> Iterator[Misreading]:
    options, heads = op.options, op.site.heads

    def tiled(xs: Sequence[Tensor]) -> Sequence[Tensor]:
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
    yield from caps("scores", cap, lambda value: op.with_options(softcap=value))
    if cap:
        words = f"it matches scores without their cap of {cap:g}"
        yield fixed("softcap", words, op.with_options(softcap=None))
    if options.get("slopes") is not None:
        yield from _alibi(op, clues)
    yield from _masks(op, clues)


def _alibi(op: Operation, clues: Clues) -> Iterator[Misreading]:
    yield fixed("alibi", "it matches scores without ALiBi", op.with_options(slopes=None))
    if clues.past:  # the positions of the earlier keys are not at hand
        return
    slopes, keys = op.options["slopes"][:, None, None], op.tokens.positions[:, None, None]
    for dtype in HALVES:
        words = f"ALiBi counted from the start and rounded to {dtype_name(dtype)}"
        for what, each in ((words, slopes), (f"{words}, as its slopes are", slopes.to(dtype))):
            shift = (each * keys).to(dtype).float() - slopes * keys
            yield fixed("alibi", f"it matches {what}", op.with_options(shift=shift))


def _masks(op: Operation, clues: Clues) -> Iterator[Misreading]:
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
        yield fixed(
            "stale_cache", f"from token {prompt} on, it matches a cache that {words}", changed
        )
