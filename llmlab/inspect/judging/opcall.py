"""Turns what an observer is told about a site into the call that an op's rule can judge."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.recurrence import as_site
from llmlab.kernels.ops import OPS
from llmlab.models.program.events import Call


def op_call(call: Call) -> OpCall:
    """The call behind a site, on the CPU. A value that is passed on is its own argument."""
    call = call.with_all_keys()
    site, dtype = call.site, call.unit.dtype
    chosen = site.op == "softmax" and call.backend == call.unit.kernel("softmax").backend
    # Without reported scores, the attention kernel did its own softmax.
    if chosen and "scores" in call.reported and call.options.get("sinks") is None:
        return OpCall("softmax", (call.reported["scores"].cpu(),), {}, dtype)
    if site.op in ("attention", "softmax"):
        found = OpCall("attention", call.args, call.options, dtype, str(site.holds), call.reported)
    else:
        result = "state" if site.axes == "state" else "z"
        found = OpCall(site.op or "", call.args or (call.output,), call.options, dtype, result)
    return found.mapped(Tensor.cpu)


def op_output(call: OpCall, value: Tensor) -> Tensor:
    """A site's value as its kernel returned it: a projection has not been split into heads."""
    value = value.detach().cpu()
    split = call.result == "z" and value.ndim > len(OPS[call.op].shape_for(call.args))
    return value.transpose(1, 2).flatten(2) if split else value


def with_room_for_state(call: OpCall, take: Callable[[Tensor], Tensor]) -> OpCall:
    """With zeros for a recurrent kernel to fill. `take` puts a tensor where the kernel runs."""
    op, args = OPS[call.op], list(call.args)
    for given, filled in zip(op.places("carried"), op.places("next"), strict=True):
        args[filled] = take(torch.zeros(args[given].shape, dtype=args[given].dtype, device="cpu"))
    return replace(call, args=tuple(args))


def states_left(op: str, args: Sequence[Any]) -> dict[str, Tensor]:
    """After a recurrent kernel has run on these arguments: its result "state", on the CPU."""
    filled = OPS[op].places("next")
    return {"state": as_site(args[filled[0]].cpu())} if filled else {}


def with_strides(tensor: Tensor, strides: tuple[int, ...], device: torch.device) -> Tensor:
    """A copy with these strides, since some kernels fail only on some. The gaps are zero."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    storage = torch.zeros(span, dtype=tensor.dtype, device=device)
    return storage.as_strided(tensor.shape, strides).copy_(tensor)
