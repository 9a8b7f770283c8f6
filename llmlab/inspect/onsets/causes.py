"""Why an op turned finite inputs into a non-finite output."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.errors import CheckpointError
from llmlab.inspect.judging.errors import truth
from llmlab.inspect.judging.opcall import op_call
from llmlab.inspect.judging.probing import writes_to_weights
from llmlab.inspect.onsets.onset import Cause, Cell
from llmlab.inspect.wording import exceeds, spell
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import visibility
from llmlab.models.program.events import Batch, Call
from llmlab.models.weights.store import WeightStore
from llmlab.placement.memory import HOST

# These backends set masked scores to -inf, or compute them in float32, so a product that overflows
# in a masked cell cannot hurt them.
_SELECT_OR_WIDEN = ("eager", "sdpa", "numba", "triton")


class Finding(NamedTuple):
    cause: Cause
    words: str
    value: float | None = None

    @staticmethod
    def overflow(value: float, dtype: torch.dtype, where: str = "") -> "Finding":
        return Finding("overflow", where + exceeds(value, dtype), value)

    @staticmethod
    def overflow_on_the_way(true: float) -> "Finding":
        words = f"the true value is {spell(true)}, but a step on the way to it is out of range"
        return Finding("overflow", words, true)


def explain(call: Call, batch: Batch, cell: Cell, bad: Tensor, store: WeightStore) -> Finding:
    """The first cause that applies at `cell`. `bad` marks the non-finite outputs."""
    if finding := _weights(call, batch, cell, store):
        return finding

    def at_cell(x: Tensor) -> Tensor:
        """From one token's values, those of the cell's head, whether or not they are split."""
        return x.reshape(call.site.heads, -1)[cell.head]

    here, dtype = bad[cell.row, cell.head, cell.token].cpu(), call.output.dtype
    made, token = op_call(call).row(cell.row), slice(cell.token, cell.token + 1)
    op, exact = OPS[made.op], truth(made, token)
    true = exact.value
    if made.result in ("qk", "scores"):  # a masked cell has no true value
        true = true.masked_fill(~visibility(made, token)[1], 0)
    true = at_cell(true).masked_fill(~here, 0)
    if (value := _beyond(true, dtype)) is not None:
        return Finding.overflow(value, dtype, _subject(call))
    for words, values, holder, masked in op.intermediates(made, token):
        values = values[0, cell.head] if values.ndim == 4 else values
        harmless = masked and call.backend in _SELECT_OR_WIDEN
        if not harmless and (value := _beyond(values, holder)) is not None:
            return Finding.overflow(value, holder, f"in {words}, ")

    value = float(true[cell.column])
    if not math.isfinite(value):
        return _spoiled_input(made, token) or Finding(
            "undefined", f"{call.site.op} is undefined for these inputs, as 0/0 is"
        )
    plain = at_cell(op.plain(made, token))[cell.column]
    is_masked = made.result == "scores" and plain == -math.inf and value == 0
    is_definition = call.backend == "eager" and call.output.device.type == "cpu"
    if is_definition or not (plain.isfinite() or is_masked):
        # The op's own definition fails too, so the backend is not to blame.
        if abs(value) > torch.finfo(dtype).max / 2:
            return Finding.overflow(value, dtype)
        return Finding.overflow_on_the_way(value)
    return Finding("kernel", f"this kernel is at fault, since the true value is {spell(value)}")


def _spoiled_input(call: OpCall, token: slice) -> Finding | None:
    """An input that is not finite, although no onset has reached it."""
    op = OPS[call.op]
    if any(not call.args[index].isfinite().all() for index in op.places("state")):
        return Finding(
            "cache", "the KV cache gave back a value that is not finite, and was given none"
        )
    inputs = (call.args[index] for index in op.places("activation", "table"))
    if any(x is not None and not x[..., token, :].isfinite().all() for x in inputs):
        words = "an input is no longer finite, as it was when it was made, so the cause is unknown"
        return Finding("unknown", words)
    return None


def _subject(call: Call) -> str:
    """Names the value where the site's name does not."""
    if call.site.op == "scale":
        return f"in the scaling by {spell(call.args[1])}, "
    return f"in {call.site.words}, " if call.site.words else ""


def _beyond(values: Tensor, dtype: torch.dtype) -> float | None:
    """The first value that `dtype` cannot hold."""
    over = values[values.isfinite() & (values.abs() > torch.finfo(dtype).max)]
    return float(over[0]) if len(over) else None


def _weights(call: Call, batch: Batch, cell: Cell, store: WeightStore) -> Finding | None:
    site, node = call.site, call.unit.outline.nodes.get(call.site.local)
    if node is None or not node.weights:
        return None
    shared = call.args[0].ndim == 4  # a norm of each head, all with one weight
    channel = cell.column if shared else cell.head * site.width + cell.column
    suspects: list[tuple[str, tuple[int, ...], float]] = []
    if node.index:
        row = int(getattr(batch, node.index)[cell.row, cell.token])
        value = float(call.output[cell.row, cell.token, channel])
        suspects.append(("weight", (row, channel), value))
    for name, weight in zip(node.op.arguments, call.args, strict=True):
        if (
            name in node.weights
            and weight is not None
            and (at := _first_non_finite(weight, channel))
        ):
            suspects.append((name, at, float(weight[at])))
    if not suspects:
        return None

    name, index, value = min(suspects, key=lambda suspect: suspect[1][0] != channel)
    param = store.params[site.unit][node.weights[name]]
    index = param.stored_index(index)
    words = f"the weight {param.name}{list(index)} is {spell(value)}"
    if param.name in store.overlay:
        words += " (set through model.weights)"
    try:
        stored = float(store.read(param.name)[index])
    except CheckpointError:  # the file has changed, so it can no longer say
        return Finding("weights", words)
    if torch.tensor(stored, dtype=torch.float64, device="cpu").to(call.unit.dtype).isfinite():
        words += f" in memory but {spell(stored)} as stored, so a kernel has written over it"
        if _writes_to_weights(call, store):
            return Finding("kernel", f"{words}, as this one does. Load the model again")
        return Finding("weights", f"{words}. Load the model again")
    if math.isfinite(stored):
        return Finding("weights", f"{words}, because {exceeds(stored, call.unit.dtype)}", stored)
    return Finding("weights", words)


def _writes_to_weights(call: Call, store: WeightStore) -> bool:
    """Whether a user's kernel changes its weights when it is given them afresh."""
    site, unit = call.site, call.unit
    if unit.kernel(str(site.op)).ours:
        return False
    node, made = unit.outline.nodes[site.local], op_call(call)
    args = [
        store.load(store.params[site.unit][node.weights[name]], HOST, unit.dtype)
        if name in node.weights and arg is not None
        else arg
        for name, arg in zip(node.op.arguments, made.args, strict=True)
    ]
    return writes_to_weights(unit, replace(made, args=tuple(args)))


def _first_non_finite(weight: Tensor, channel: int) -> tuple[int, ...] | None:
    """Preferably in the row that computes `channel`."""
    bad = ~weight.isfinite().reshape(len(weight), -1)
    rows = bad.any(1)
    if not rows.any():
        return None
    row = channel if rows[channel] else int(rows.nonzero()[0])
    return (row, int(bad[row].nonzero()[0]))[: weight.ndim]
