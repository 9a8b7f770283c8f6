"""Misreadings of the ops that take each token by itself."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from llmlab.inspect.replaying.misreadings.common import Clues, Misreading, caps, fixed
from llmlab.inspect.replaying.operation import Operation
from llmlab.kernels.eager import ACTIVATIONS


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
        yield Misreading("scale_factor", words, change, (0, 0.1, 0.5, 2, 10, 1000), 1.0, "linear")


def both_scaled(operation: Operation) -> Misreading:
    words = "it matches the gate and up projections both multiplied by {}"
    return next(scalings(operation))._replace(words=words, together=True)


def reordered(operation: Operation, order: Tensor) -> Misreading:
    start = ", ".join(map(str, order[:4].tolist()))
    words = f"it matches the right values with their channels in the order {start}, …"
    changed = replace(operation, after=lambda out: out[..., order])
    return fixed("channel_order", words, changed)


def of_softcap(op: Operation, clues: Clues) -> Iterator[Misreading]:
    words = f"it matches logits without their cap of {op.number:g}"
    yield fixed("softcap", words, replace(op, op="scale", number=1.0))
    yield from caps("logits", op.number, lambda cap: replace(op, number=cap))


def of_norm(op: Operation, clues: Clues) -> Iterator[Misreading]:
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
    yield fixed("norm_kind", words, replace(op, op=other, options={}, weight=weight + right))
    yield from _bias(op)


def _bias(op: Operation) -> Iterator[Misreading]:
    if op.bias is not None:
        yield fixed("bias_dropped", "it matches the op without its bias", replace(op, bias=None))


def of_linear(op: Operation, clues: Clues) -> Iterator[Misreading]:
    weight = op.weight
    assert weight is not None
    yield from _bias(op)
    if op.site.unit == "head":  # a copy of its matrix would double the memory
        return
    words = "it matches the weight transposed"
    if len(weight) == weight.shape[1]:
        yield fixed("weight_transposed", words, replace(op, weight=weight.T))
    else:
        for order, flipped in (
            ("after", weight.view(weight.shape[::-1]).T),
            ("before", weight.T.reshape(weight.shape)),
        ):
            clause = f"{words} {order} it is reshaped"
            yield fixed("weight_transposed", clause, replace(op, weight=flipped))


def swapped(gate: Operation, up: Operation) -> Misreading:
    words = "it matches the gate and up projections in each other's place"
    return fixed("gate_up_swapped", words, replace(gate, weight=up.weight, bias=up.bias))


def of_activation(op: Operation, clues: Clues) -> Iterator[Misreading]:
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
            yield fixed("activation", words, changed)
    if len(op.reads) == 2:
        words = "it matches the activation of the up projection, and not of the gate"
        yield fixed("gate_up_swapped", words, replace(op, before=lambda xs: xs[::-1]))


def of_add(op: Operation, clues: Clues) -> Iterator[Misreading]:
    if op.site.unit != "embed" and op.site.part_of is None:
        words = "it matches the residual stream alone, with nothing added to it"
        yield fixed("skipped", words, replace(op, before=lambda xs: [0 * xs[0], xs[1]]))
        words = "it matches the sublayer's output alone, without the residual stream"
        yield fixed("residual_dropped", words, replace(op, before=lambda xs: [xs[0], 0 * xs[1]]))
