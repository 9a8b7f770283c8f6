"""Judges the recurrent ops. Each pass is judged from the state that it was given."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from llmlab.inspect.judging.errors import Errors, judge
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops import OPS


def errors_of(
    call: OpCall,
    output: Tensor,
    reference: Tensor | None = None,
    *,
    underflow: bool = True,
    routed: bool = False,
) -> Errors:
    """`judge`, for a call that `UnitCalls` made of any op. The errors have a column for each token.

    A recurrent call is one pass, or several of one token each. Their states then follow each other
    along the batch axis, and the passes are judged side by side as if they were rows.
    """
    op = OPS[call.op]
    if op.state_shape is None:
        return judge(call, output, reference, underflow=underflow, routed=routed)
    rows, n_tokens = len(call.args[0]), call.args[0].shape[-2]
    if len(call.args[op.places("carried")[0]]) == rows:
        errors = judge(call, output, reference, underflow=underflow)
        return errors.at_last_of(n_tokens) if call.result == "state" else errors

    def as_rows(x: Tensor) -> Tensor:
        return x.movedim(-2, 0).flatten(0, 1).unsqueeze(-2)

    call, wanted = _with_activations(call, as_rows), None
    if reference is not None:
        wanted = as_rows(reference)
    errors = judge(call, as_rows(output), wanted, underflow=underflow)
    return Errors(*(x.view(n_tokens, rows).T for x in errors))


def spread_backwards(call: OpCall, errors: Errors, run: Callable[[OpCall], Tensor]) -> Tensor:
    """`[batch, tokens]`: those that are not finite only because a later token went wrong.

    A chunked scan multiplies a later token's NaN by zero, and so spoils its whole chunk. The fault
    begins at the last token of the shortest prompt on which the kernel, `run`, is still wrong.
    """
    lost, n_tokens = errors.own.isinf(), errors.own.shape[1]
    spread, known = torch.zeros_like(lost), dict[int, Tensor]()

    def is_wrong(row: int, length: int) -> bool:
        if length not in known:
            short = _with_activations(call, lambda x: x[..., :length, :])
            known[length] = (judge(short, run(short)).excess > 1).any(1)
        return bool(known[length][row])

    for row in lost.any(1).nonzero().flatten().tolist():
        right, wrong = int(lost[row].nonzero()[0]) + 1, n_tokens  # lengths
        if is_wrong(row, right) or not is_wrong(row, wrong):
            continue
        while wrong - right > 1:
            middle = (right + wrong) // 2
            right, wrong = (right, middle) if is_wrong(row, middle) else (middle, wrong)
        if lost[row, right]:
            spread[row, :right] = lost[row, :right]
    return spread


def _with_activations(call: OpCall, change: Callable[[Tensor], Tensor]) -> OpCall:
    places = OPS[call.op].places("activation")
    args = (change(arg) if index in places else arg for index, arg in enumerate(call.args))
    return replace(call, args=tuple(args))
