"""One call of a PyTorch op, and running it again on copies of its arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.watching import ops
from llmlab.inspect.watching.tensors import FLOATS, floats, leaves, local, mapped, real

Edit = Callable[[Tensor], Tensor]


class CannotReplay(Exception):
    """The message says why, as a clause."""


@dataclass
class TorchCall:
    op: ops.Op
    func: Callable[..., Any] | None
    args: tuple[Any, ...]  # as they were before the call
    kwargs: dict[str, Any]
    which: int = 0  # the result in question, counting the floating-point ones
    written: tuple[Tensor, Any] | None = None  # the result is this tensor at this index
    is_random: bool = False  # known once it has been replayed
    name: str = field(init=False)
    operands: list[Tensor] = field(init=False)  # the floating-point arguments that it reads

    def __post_init__(self) -> None:
        name = self.name = self.op.name
        if name in ops.CASTS and self.args:
            self.operands = floats(self.args[0])
        elif name in ops.SHAPED_LIKE:
            self.operands = floats(self.args[1:])
        else:
            self.operands = floats(self.arguments if self.kwargs else self.args)

    @property
    def arguments(self) -> list[object]:
        return leaves((self.args, [v for name, v in self.kwargs.items() if name != "out"]))

    @property
    def constants(self) -> list[float]:
        return [float(c) for c in self.arguments if isinstance(c, int | float)]

    @property
    def is_sharded(self) -> bool:
        return any(isinstance(x, Tensor) and local(x) is not x for x in self.arguments)

    def replay(self, edit: Edit = lambda x: x, *, wide: bool = False) -> Tensor:
        """The result on the CPU, as real numbers, with `edit` applied to each operand first.

        `wide` computes in float64. Only PyTorch's own ops are run: another may have side effects,
        and is no authority on itself.
        """
        func = _grouped_product if self.name in ops.GROUPED_PRODUCTS else self.func
        if func is None:
            raise CannotReplay("it hides its ops, so it was not run again")
        if not (self.op.builtin or func is _grouped_product):
            raise CannotReplay("it is not one of PyTorch's own ops, so it was not run again")

        def copied(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value in FLOATS and wide:
                return _widest(value)
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if not isinstance(value, Tensor):
                return value
            x = local(value)
            if x is None or (x.numel() and not x.untyped_storage().nbytes()):
                raise CannotReplay("one of its arguments cannot be read, so it was not run again")
            if x.dtype not in FLOATS:
                return x.to("cpu", copy=True)
            x = edit(x).cpu()  # first, since MPS has no float64
            return x.to(_widest(x.dtype) if wide else x.dtype, copy=True)

        kwargs = {k: v for k, v in self.kwargs.items() if k not in ("out", "generator", "device")}
        args, state = mapped(self.args, copied), torch.get_rng_state()
        try:
            out = func(*args, **mapped(kwargs, copied))
            self.is_random = self.is_random or not torch.equal(state, torch.get_rng_state())
            return real(floats(args[0] if out is None else out)[self.which])
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            raise CannotReplay(f"it does not run on the CPU{' in float64' * wide}") from None
        finally:
            torch.set_rng_state(state)


def _widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def _grouped_product(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, **_: object
) -> Tensor:
    """`grouped_mm` as plain products, since PyTorch's has no float64. `offs` ends each group."""
    if offs is None:
        return a @ b if bias is None else a @ b + bias.unsqueeze(-2)
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if (a.ndim, b.ndim) == (2, 3):  # each group of rows goes through its own expert
        parts = [a[rows] @ b[n] + (0 if bias is None else bias[n]) for n, rows in enumerate(groups)]
        return torch.cat(parts)
    if (a.ndim, b.ndim) == (3, 2):
        return torch.cat([a[n] @ b[:, columns] for n, columns in enumerate(groups)], 1)
    return torch.stack([a[:, inner] @ b[inner] for inner in groups])  # the experts' gradients


def written_part(call: TorchCall, out: Tensor) -> Tensor:
    """A grouped product leaves the rows after its last group uninitialised."""
    offs = call.kwargs.get("offs", call.args[2] if call.args[2:] else None)
    is_by_rows = [x.ndim for x in call.operands[:2]] == [2, 3]
    ends = local(offs) if is_by_rows and isinstance(offs, Tensor) else None
    return out if ends is None else out[: int(ends[-1])]


def one_by_one(call: TorchCall, count: int) -> Iterator[TorchCall]:
    """An op on lists of `count` tensors, as a call for each."""
    for n in range(count):
        args = tuple(
            arg[n : n + 1] if isinstance(arg, list | tuple) and len(arg) == count else arg
            for arg in call.args
        )
        yield TorchCall(call.op, call.func, args, call.kwargs)
