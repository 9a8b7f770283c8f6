"""Finds the weight behind a non-finite output, and names it as the checkpoint does."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.errors import CheckpointError
from llmlab.inspect.judging.opcall import op_call
from llmlab.inspect.judging.probing import writes_to_weights
from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.onsets.onset import Cell
from llmlab.inspect.wording import exceeds, listed, spell
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Packed, Weight
from llmlab.models.architecture.param import Param
from llmlab.models.program.events import Call
from llmlab.models.weights.store import WeightStore
from llmlab.placement.memory import HOST

_ROWS_AT_ONCE = 4096


class BadWeight(NamedTuple):
    """A weight argument with non-finite values. The masks broadcast to the site's cells."""

    argument: str
    weight: Weight
    rows: tuple[Tensor, ...]  # for each cell, the leading indices of the values that feed it
    reached: Tensor  # the cells that its bad values feed

    def index_at(self, cell: Cell) -> tuple[int, ...]:
        """Of its first bad value among those that feed the cell."""
        at = tuple(min(i, n - 1) for i, n in zip(cell, self.reached.shape, strict=True))
        row = tuple(int(index[at]) for index in self.rows)
        return (*row, *(~_at(self.weight, row).isfinite()).nonzero()[0].tolist())

    def value_at(self, index: tuple[int, ...]) -> float:
        return float(_at(self.weight, index))


def _at(weight: Weight, index: tuple[int, ...]) -> Tensor:
    """`weight[index]`. For a packed weight, that is a row or a single value."""
    if not isinstance(weight, Packed):
        return weight[index]
    if weight.ndim == 3:
        return _at(weight[index[0]], index[1:])
    return weight.rows(slice(index[0], index[0] + 1))[0][index[1:]]


def _finite_rows(weight: Weight, index: Tensor) -> Tensor:
    """`index` is `[leading axes, rows]`, in rising order."""
    if isinstance(weight, Packed) and weight.ndim == 3:
        experts = index[0].unique().tolist()
        return torch.cat([_finite_rows(weight[e], index[1:, index[0] == e]) for e in experts])
    rows = weight.rows(index[0]) if isinstance(weight, Packed) else weight[tuple(index)]
    return rows.isfinite().all(1)


def bad_weights(call: Call, bad: Tensor) -> Iterator[BadWeight]:
    """It reads only the rows that feed the cells in `bad`, so no expert that nobody chose."""
    node = call.unit.outline.nodes.get(call.site.local)
    if node is None or not node.weights:
        return
    given = dict(zip(node.op.arguments, call.args, strict=True)) | dict(call.options)
    for argument in node.weights:
        weight = given[argument]
        if weight is None or not _feeds(call, argument):
            continue
        rows = torch.broadcast_tensors(*(x.to(bad.device) for x in _rows(call, argument, weight)))
        same_row = [axis for axis, n in enumerate(rows[0].shape) if n == 1]
        asked = bad.any(same_row, keepdim=True)
        for marked in _bad_rows(weight, [index[asked] for index in rows], argument):
            reached = torch.zeros_like(asked).masked_scatter(asked, marked.to(bad.device))
            yield BadWeight(argument, weight, rows, reached)


def _feeds(call: Call, argument: str) -> bool:
    if argument == "sinks":  # they join the softmax
        return call.site.holds == "pattern" or (
            call.site.holds == "z" and "pattern" not in call.reported
        )
    return call.site.axes != "state"


def _rows(call: Call, argument: str, weight: Weight) -> tuple[Tensor, ...]:
    """Indices that broadcast to the site's cells, `[batch, heads, tokens, width]`."""
    site = call.site
    head = torch.arange(site.heads, device="cpu").view(1, -1, 1, 1)
    column = torch.arange(site.width, device="cpu").view(1, 1, 1, -1)
    if site.op == "expert_linear":
        return call.args[1].long().mT[..., None], column
    if site.op == "router":
        return (call.args[1].long()[:, None],)
    if site.op == "head_linear":
        return head, column
    if argument in ("sinks", "skip"):
        return (head,)
    # A norm of each head has one weight for all of them, and a gain may be a single number.
    return ((head * site.width + column) % len(weight),)


