"""What a fault in a mixture of experts says: which expert, and what is wrong with a choice."""

from dataclasses import replace

import torch
from torch import Tensor

from llmlab.inspect.judging.errors import truth
from llmlab.inspect.judging.fault import Explanation
from llmlab.inspect.wording import listed
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.misreading import BoundOp, Clues, Tokens
from llmlab.kernels.ops import OPS
from llmlab.models.program.events import Batch


def worst_place(call: OpCall, output: Tensor, row: int, token: int, *, underflow: bool) -> int:
    """Of a routed site: the place among the token's experts that is furthest beyond rounding."""
    true = truth(call, slice(token, token + 1), underflow=underflow)
    value, slack = true.value[row, :, 0], true.slack[row, :, 0]
    error = (output[row, :, token].double() - value).abs().nan_to_num(torch.inf, torch.inf)
    error, slack = (x.where(value.isfinite(), 0) for x in (error, slack))
    return int((error.norm(dim=-1) / slack.norm(dim=-1)).nan_to_num(0.0, torch.inf).argmax())


def wrong_choice(call: OpCall, chosen: Tensor, row: int, token: int) -> tuple[int | None, str]:
    """An expert that the token should not have gone to, if there is one, and a clause."""
    right = truth(call, slice(token, token + 1)).value[row, 0]
    took, due = (sorted(x.long().tolist()) for x in (chosen[row, token], right))
    expert = next((each for each in took if each not in due or took.count(each) > 1), None)
    words = f"it chose {_named(took)}, where the scores give {_named(due)}"
    return expert, f"{words}, and rounding does not explain that"


def explain_choice(call: OpCall, chosen: Tensor, batch: Batch) -> Explanation | None:
    """The known misreading under which every token's choice is right, if there is just one kind."""
    op = OPS[call.op]
    logits, *others = call.args
    constants = dict(zip(list(op.arguments)[1:], others, strict=True))
    bound = BoundOp(
        op=call.op,
        tokens=Tokens(batch.positions, batch.padding),
        dtype=call.dtype,
        n_inputs=1,
        width=chosen.shape[-1],
        constants=constants,
        options=call.options,
    )
    if op.shape_for(call.args) != chosen.shape:
        return None
    fitting = []
    for misreading in op.misreadings(bound, Clues(batch.past, batch.past)):
        changed = misreading.change(0.0)
        misread = replace(call, args=(logits, *changed.constants.values()), options=changed.options)
        accepts = truth(misread, slice(None)).accepts
        assert accepts is not None
        right = accepts(chosen.double())[..., 0]
        if (right if batch.idle is None else right | batch.idle).all():
            fitting.append(misreading)
    return Explanation(fitting[0].kind, None, fitting[0].words) if len(fitting) == 1 else None


def _named(experts: list[int]) -> str:
    return f"expert{'s' * (len(experts) > 1)} {listed([str(each) for each in experts])}"
