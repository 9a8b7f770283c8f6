"""Explains a wrong call in llmlab's own run, as `verify` explains another engine's."""

from torch import Tensor

from llmlab.inspect.judging.fault import Explanation
from llmlab.inspect.replaying.allowance import allowed
from llmlab.inspect.replaying.chain import Chain
from llmlab.inspect.replaying.explaining import explain
from llmlab.inspect.replaying.operation import Operation
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.misreading import Tokens
from llmlab.kernels.ops import OPS
from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Batch

_NEVER_MISREAD = ("softmax", "copy", "embedding", "zero_padding", "cache_write", "")


def explain_call(
    call: OpCall,
    site: Site,
    output: Tensor,
    wrong: Tensor,
    batch: Batch,
    rotary: Rotary | None,
    prompt: Batch,
) -> Explanation | None:
    """`call` has the reference's weights and options, and `wrong` marks the output's tokens."""
    op = OPS[call.op]
    if call.op in _NEVER_MISREAD:
        return None
    given = (call.args[index] for index in op.places("activation", "state"))
    inputs = {f"input {i}": x for i, x in enumerate(given) if x is not None} | dict(call.reported)
    names, constant = list(op.arguments), op.places("weight", "number", "size", "carried")
    prompt_length = prompt.ids.shape[1] if batch.past else None
    operation = Operation(
        site=site,
        op=call.op,
        reads=tuple(inputs),
        reported=tuple(call.reported),
        n_inputs=len(inputs),
        width=site.width,
        tokens=Tokens(batch.positions, batch.padding, prompt_length),
        dtype=call.dtype,
        constants={names[index]: call.args[index] for index in constant},
        options=call.options,
        rotary=rotary,
    )
    _, truth = allowed(operation, list(inputs.values()))
    chain = Chain([operation], inputs | {site.name: site.shaped(output)}, truth.slack, wrong)
    return explain(chain, batch.idle, past=batch.past)