def _bad_rows(weight: Weight, rows: list[Tensor], argument: str) -> list[Tensor]:
    """Whether each of these rows has a bad value: one mask for each kind that acts differently."""
    numbers = rows[0] * weight.shape[1] + rows[1] if rows[1:] else rows[0]
    numbers, places = numbers.to(weight.device).unique(return_inverse=True)
    distinct = torch.stack(torch.unravel_index(numbers, weight.shape[: len(rows)]))
    if weight.ndim > len(rows):
        parts = distinct.split(_ROWS_AT_ONCE, 1)
        return [torch.cat([~_finite_rows(weight, part) for part in parts])[places]]
    assert isinstance(weight, Tensor)
    values = weight[tuple(distinct)][places]
    others = ~values.isfinite() & ~values.isneginf()
    if argument == "sinks":  # one of -inf takes no share
        return [others]
    # A ReLU absorbs a bias of -inf, and not the others.
    return [values.isneginf(), others] if argument == "bias" else [~values.isfinite()]


def blame_weight(
    call: Call, argument: str, index: tuple[int, ...], value: float, store: WeightStore
) -> Finding:
    site = call.site
    node = call.unit.outline.nodes[site.local]
    param = store.held(call.unit)[node.weights[argument]]
    (tensor, place), dtype = param.locate(index), param.dtype_in(call.unit.dtype)
    words = f"the weight {tensor}{list(place)} is {spell(value)}"
    if tensor in store.overlay:
        words += " (set through model.weights)"
    try:
        stored = float(store.read(tensor)[place])
        packed_live = param.format not in (None, param.kept_format)
        if packed_live and spell(stored) != spell(value):
            fresh = param.weight(store.load(param, HOST, dtype), torch.float32)
            if not math.isfinite(rounded := float(_at(fresh, index))):
                return _of_packing(words, param, index, store)
            stored = rounded
        scales = _scale_words(store, param, tensor, place, stored)
    except CheckpointError:  # the file has changed, so it can no longer say
        return Finding("weights", words)
    if torch.tensor(stored, dtype=torch.float64, device="cpu").to(dtype).isfinite():
        words += f" in memory but {spell(stored)} as stored, so a kernel has written over it"
        if argument in node.op.arguments and _writes_to_weights(call, store):
            return Finding("kernel", f"{words}, as this one does. Load the model again")
        return Finding("weights", f"{words}. Load the model again")
    if math.isfinite(stored):
        return Finding("weights", f"{words}, because {exceeds(stored, dtype)}{scales}", stored)
    return Finding("weights", words + scales)


def _of_packing(words: str, param: Param, index: tuple[int, ...], store: WeightStore) -> Finding:
    """For a value that `quantize` spoilt: the largest of those that share its scale."""
    assert param.format is not None
    matrix = store.load(replace(param, format=None), HOST, torch.float32)[index[:-2]]
    sizes, (row, column) = matrix.abs().nan_to_num(math.inf), index[-2:]
    block = param.format.block if param.format.block > 1 else len(sizes[row])
    start = column - column % block
    at = row, start + int(sizes[row, start : start + block].argmax())
    if any(part.step is None for part in param.format.parts(len(sizes[row]))):  # one for all rows
        at = divmod(int(sizes.argmax()), len(sizes[row]))
    (tensor, place), value = param.locate((*index[:-2], *at)), float(matrix[at])
    words += f" in {param.format.name}, because its scale is set by {tensor}{list(place)}, which is"
    if math.isfinite(value):
        return Finding("weights", f"{words} too large at about {spell(value)}", value)
    return Finding("weights", f"{words} {spell(value)}")


def _scale_words(
    store: WeightStore, param: Param, tensor: str, place: tuple[int, ...], stored: float
) -> str:
    """A clause on the scales of a bad value in a quantised checkpoint."""
    store.verify()
    if not (scales := store.scales_of(tensor, place)):
        if not isinstance(param.stored_format, Blocks) or math.isfinite(stored):
            return ""
        # GGUF keeps a scale among its codes, which are always finite.
        return f", because the scale of its {param.stored_format.name} block is out of range"
    if math.isfinite(stored):
        named = listed([f"{scale}, which is {spell(scale.value)}" for scale in scales])
        return f"; it is scaled by {named}"
    bad = [scale for scale in scales if not scale.sound] or scales * math.isinf(stored)
    return f", because its scale {bad[0]} is {spell(bad[0].value)}" if bad else ""


def _writes_to_weights(call: Call, store: WeightStore) -> bool:
    """Whether a user's kernel changes its weights when it is given them afresh."""
    site, unit = call.site, call.unit
    if unit.kernel_at(site).ours:
        return False
    node, made = unit.outline.nodes[site.local], op_call(call)

    def afresh(role: str) -> Weight:
        param = store.held(unit)[role]
        return param.weight(store.load(param, HOST, unit.dtype), unit.dtype)

    args = [
        afresh(node.weights[name]) if name in node.weights and arg is not None else arg
        for name, arg in zip(node.op.arguments, made.args, strict=True)
    ]
    return writes_to_weights(unit, site, replace(made, args=tuple(args)))
