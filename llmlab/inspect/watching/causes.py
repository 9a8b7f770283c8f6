"""Why one of PyTorch's ops gave a non-finite value."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.onsets.causes import Finding
from llmlab.inspect.watching import ops
from llmlab.inspect.wording import spell


class TorchCall(NamedTuple):
    name: str
    func: Callable[..., Any] | None  # None where the op cannot be run again
    args: tuple[Any, ...]  # as they were before the call
    kwargs: dict[str, Any]

    @property
    def arguments(self) -> tuple[object, object]:
        return self.args, {name: value for name, value in self.kwargs.items() if name != "out"}


def explain(call: TorchCall, out: Tensor, which: int, index: tuple[int, ...]) -> Finding:
    """The cause at `index` of `out`, which is number `which` of the op's float results."""
    got = float(out[index])
    for constant in ops.leaves(call.arguments):
        is_operand = call.name in ops.POINTWISE  # as opposed to a norm's order, say
        if is_operand and isinstance(constant, float) and not math.isfinite(constant):
            return Finding("undefined", f"{call.name} was given the constant {spell(constant)}")
    if call.name in ops.CASTS and (sources := ops.floats(call.args)):
        source = sources[-1 if call.name in ("copy", "setitem") else 0]
        true = float(source.broadcast_to(out.shape)[index])
        if abs(true) > torch.finfo(out.dtype).max:
            return Finding.overflow(true, out.dtype)
        return Finding("transfer", f"the transfer changed it from {spell(true)}")

    exact = _again(call, which, index, widen=True)
    if exact is None:
        return Finding("kernel", f"{call.name} made it from finite inputs, and cannot be replayed")
    if math.isfinite(exact) and abs(exact) > torch.finfo(out.dtype).max:
        return Finding.overflow(exact, out.dtype)
    if math.isinf(exact) and call.name in ("exp", "exp2", "expm1", "cosh", "sinh", "prod"):
        return Finding("overflow", "the true value exceeds even float64")
    if not math.isfinite(exact):
        example = "0/0" if math.isnan(got) else "1/0"
        return Finding("undefined", f"{call.name} is undefined for these inputs, as {example} is")
    for operand in ops.floats(call.arguments):  # autocast narrows them inside the op
        largest = float(operand.detach().nan_to_num(0.0, 0.0, 0.0).abs().max())
        if largest > torch.finfo(out.dtype).max:
            return Finding.overflow(largest, out.dtype, "in an input, ")
    plain = _again(call, which, index, widen=False)
    if plain is not None and not math.isfinite(plain):
        return Finding.overflow_on_the_way(exact)
    words = f"the {call.name} kernel is at fault, since the true value is {spell(exact)}"
    return Finding("kernel", words)


def _again(call: TorchCall, which: int, index: tuple[int, ...], *, widen: bool) -> float | None:
    """One value of the op, run on the CPU on copies. A custom op is no authority on itself."""
    if call.func is None or getattr(call.func, "namespace", "aten") != "aten":
        return None

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = torch.float64 if widen and value.is_floating_point() else value.dtype
            return value.detach().cpu().to(dtype, copy=True)  # MPS cannot cast to float64
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        is_float = isinstance(value, torch.dtype) and value.is_floating_point
        return torch.float64 if widen and is_float else value

    kwargs = {
        name: copied(v) for name, v in call.kwargs.items() if name not in ("out", "generator")
    }
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return float(ops.floats(call.func(*copied(call.args), **kwargs))[which][index])
    except (RuntimeError, TypeError, ValueError, IndexError):  # not on the CPU, or not in float64
        return None
