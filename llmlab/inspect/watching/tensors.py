"""Reading tensors of any kind without disturbing the run that owns them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
REALS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
FLOATS = REALS | {torch.complex64, torch.complex128} | {getattr(torch, name) for name in _FLOAT8}
# What reading an unusual tensor raises: a meta tensor, say, or one under vmap. It must not end the
# user's run, so it is counted, and the verdict gives the count.
UNREADABLE = (RuntimeError, TypeError, ValueError, LookupError, ArithmeticError)
_LEAVES = {
    Tensor,
    nn.Parameter,
    int,
    float,
    bool,
    str,
    slice,
    type(None),
    torch.dtype,
}  # common ones
_PYTHON = torch._C.DispatchKey.Python

# Other modes must not see our reads: they may count ops, or cache them for a recomputation.
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch


@contextmanager
def unobserved(value: object = None) -> Iterator[None]:
    """For reading the tensors in `value`. Neither autograd nor any mode sees it."""
    with no_function_modes(), dispatch_guard(value), torch.inference_mode():
        yield


def dispatch_guard(value: object) -> AbstractContextManager[object]:
    """Turns Python's dispatch off, unless a tensor in `value` can be read only through it."""
    for x in leaves(value):
        if type(x) not in _LEAVES and isinstance(x, Tensor) and _dispatches_itself(x):
            return nullcontext()
    return no_dispatch_modes()


def _dispatches_itself(x: Tensor) -> bool:
    """A subclass with ops of its own. One that is made of several tensors is not read as one."""
    is_composite = hasattr(x, "__tensor_flatten__") or isinstance(x, FakeTensor)
    return not is_composite and torch._C._dispatch_keys(x).has(_PYTHON)


def local(x: Tensor) -> Tensor | None:
    """The dense values that this process holds of `x`, or `None` if it cannot read them.

    An op on a DTensor may run a collective, so only its shard is ever read. The result of an
    asynchronous collective is ready once an op has used it, or after `wait_for`.
    """
    if type(x) is not Tensor and type(x) is not nn.Parameter:
        if isinstance(shard := getattr(x, "_local_tensor", None), Tensor):
            return local(shard)
        if hasattr(x, "trigger_wait"):  # the result of an asynchronous collective
            return local(x.elem)  # type: ignore[attr-defined]
        if nn.parameter.is_lazy(x):
            return None
        if torch._C._dispatch_keys(x).has(_PYTHON):
            is_off = torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON)
            if is_off or not _dispatches_itself(x):
                return None
    return x if x.layout is torch.strided and not x.is_nested else None


def wait_for(value: object) -> None:
    """Finish the asynchronous collectives whose results are in `value`. It starts none."""
    for x in leaves(value):
        if isinstance(x, Tensor) and type(x) is not Tensor:
            shard = getattr(x, "_local_tensor", x)
            if hasattr(shard, "trigger_wait"):
                shard.trigger_wait()


def leaves(value: object) -> list[object]:
    """Everything in the lists, tuples, dicts and dataclasses of `value`, in order."""
    if isinstance(value, dict):
        value = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, field.name, None) for field in fields(value)]  # type: ignore[arg-type]
    if not isinstance(value, list | tuple):
        return [value]
    found = []
    for item in value:
        if type(item) in _LEAVES:
            found.append(item)
        else:
            found += leaves(item)
    return found


def floats(value: object) -> list[Tensor]:
    """The readable floating-point and complex tensors in an argument or a result."""
    found = []
    for item in (value,) if type(value) in _LEAVES else leaves(value):
        if isinstance(item, Tensor) and item.dtype in FLOATS:
            x = local(item)
            if x is not None and x.numel():
                found.append(x)
    return found


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to everything in its lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    if type(value) is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    return change(value)


def real(x: Tensor) -> Tensor:
    """`x` in a dtype that has every op. Of a complex number, the part that is further from 0."""
    if x.dtype in REALS:
        return x
    if not x.is_complex():
        return x.float()
    x = x.resolve_conj()
    return torch.where(x.imag.isnan() | (x.imag.abs() > x.real.abs()), x.imag, x.real)


def bounds(x: Tensor) -> tuple[float, float]:
    """The least and greatest value. Both are NaN if any value is."""
    low, high = real(x).aminmax()
    return low.item(), high.item()


def is_finite(x: Tensor) -> bool:
    """`x.isfinite().all()` without its temporaries, which are large for logits."""
    return all(map(math.isfinite, bounds(x)))


def broadcasts(x: Tensor, out: Tensor) -> bool:
    pairs = zip(reversed(x.shape), reversed(out.shape), strict=False)
    return x.ndim <= out.ndim and all(have in (1, want) for have, want in pairs)


def first_index(cells: Tensor) -> tuple[int, ...]:
    """Of the first true cell."""
    return index_of(int(cells.flatten().byte().argmax()), cells.shape)


def index_of(flat: int, shape: torch.Size) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape))
