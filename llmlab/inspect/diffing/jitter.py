"""Finds what rounding can do to any code, by running it with each op's operands disturbed.

Each value is moved up or down, at random, by twice the most that one rounding can move it. The
change in the result then follows the code's conditioning: it is large after a cancellation, a
softmax of large scores or a near tie, and small elsewhere.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from llmlab.kernels.contract.rounding import U32

_LARGE = 2**18  # values in a weight matrix
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm"})
_CONVOLUTIONS = frozenset({"convolution", "_convolution", "_cudnn_rnn"})
# These round nothing. Their operands may be whole tables or caches.
_EXACT = """_to_copy clone copy copy_ cat stack index index_select gather embedding repeat roll flip
    _unsafe_view index_put index_put_ index_copy index_copy_ masked_fill masked_fill_ where eq ne
    constant_pad_nd tril triu neg isnan isinf _local_scalar_dense"""
_SKIPPED = frozenset(_EXACT.split())


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def step_of(dtype: torch.dtype) -> float:
    """The relative size of the disturbance. Wide dtypes also allow for the order of long sums."""
    return torch.finfo(dtype).eps * 16 if dtype.itemsize > 2 else torch.finfo(dtype).eps + 32 * U32


def tf32_ops() -> frozenset[str]:
    """The ops in which CUDA may round float32 operands to float16's precision."""
    backends: Any = torch.backends
    allowed = ((backends.cuda.matmul, _PRODUCTS), (backends.cudnn.conv, _CONVOLUTIONS))
    return frozenset(op for flags, ops in allowed if flags.fp32_precision == "tf32" for op in ops)


class Jitter(TorchDispatchMode):
    """Disturbs the operands of every op, by a share that is set for each module."""

    def __init__(self, tf32: frozenset[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._step, self._entered, self._tf32 = 0.0, False, tf32
        self._generator, self._seed, self._sign = torch.Generator(), 0, 1

    def begin(self, run: int) -> None:
        """An odd run mirrors the one before, so that one of the two tips a near tie."""
        self._seed, self._sign = run // 2 * 2**24, -1 if run % 2 else 1

    def set(self, step: float) -> None:
        """At 0 it also leaves PyTorch's stack of modes if it can, since being there slows ops."""
        self._step, self._seed = step, self._seed + 1
        self._generator.manual_seed(self._seed)  # which keeps mirrored runs in step
        if step and not self._entered:
            self._entered = True
            self.__enter__()  # type: ignore[no-untyped-call]
        elif not step and _get_current_dispatch_mode() is self:
            self._entered = False
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._step and isinstance(func, torch._ops.OpOverload) and not func.is_view:
            name = func.overloadpacket.__name__
            if not (name in _SKIPPED or name.endswith("_like") or name.startswith("new_")):
                args = self._operands(func, name, args)
        return func(*args, **kwargs or {})

    def _operands(self, func: Any, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        step = max(self._step, step_of(torch.float16)) if name in self._tf32 else self._step
        floats = {
            at: x
            for at, (x, formal) in enumerate(zip(args, func._schema.arguments, strict=False))
            if isinstance(x, Tensor) and x.layout == torch.strided and x.itemsize > 1
            if (x.is_floating_point() or x.is_complex()) and not (formal.is_write or x.is_meta)
        }
        if name in _PRODUCTS and len(floats) > 1:
            # Disturbing one factor of each term does as much as disturbing the other.
            largest = max(floats, key=lambda at: floats[at].numel())
            floats = {at: x for at, x in floats.items() if at != largest or x.numel() < _LARGE}
        return tuple(self._moved(x, step) if at in floats else x for at, x in enumerate(args))

    def _moved(self, x: Tensor, step: float) -> Tensor:
        signs = torch.randint(2, x.shape, generator=self._generator, dtype=torch.int8, device="cpu")
        moved = torch.empty_like(x).copy_(
            x + x * (2 * signs - 1).to(x.device) * (self._sign * step)
        )
        if x.is_complex():
            return moved
        # A tensor of whole numbers is a mask, positions or counts, and is exact.
        return torch.where(moved.isfinite() & (x != x.round()).any(), moved, x, out=moved)
