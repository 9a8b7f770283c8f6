"""Explains a wrong call in llmlab's own run, as `verify` explains another engine's."""

from dataclasses import replace

from torch import Tensor

from llmlab.inspect.judging.fault import Explanation
from llmlab.inspect.judging.opcall import OpCall
from llmlab.inspect.replaying.allowance import allowed
from llmlab.inspect.replaying.chain import Chain
from llmlab.inspect.replaying.explaining import explain
from llmlab.inspect.replaying.operation import NORMS, Operation, Tokens
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Rotary
from llmlab.models.architecture.steps import STEPS
from llmlab.models.program.events import Batch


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
    if call.op not in ("linear", "rope", "attention", "activation", "add", *NORMS, *STEPS):
        return None
    n_inputs = KERNEL_OPS[call.op].activations if call.op in KERNEL_OPS else 1
    inputs = {f"input {i}": x for i, x in enumerate(call.args[:n_inputs]) if x is not None}
    inputs |= {f"attn.{stage}": x for stage, x in call.stages.items()}
    prompt_length = prompt.ids.shape[1] if batch.past else None
    operation = Operation(
        site=site,
        op=call.op,
        reads=tuple(inputs),
        tokens=Tokens(batch.positions, batch.padding, prompt_length),
        dtype=call.dtype,
        options=call.options,
        rotary=rotary if call.op == "rope" else None,
    )
    if call.op in (*NORMS, *STEPS):
        operation = replace(operation, number=call.args[-1])
    if call.op in (*NORMS, "linear"):
        bias = None if call.op == "rms_norm" else call.args[2]
        operation = replace(operation, weight=call.args[1], bias=bias)
    _, truth = allowed(operation, list(inputs.values()))
    chain = Chain([operation], inputs | {site.name: site.shaped(output)}, truth.slack, wrong)
    return explain(chain, batch.idle, past=batch.past)
