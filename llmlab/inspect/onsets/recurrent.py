"""NaN and infinities in the recurrent ops: where they reach, and at which token a state fails.

By its definition, a scan carries a bad value forwards only. A kernel that takes a chunk of tokens
in one matrix product also spreads it to the tokens before, so its output cannot say where the
trouble began. The definition can.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.inspect.judging.errors import truth
from llmlab.inspect.judging.opcall import op_call
from llmlab.inspect.onsets.finding import Finding, first_beyond
from llmlab.inspect.onsets.onset import Cell
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops import OPS
from llmlab.models.program.events import Call

_QUERIES = {"delta_rule": "q", "ssm_scan": "c"}  # the argument that reads the state and no more


def is_scan(call: Call) -> bool:
    return call.site.op in _QUERIES


def scan_reach(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    """What cells of an argument reach by the definition, as `[batch, heads, tokens or 1, 1]`."""
    if argument == "decay":  # one of -inf only makes the state forget
        cells = cells & ~value.isneginf()[:, None].to(cells.device)
    marked, is_query = _by_head(call, value, cells), argument == _QUERIES[str(call.site.op)]
    if call.site.axes == "state":
        return marked.any(2, keepdim=True) & (not is_query)
    return marked if is_query else marked.cumsum(2) > 0


def scan_spread(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    """What they may reach in a chunked kernel: every token of their head."""
    return _by_head(call, value, cells).any(2, keepdim=True)


def _by_head(call: Call, value: Tensor, cells: Tensor) -> Tensor:
    marked = cells.any(3, keepdim=True) if value.ndim == 4 else cells.transpose(1, 3)
    return marked.repeat_interleave(call.site.heads // marked.shape[1], 1)


def conv_reach(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    """From cells of the input or of the carried state, to the same channels of later tokens."""
    (_, n_tokens, channels), taps = call.args[0].shape, call.args[1].shape[1]
    if argument == "state":
        inputs = functional.pad(cells.reshape(-1, 1, taps - 1, channels), (0, 0, 0, n_tokens))
    else:
        inputs = functional.pad(cells, (0, 0, taps - 1, 0))
    if call.site.axes == "state":
        return inputs[:, :, n_tokens:].flatten(2)[:, :, None]
    return inputs.unfold(2, taps, 1).any(4)


class Defined(NamedTuple):
    """What a scan's definition gives for a call."""

    output: Tensor  # [batch, heads, tokens, width]
    spoiled: Tensor  # [batch, heads, 1, 1]: the state that it ends with is not finite

    @staticmethod
    def of(call: Call) -> "Defined":
        made = op_call(call)
        after = torch.empty_like(made.args[-1])
        output = OPS[made.op].definition(*made.args[:-1], after, **made.options)
        spoiled = ~after.isfinite().all((2, 3), keepdim=True)
        return Defined(output.to(call.output.device), spoiled.to(call.output.device))


def failing_token(call: Call, cell: Cell) -> int:
    """For a cell of a state that is not finite, the token of the pass that spoiled it.

    That is the last one, unless the definition goes wrong too.
    """
    last: int = call.args[0].shape[-2] - 1
    if not is_scan(call) or not (defined := Defined.of(call)).spoiled[cell.row, cell.head]:
        return last
    sound = defined.output[cell.row, cell.head].isfinite().all(1).nonzero()
    return min(int(sound[-1]) + 1, last) if len(sound) else 0


def state_overflow(call: OpCall, head: int, token: int) -> Finding | None:
    """Whether the true state after this token is too large. The call is for one row."""
    args, op = list(call.args), OPS[call.op]
    for place in op.places("activation"):
        args[place] = args[place][..., : token + 1, :]
    state = truth(replace(call, args=tuple(args), result="state"), slice(None)).value
    value = first_beyond(state[0, head], torch.float32)
    return Finding.overflow(value, torch.float32, "in the recurrent state, ") if value else None
