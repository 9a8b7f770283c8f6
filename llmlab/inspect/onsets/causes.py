"""Why an op turned finite inputs into a non-finite output."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.errors import CheckpointError
from llmlab.inspect.judging.errors import chunks, truth
from llmlab.inspect.judging.opcall import op_call
from llmlab.inspect.judging.probing import writes_to_weights
from llmlab.inspect.onsets.onset import Cause, first_cell
from llmlab.inspect.wording import exceeds, spell
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import visibility
from llmlab.kernels.registry import OURS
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


def by_cause(
    call: Call, batch: Batch, bad: Tensor, store: WeightStore
) -> list[tuple[Tensor, Finding]]:
    """Splits the non-finite outputs that `bad` marks by their causes, since one may be harmless.

    Weights come first, then what fails in the op's definition too, and last the kernel.
    """
    node = call.unit.outline.nodes.get(call.site.local)
    if node is not None and node.weights and node.index:  # an embedding lookup
        cell = first_cell(bad)
        index = int(getattr(batch, node.index)[cell.row, cell.token]), cell.column
        value = float(call.output[cell.row, cell.token, cell.column])
        return [(bad, _blame_weight(call, "weight", index, value, store))]

    plain = None if _is_definition(call) else _by_definition(call, bad)
    # An infinite weight does not explain a NaN where the definition gives an infinity, if the
    # kernel too gives one for other tokens.
    worse, got = torch.zeros_like(bad), call.output.reshape(bad.shape)
    if plain is not None and call.backend not in OURS:
        worse = plain.isinf() & got.isnan() & (bad & got.isinf()).any((0, 2), keepdim=True)
    parts = []
    for name, weight, channels in _non_finite_weights(call):
        reached = channels.to(bad.device).view(-1, 1, bad.shape[3])  # [heads or 1, 1, width]
        if (own := bad & reached & ~worse).any():
            cell = first_cell(own)
            row = (cell.head * bad.shape[3] + cell.column) % len(weight)
            at = (row, int((~weight[row].isfinite()).view(-1).nonzero()[0]))[: weight.ndim]
            parts.append((own, _blame_weight(call, name, at, float(weight[at]), store)))
            bad = bad & ~own
    parts.sort(key=lambda part: ((cell := first_cell(part[0])).token, cell))

    # Near the dtype's limit, rounding decides which kernels overflow.
    avoidable = worse
    if plain is not None:
        avoidable = worse | (plain.abs() <= torch.finfo(call.output.dtype).max / 2)
    rest = [(own, explain(call, own)) for own in (bad & ~avoidable, bad & avoidable) if own.any()]
    if len(rest) == 2 and rest[0][1].cause == rest[1][1].cause:
        rest = [(bad, explain(call, bad))]
    return parts + rest


def _is_definition(call: Call) -> bool:
    return call.backend == "eager" and call.output.device.type == "cpu"


def _by_definition(call: Call, bad: Tensor) -> Tensor:
    """What `eager` gives on the CPU, in the shape of `bad`. Tokens that it skips are zero."""
    made, out = op_call(call), torch.zeros(bad.shape, dtype=call.output.dtype, device="cpu")
    for tokens in chunks(made, out):
        if bad[:, :, tokens].any():
            found = OPS[made.op].plain(made, tokens)
            if found.ndim == 3:  # a projection has not been split into heads
                found = found.unflatten(2, (bad.shape[1], -1)).transpose(1, 2)
            out[:, :, tokens] = found
    return out.to(bad.device)


def explain(call: Call, bad: Tensor) -> Finding:
    """The cause, other than a weight, of the first of the non-finite outputs that `bad` marks."""
    cell = first_cell(bad)

    def at_cell(x: Tensor) -> Tensor:
        """From one token's values, those of the cell's head, whether or not they are split."""
        return x.reshape(call.site.heads, -1)[cell.head]

    here, dtype = bad[cell.row, cell.head, cell.token].cpu(), call.output.dtype
    made, token = op_call(call), slice(cell.token, cell.token + 1)
    made = OPS[made.op].row(made, cell.row)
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
    plain = at_cell(op.plain(made, token))[cell.column]
    got = at_cell(call.output[cell.row, ..., cell.token, :])[cell.column]
    is_worse = float(plain) == value and bool(got.isnan())  # NaN, where an infinity is right
    if not (math.isfinite(value) or is_worse):
        return _spoiled_input(made, token) or Finding(
            "undefined", f"{call.site.op} is undefined for these inputs, as 0/0 is"
        )
    is_masked = made.result == "scores" and plain == -math.inf and value == 0
    if _is_definition(call) or not (plain.isfinite() or is_masked or is_worse):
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


def _non_finite_weights(call: Call) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The argument's name, the weight, and the output channels that its bad values feed."""
    node = call.unit.outline.nodes.get(call.site.local)
    if node is None or not node.weights:
        return
    for name, weight in zip(node.op.arguments, call.args, strict=True):
        if name not in node.weights or weight is None:
            continue
        channels = ~weight.isfinite().reshape(len(weight), -1).all(1)
        if name == "bias":  # a ReLU absorbs -inf, and not the others
            yield name, weight, weight.isneginf()
            channels &= ~weight.isneginf()
        yield name, weight, channels


def _blame_weight(
    call: Call, name: str, index: tuple[int, ...], value: float, store: WeightStore
) -> Finding:
    site = call.site
    node = call.unit.outline.nodes[site.local]
    param = store.params[site.unit][node.weights[name]]
    tensor, index = param.locate(index)
    words = f"the weight {tensor}{list(index)} is {spell(value)}"
    if tensor in store.overlay:
        words += " (set through model.weights)"
    try:
        stored = float(store.read(tensor)[index])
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
