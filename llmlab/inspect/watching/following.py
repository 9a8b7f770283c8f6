"""Carries labels through an op: which cell of the operands is behind each cell of the result."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.watching import masks, ops
from llmlab.inspect.watching.calls import CannotReplay, TorchCall
from llmlab.inspect.watching.labels import ONSET, WEIGHT, distinct, is_mask
from llmlab.inspect.watching.ledger import Ledger
from llmlab.inspect.watching.tensors import FLOATS, broadcasts, first_index, local, mapped, real

_MOST_PROBES = 8

Held = dict[int, Tensor]  # the labels of those operands that have any, by the operand's `id`


def moved(call: TorchCall, held: Held, device: torch.device) -> Any:
    """The result of an op that only rearranges values, with labels in place of the values."""

    def labels(value: Any) -> Any:
        x = local(value) if isinstance(value, Tensor) else None
        if x is None or x.dtype not in FLOATS:
            return value if x is None else x
        return held[id(x)] if id(x) in held else torch.zeros_like(x, dtype=torch.int32)

    if call.name in ops.CASTS or call.name in ("contiguous", "clone", "deepcopy"):
        return labels(call.args[0]).to(device)
    assert call.func is not None
    kwargs = {name: value for name, value in call.kwargs.items() if name != "out"}
    return call.func(*mapped(call.args, labels), **mapped(kwargs, labels))


def masked(call: TorchCall, held: Held, out: Tensor) -> Tensor | None:
    """The labels of the masks that `out` has from the operands."""
    kept = {key: labels * cells for key, labels in held.items() if (cells := is_mask(labels)).any()}
    if not kept:
        return None
    large = out.abs() >= -masks.LEVEL
    operands = call.operands[:1] if call.name in ops.BIASED_PRODUCTS else call.operands
    reduces = call.name in ("max", "min") and len(operands) == 1
    if (call.name in ops.KEEP_MASKS and not reduces) or call.name in ops.BIASED_PRODUCTS:
        parts = [
            _selected(call, x, kept[id(x)].to(out.device))
            for x in operands
            if id(x) in kept and broadcasts(x, out)
        ]
        return reduce(torch.maximum, parts) * large if parts else None
    if call.name not in ops.MOVE_MASKS or not large.any():
        return None
    try:
        # A row's largest score is no mask's if its one visible score has overflowed to -inf.
        masks_alone = call.replay(without_faults(held))
        neither = call.replay(lambda x: _replaced(x, held[id(x)] > 0) if id(x) in held else x)
    except CannotReplay:
        return None
    label = max(int(labels.max()) for labels in kept.values())
    cells = (masks_alone < masks.LEVEL) & (masks_alone != neither)
    return (cells.to(out.device) & large).int() * label


def inherited(call: TorchCall, held: Held, out: Tensor, bad: Tensor, ledger: Ledger) -> Tensor:
    """For each `bad` cell, the label of the operand's value that spoilt it. 0 if this op did."""
    dirty = {
        key: labels * (labels >= ONSET) for key, labels in held.items() if labels.max() >= ONSET
    }
    if not dirty:
        return torch.zeros_like(bad, dtype=torch.int32)
    if call.op.pointwise and all(broadcasts(x, out) for x in call.operands):
        return _pointwise(call, dirty, out, ledger) * bad
    if call.name == "embedding" and call.op.builtin and not call.is_sharded:
        ids = next(x for x in call.arguments if isinstance(x, Tensor) and x.dtype not in FLOATS)
        return dirty[id(call.operands[0])][ids] * bad
    kinds = sorted({label for labels in dirty.values() for label in _kinds(labels)})
    labels = _product(call, dirty, out)
    if labels is not None:
        for lost in set(kinds) - set(survivors := _kinds(labels)):
            for survivor in survivors:
                ledger.merge(survivor, lost)
        return labels * bad
    if len(kinds) == 1 and kinds[0] != WEIGHT and any(x.all() for x in dirty.values()):
        return bad.int() * kinds[0]
    try:
        return _probed(call, dirty, kinds, bad, ledger)
    except CannotReplay:
        return _guessed(dirty, kinds, bad, ledger)


def without_faults(held: Held) -> Callable[[Tensor], Tensor]:
    """An edit for `TorchCall.replay`: it makes every non-finite value finite, except a mask's."""
    return lambda x: _replaced(x, held[id(x)] >= ONSET) if id(x) in held else x


def _kinds(labels: Tensor) -> list[int]:
    """The labels, with all the cells of weights as one."""
    return distinct(labels.clamp(max=WEIGHT))


def _replaced(x: Tensor, cells: Tensor) -> Tensor:
    return (x.float() if x.itemsize == 1 else x).masked_fill(cells, 1).to(x.dtype)


