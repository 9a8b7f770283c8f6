"""What ordinary, finite tensors were made from. It is kept by storage, so views share it."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from llmlab.inspect.watching import ops
from llmlab.inspect.watching.calls import TorchCall
from llmlab.inspect.watching.record import Step
from llmlab.inspect.watching.tensors import floats


class Tag(NamedTuple):
    is_weight: bool = False  # a parameter or a buffer itself
    is_table: bool = False  # made of positions, constants and buffers alone
    # For rows that were gathered, as for an expert: each one's place in `batch × tokens`.
    tokens: Tensor | None = None
    stride: int = 1  # of those rows
    rounded: int | None = None  # the onset at which these integers lost their values


_KEEP_VALUES = ops.MOVES | ops.CASTS | {"round"}
_NONE, _TABLE = Tag(), Tag(is_table=True)


class Lineage:
    def __init__(self, module: nn.Module) -> None:
        self._tags: weakref.WeakKeyDictionary[Any, Tag] = weakref.WeakKeyDictionary()
        for weights, is_table in ((module.buffers(), True), (module.parameters(), False)):
            for weight in floats(list(weights)):
                self._tags[weight.untyped_storage()] = Tag(True, is_table)

    def of(self, x: Tensor) -> Tag:
        return self._tags.get(x.untyped_storage(), _NONE)

    def is_weight(self, x: Tensor) -> bool:
        # Offloading and casting replace a parameter's memory after the watch has begun.
        return self.of(x).is_weight or isinstance(x if x._base is None else x._base, nn.Parameter)

    def note_rounded(self, x: Tensor, onset: int) -> None:
        self._tags[x.untyped_storage()] = self.of(x)._replace(rounded=onset)

    def note_write(self, target: Tensor, sources: list[Tensor]) -> None:
        if self.of(target) is _TABLE and not all(self.of(x).is_table for x in sources):
            del self._tags[target.untyped_storage()]

    def tokens(self, x: Tensor) -> Tensor | None:
        """Each row's token, if `x` is made of gathered rows."""
        tag = self.of(x)
        if tag.tokens is None or x.ndim < 2 or (len(x) > 1 and x.stride(0) != tag.stride):
            return None
        rows = tag.tokens[x.storage_offset() // tag.stride :][: len(x)]
        return rows if len(rows) == len(x) else None

    def carry(self, call: TorchCall, out: Tensor, step: Step) -> Tag:
        """Tag an op's output."""
        is_table, tokens, rounded = True, None, None
        for x in call.operands:
            tag = self._tags.get(x.untyped_storage(), _NONE)
            is_table = is_table and tag.is_table
            if tag.tokens is not None and tokens is None:
                tokens = self.tokens(x)
            if tag.rounded is not None:
                rounded = tag.rounded
        if not is_table and call.name not in _KEEP_VALUES:
            rounded = None
        if call.name in ("getitem", "index_select"):
            tokens = self._gathered(call, step, tokens)
        elif call.name == "repeat_interleave" and call.kwargs.get("dim", call.args[-1]) == 0:
            tokens, times = self._rows(call, step, tokens), call.args[1:2]
            is_even = times and isinstance(times[0], int)
            tokens = tokens.repeat_interleave(*times) if tokens is not None and is_even else None
        elif tokens is not None and call.name == "cat" and out.ndim and len(tokens) != len(out):
            parts = [rows for rows in map(self.tokens, call.operands) if rows is not None]
            tokens = torch.cat(parts)
        if tokens is not None and (out.ndim < 2 or len(tokens) != len(out)):
            tokens = None
        if tokens is None and rounded is None and not is_table:
            if call.op.in_place:
                self.note_write(out, call.operands)
            return _NONE
        tag = _TABLE
        if tokens is not None or rounded is not None:
            tag = Tag(False, is_table, tokens, max(out.stride(0), 1) if out.ndim else 1, rounded)
        if not call.op.in_place:  # that may have written only a part of the storage
            self._tags[out.untyped_storage()] = tag
        return tag

    def _gathered(self, call: TorchCall, step: Step, tokens: Tensor | None) -> Tensor | None:
        """`hidden[rows]`, where `hidden` has a row for each token or was gathered itself."""
        index = call.args[-1]
        if call.name == "index_select" and call.args[1:2] != (0,):
            return None
        if isinstance(index, tuple):  # as in `hidden[None, rows]` and `hidden[rows, :]`
            parts = [part for part in index if part is not None]
            index = parts[0] if parts and all(isinstance(p, slice) for p in parts[1:]) else None
        if type(index) is not Tensor or index.ndim != 1 or not call.operands:
            return tokens if index is None or isinstance(index, slice) else None
        tokens = self._rows(call, step, tokens)
        return None if tokens is None else tokens[index.to(tokens.device)]

    def _rows(self, call: TorchCall, step: Step, tokens: Tensor | None) -> Tensor | None:
        """The token of each row of the first operand."""
        source = call.operands[0]
        is_by_token = source.ndim == 2 and len(source) == step.batch * step.tokens
        if tokens is None and is_by_token and not self.is_weight(source):
            return torch.arange(len(source), device=source.device)
        return tokens
