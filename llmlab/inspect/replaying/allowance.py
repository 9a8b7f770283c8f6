"""An operation's true result, and how far another engine may be from it for the same inputs.

It starts from the rules that `compare` holds our own kernels to, and adds what only another engine
does: it makes its own rotary tables, and may have other weights, sums and a table for GELU.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.inspect.engines.formats import typical_error
from llmlab.inspect.engines.roundings import gelu_table
from llmlab.inspect.judging.errors import chunks, truth
from llmlab.inspect.replaying.operation import Operation
from llmlab.kernels import eager
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.rounding import U32, Precision, Truth
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.top_k import is_possible

PRODUCTS = ("linear", "router_linear", "expert_linear", "head_linear")  # with a weight matrix
_BLOCK = 32  # weights that share a scale, in most formats


def allowed(operation: Operation, inputs: Sequence[Tensor]) -> tuple[OpCall, Truth]:
    call = operation.call(inputs)
    parts = [truth(call, tokens) for tokens in chunks(call, _widest(call))]
    value, slack = _joined([part.value for part in parts]), _joined([part.slack for part in parts])
    counted = parts[0].counted
    if call.result in ("qk", "scores"):
        counted = _joined([part.counted for part in parts])

    accepts = None
    if call.op == "top_k":
        accepts = partial(is_possible, call, slice(None), Precision.of(call.dtype))

    x = call.args[0]
    if call.op == "rope":  # an angle is a float32 product, and grows with the position
        partner = eager.rope(x, *_quarter_turn(call.args[1]), **call.options)
        angle = 6 * U32 * operation.tokens.positions.abs()[:, None, :, None]
        slack = slack + angle * (x.abs().double() + partner.abs())
    if operation.narrow_sums:
        slack = slack * (operation.tokens.positions.sqrt() / 4).clamp(min=1)[:, None, :, None]
    if operation.gelu_table:
        gate = 1.0 if call.args[1] is None else call.args[1].double()
        error = (gelu_table(x.float()) * gate - value).abs()
        slack = slack + 2 * error + Precision.of(torch.float16).u * 4 * (x * gate).abs()
    if operation.weight_format:
        slack = slack + 5 * format_error(call, operation.weight_format)
    return call, Truth(operation.finish(value), operation.finish(slack).abs(), counted, accepts)


def _widest(call: OpCall) -> Tensor:
    """What sets the number of tokens that are judged at once."""
    x: Tensor = call.args[0]
    if call.op != "expert_linear":
        return x
    return torch.empty(OPS[call.op].shape_for(call.args), device="meta")


def _joined(parts: Sequence[Tensor | None]) -> Tensor:
    tensors = [part for part in parts if part is not None]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, -2)


def _quarter_turn(cos: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(cos), torch.ones_like(cos)


def format_error(call: OpCall, weight_format: str) -> Tensor:
    """The usual error of a product or a lookup, once its matrix is rounded to a format."""
    op = OPS[call.op]
    place = op.places("weight")[0] if call.op in PRODUCTS else 0
    rows: Tensor = call.args[place]

    def blocks(x: Tensor) -> Tensor:
        padded = functional.pad(x.float(), (0, -x.shape[-1] % _BLOCK))
        return torch.unflatten(padded, -1, (-1, _BLOCK))

    # The largest of 32 normal values is about 2.4 times their rms.
    sizes: Tensor = (blocks(rows).abs().amax(-1) / 2.4).square()
    sizes = torch.maximum(sizes, sizes.mean(-1, keepdim=True)) * typical_error(weight_format) ** 2
    if call.op not in PRODUCTS:
        return torch.sqrt(sizes).repeat_interleave(_BLOCK, -1)[..., : rows.shape[-1]]
    squares, no_bias = blocks(call.args[0]).square().sum(-1), [None] * len(call.args[place + 1 :])
    return torch.sqrt(op.definition(squares, *call.args[1:place], sizes, *no_bias))