def _selected(call: TorchCall, x: Tensor, labels: Tensor) -> Tensor:
    """Without the cells of `x` that a condition leaves out."""
    if call.name not in ("where", "masked_fill") or call.is_sharded:
        return labels
    keep = next(c for c in call.arguments if isinstance(c, Tensor) and c.dtype not in FLOATS).bool()
    values = [c for c in call.arguments if not isinstance(c, Tensor) or c.dtype in FLOATS]
    if values[0] is values[1]:
        return labels
    return labels * (keep if (x is values[0]) == (call.name == "where") else ~keep)


def _pointwise(call: TorchCall, dirty: Held, out: Tensor, ledger: Ledger) -> Tensor:
    """Where two operands are not finite, the order is NaN, +inf, -inf, and the -inf of log(0)."""
    operands = [x for x in call.operands if id(x) in dirty]
    parts = [_selected(call, x, dirty[id(x)].to(out.device)).expand(out.shape) for x in operands]
    if len(parts) == 1:
        return parts[0]
    labels, rank = torch.zeros_like(out, dtype=torch.int32), torch.zeros_like(out, dtype=torch.int8)
    for x, part in zip(operands, parts, strict=True):
        values = real(x).to(out.device)
        its_rank = (2 + values.isposinf().char() + 2 * values.isnan().char()) * (part > 0)
        for label in filter(ledger.is_log_of_zero, _kinds(part)):
            its_rank -= ((part == label) & (its_rank == 2)).char()
        tied = (its_rank == rank) & (part != labels)
        for winner in _kinds(labels * tied):
            for loser in _kinds(part * (tied & (labels == winner))):
                ledger.merge(winner, loser)
        labels, rank = torch.where(its_rank > rank, part, labels), torch.maximum(rank, its_rank)
    return labels


def _product(call: TorchCall, dirty: Held, out: Tensor) -> Tensor | None:
    """A cell of a matrix product reads a row, a column and perhaps a bias."""
    given = call.operands
    if not call.op.builtin or call.is_sharded or any(k in call.kwargs for k in ("input", "beta")):
        return None
    reads: Sequence[tuple[int, bool] | None]  # of each operand: the axis summed, and if it stays
    if call.name == "linear" and given[1:] and given[1].ndim == 2:
        reads = [(-1, True), (-1, False), None][: len(given)]
    elif call.name in ops.PRODUCTS | ops.BIASED_PRODUCTS and all(x.ndim > 1 for x in given[-2:]):
        reads = [None, (-1, True), (-2, True)][-len(given) :]
    else:
        return None
    parts = []
    for x, read in zip(given, reads, strict=True):
        if (labels := dirty.get(id(x))) is not None:
            parts.append(labels if read is None else labels.amax(*read))
    if not all(broadcasts(part, out) for part in parts):
        return None
    return reduce(torch.maximum, parts).expand(out.shape)


def _probed(call: TorchCall, dirty: Held, kinds: list[int], bad: Tensor, ledger: Ledger) -> Tensor:
    """Run the op with one kind of non-finite value at a time, and see which cells each spoils."""

    def spoilt(least: int, most: int) -> Tensor:
        def edit(x: Tensor) -> Tensor:
            if (labels := dirty.get(id(x))) is None:
                return x
            return _replaced(x, (labels > 0) & ((labels < least) | (labels > most)))

        result = call.replay(edit)
        if call.is_random or result.shape != bad.shape:
            raise CannotReplay("its result varies")
        return ~result.isfinite().to(bad.device) & bad

    highest = max(int(labels.max()) for labels in dirty.values())
    open_cells = bad & ~spoilt(0, 0)
    result = torch.zeros_like(bad, dtype=torch.int32)
    for kind in kinds[:_MOST_PROBES]:
        reached = spoilt(kind, highest if kind == WEIGHT else kind) & open_cells
        if kind == WEIGHT and reached.any():  # bisect for a cell that the first bad output read
            index, most = first_index(reached), highest
            while kind < most:
                middle = (kind + most) // 2
                kind, most = (kind, middle) if spoilt(WEIGHT, middle)[index] else (middle + 1, most)
        for earlier in distinct(result * reached):
            ledger.merge(earlier, kind)
        result = torch.where(reached & (result == 0), kind, result)
    if len(kinds) > 1 and (rest := open_cells & (result == 0)).any():  # spoilt only by several
        result = torch.where(rest & spoilt(0, highest), highest, result)
        for kind in kinds if (result * rest).any() else ():
            ledger.merge(highest, kind)
    return result


def _guessed(dirty: Held, kinds: list[int], bad: Tensor, ledger: Ledger) -> Tensor:
    """For an op that cannot be run again, whose operands are taken to spoil everything.

    The exception is an operand of the result's shape whose non-finite cells all came out finite.
    """
    if all(x.shape == bad.shape and not (x.to(bad.device) * bad).any() for x in dirty.values()):
        return torch.zeros_like(bad, dtype=torch.int32)
    label = max(int(labels.max()) for labels in dirty.values())
    for kind in kinds:
        ledger.merge(label, kind)
    return bad.int() * label
