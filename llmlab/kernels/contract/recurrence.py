"""What the recurrent ops are written with.

Such an op takes the state before its tokens, and fills another tensor with the state after them.
It never changes the first, so a pass can be run again. Its results are its output and that state.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.rounding import Truth


def as_site(state: Tensor) -> Tensor:
    """`[batch, heads, n, m]` as `[batch, heads, 1, n * m]`: one value for the whole pass."""
    return state.flatten(2)[:, :, None]


def asked_for(call: OpCall, tokens: slice, output: Truth, state: Truth) -> Truth:
    """The result in question, out of the truths for a whole call."""
    if call.result == "state":
        return Truth(as_site(state.value), as_site(state.slack))
    return Truth(output.value[..., tokens, :], output.slack[..., tokens, :])


def run_whole(
    both: Callable[..., tuple[Tensor, Tensor]], call: OpCall, tokens: slice = slice(None)
) -> Tensor:
    """An op's `partly`. `both` takes every argument but the last, and gives output and state."""
    out, state = both(*call.args[:-1], **call.options)
    return as_site(state) if call.result == "state" else out[..., tokens, :]


def in_float64(call: OpCall) -> list[Any]:
    """Every argument but the one that the op fills."""
    return [arg.double() if isinstance(arg, Tensor) else arg for arg in call.args[:-1]]


def keeping(results: tuple[Tensor, Tensor], next_state: Tensor | None) -> Tensor:
    """Stores the state, unless the caller has no use for it, and gives the output."""
    if next_state is not None:
        next_state.copy_(results[1])
    return results[0]
