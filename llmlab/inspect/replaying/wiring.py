"""Misreadings of how the ops of a block are wired together. Those of one op are in its file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.wording import spell
from llmlab.kernels.contract.misreading import Misreading, fixed


def scalings(operation: Operation) -> Iterator[Misreading]:
    """A factor in a weight, such as a quantised one's scale, spares the bias."""
    name = operation.site.shown_as.removeprefix(f"blocks.{operation.site.block}.")
    changes = {name: lambda factor: replace(operation, after=lambda out: out * factor)}
    if operation.op == "linear" and operation.constants.get("bias") is not None:
        changes[f"the weight of {name}"] = lambda factor: replace(
            operation, before=lambda xs: [xs[0] * factor]
        )
    for what, change in changes.items():
        words = f"it matches {what} multiplied by {{}}"
        yield Misreading("scale_factor", words, change, (0, 0.1, 0.5, 2, 10, 1000), 1.0, "linear")


def of_update_scale(op: Operation) -> Iterator[Misreading]:
    """One constant scales every sublayer's output before the residual sum, so all err alike."""
    if op.op == "scale" and op.site.part_of is not None:
        own = spell(op.constants["factor"])
        words = f"it matches a sublayer's output multiplied by {{}}, on top of the model's {own}"
        yield next(scalings(op))._replace(words=words)


def both_scaled(operation: Operation) -> Misreading:
    words = "it matches the gate and up projections both multiplied by {}"
    return next(scalings(operation))._replace(words=words, together=True)


def reordered(operation: Operation, order: Tensor) -> Misreading:
    start = ", ".join(map(str, order[:4].tolist()))
    words = f"it matches the right values with their channels in the order {start}, …"
    changed = replace(operation, after=lambda out: out[..., order])
    return fixed("channel_order", words, changed)


def swapped(gate: Operation, up: Operation) -> Misreading:
    words = "it matches the gate and up projections in each other's place"
    return fixed("gate_up_swapped", words, replace(gate, constants=up.constants))


def of_gate(op: Operation) -> Iterator[Misreading]:
    if op.op == "sigmoid" and op.n_inputs == 2:
        words = f"it matches {op.site.local} without its sigmoid gate"
        yield fixed("gate_dropped", words, computing(op, lambda xs: xs[1]))


def computing(op: Operation, formula: Callable[[Sequence[Tensor]], Tensor]) -> Operation:
    """An op that gives a short formula of the same inputs, and may round as one does."""

    def before(xs: Sequence[Tensor]) -> list[Tensor]:
        return [formula([x.to(at_least_float32(x.dtype)) for x in xs])]

    return replace(op, op="scale", constants={"factor": 1.0}, options={}, before=before)


def of_residual_sum(op: Operation) -> Iterator[Misreading]:
    if op.op == "add" and op.site.holds == "residual" and op.site.part_of is None:
        words = "it matches the residual stream alone, with nothing added to it"
        yield fixed("skipped", words, replace(op, before=lambda xs: [0 * xs[0], xs[1]]))
        words = "it matches the sublayer's output alone, without the residual stream"
        yield fixed("residual_dropped", words, replace(op, before=lambda xs: [xs[0], 0 * xs[1]]))
