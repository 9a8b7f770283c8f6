"""Which kernels exist, and which of them can run a given op."""

import inspect
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.errors import LlmlabError, one_of, several, unknown
from llmlab.kernels.direct import for_direct_calls
from llmlab.kernels.formats import check_name
from llmlab.kernels.formats.packed import Format, Packed
from llmlab.kernels.ops import KERNEL_OPS, OPS, check_op
from llmlab.nodes.code import Code

F = TypeVar("F", bound=Callable[..., Any])
Unavailable = Callable[[torch.device, torch.dtype], str | None]  # gives the reason, if any
Rounds = Callable[[Tensor, Format], Tensor]

AUTO, ANY_FORMAT = "auto", "*"
_FASTEST_FIRST = ("numba", "cupy", "triton", "sdpa", "eager")
GPU_BACKENDS = ("cupy", "triton")  # "auto" takes these only on CUDA
OURS = ("eager", "sdpa", "numba", "cupy", "triton", "liger")
# Ours too, unless a user registers the name, which was free in earlier releases. See `is_ours`.
INT8 = "int8"
_DEVICE_TYPES = ("cpu", "cuda", "mps")


@dataclass(frozen=True, eq=False)
class Kernel:
    op: str
    backend: str
    fn: Callable[..., Any]
    options: frozenset[str]
    devices: tuple[str, ...] | None = None
    dtypes: tuple[torch.dtype, ...] | None = None
    unavailable: Unavailable | None = None
    formats: frozenset[str] = frozenset()  # of the weights that it takes packed, or `ANY_FORMAT`
    # What it makes of its first argument before it multiplies by a weight packed in some format.
    rounds: Rounds | None = None

    def rounded(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments on which the op's definition gives what this kernel means to compute.

        An input that the kernel rounds comes back in float32, whatever its dtype was.
        """
        weight = next((arg for arg in args if isinstance(arg, Packed)), None)
        if self.rounds is None or weight is None:
            return tuple(args)
        return (self.rounds(args[0], weight.format), *args[1:])

    def takes(self, format: Format) -> bool:
        return format.name in self.formats or ANY_FORMAT in self.formats

    def readable(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments, with a packed weight widened if the kernel does not take its format."""
        return tuple(
            arg.widened() if isinstance(arg, Packed) and not self.takes(arg.format) else arg
            for arg in args
        )

    @property
    def fused(self) -> bool:
        return "tap" not in self.options

    @property
    def ours(self) -> bool:
        return self.backend in OURS or self.rounds is not None  # users cannot give `rounds`

    @property
    def native(self) -> bool:
        """Whether it runs as instructions, which the fused path can record."""
        return self.ours and self.backend in ("numba", INT8)

    @cached_property
    def direct(self) -> Callable[..., Any]:
        """`fn` as users call it. Their own kernels, and the ops' definitions, need no wrapper."""
        if not self.ours or self.backend == "eager":
            return self.fn
        native = self.backend != "sdpa"
        return for_direct_calls(self.fn, OPS[self.op], self.backend, self.options, native=native)

    @cached_property
    def code(self) -> Code:
        """A user's `fn`, for a Ray node."""
        return Code(self.fn, f"The {self.op} kernel {self.backend!r}")

    def _portable_(self) -> tuple[Any, ...]:
        """A node has our kernels already, compiled for its own hardware."""
        if self.ours and self in (FIXED.get(self.op), _kernels.get((self.op, self.backend))):
            return _own, (self.op, self.backend)
        op, backend, fn, *limits = (getattr(self, each.name) for each in fields(self))
        return Kernel, (op, backend, fn if self.ours else self.code, *limits)

    def refusal(
        self, device: torch.device, dtype: torch.dtype, needs: Collection[str]
    ) -> str | None:
        """Why this kernel cannot serve such a call, or `None` if it can."""
        if self.unavailable is not None and (reason := self.unavailable(device, dtype)):
            return reason
        if self.devices is not None and device.type not in self.devices:
            return f"runs only on {', '.join(self.devices)}"
        if self.dtypes is not None and dtype not in self.dtypes:
            return f"runs only in {', '.join(map(dtype_name, self.dtypes))}"
        missing = sorted(set(needs) - self.options)
        return f"lacks the option {', '.join(missing)}" if missing else None


Known = dict[tuple[str, str], Kernel]  # by op and backend
_kernels: Known = {}
_revision = 0


# The one kernel of each op that users cannot swap.
FIXED = {
    name: Kernel(name, "eager", op.definition, frozenset(op.options))
    for name, op in OPS.items()
    if not op.swappable
}


def _own(op: str, backend: str) -> Kernel:
    return FIXED.get(op) or find(op, backend)


def revision() -> int:
    """Goes up at every registration, so that live models know to bind their kernels again."""
    return _revision


def register(
    op: str,
    backend: str,
    *,
    devices: str | Iterable[str] | None = None,
    dtypes: str | torch.dtype | Iterable[str | torch.dtype] | None = None,
    formats: str | Iterable[str] = (),
) -> Callable[[F], F]:
    """Make a function available to `model.use_kernels` as `backend`'s kernel for `op`.

        @llmlab.kernels.register("rms_norm", "mine")
        def f(x, weight, eps): ...

    The function names the op's options that it supports, or takes `**options`. `devices` (types
    such as `"cuda"`) and `dtypes` limit where it can be chosen. Registering a name again replaces
    the kernel, also in models that already use it. A weight in one of its `formats` comes packed,
    and any other as an ordinary tensor.
    """
    check_op(op)
    if not isinstance(backend, str) or not backend.strip():
        raise LlmlabError(f"A backend's name must be a non-empty string, not {backend!r}.")
    if backend in (AUTO, *OURS):
        raise LlmlabError(f"The backend name {backend!r} is llmlab's own. Choose another.")
    device_types = None if devices is None else several(devices)
    for device_type in device_types or ():
        one_of("device type", device_type, _DEVICE_TYPES)
    parsed = None if dtypes is None else tuple(map(parse_dtype, several(dtypes)))
    names = frozenset(map(check_name, several(formats)))
    if names and not OPS[op].packable:
        raise LlmlabError(f"The op {op} is never given a packed weight. Leave out formats.")
    return lambda fn: _add(op, backend, fn, devices=device_types, dtypes=parsed, formats=names)


def built_in(
    op: str,
    backend: str,
    unavailable: Unavailable | None = None,
    formats: Iterable[str] = (),
    rounds: Rounds | None = None,
) -> Callable[[F], F]:
    names = frozenset(formats)
    return lambda fn: _add(op, backend, fn, unavailable=unavailable, formats=names, rounds=rounds)


def is_ours(backend: str) -> bool:
    """Whether the name stands for one of llmlab's backends now."""
    kernel = _kernels.get(("linear", backend))
    return backend in OURS or (kernel is not None and kernel.ours)


def backends(op: str | None = None) -> list[str]:
    """The backends that have a kernel for `op`, or for any op."""
    if op is not None:
        check_op(op)
    names = dict.fromkeys(backend for has, backend in _kernels if op in (None, has))
    return sorted(names, key=lambda name: OURS.index(name) if name in OURS else len(OURS))


def get(op: str, backend: str = "eager") -> Callable[..., Any]:
    """A kernel's function, to call or wrap: `get("rms_norm")(x, weight, 1e-6)`.

    A built-in kernel takes all of its op's options, so a wrapper can pass on `**options`. One that
    the kernel lacks must be at its default, or the call raises an `UnsupportedError`.
    """
    return find(op, backend).direct


def find(op: str, backend: str) -> Kernel:
    if check_op(op) not in ops_of(backend):
        raise LlmlabError(
            f"The backend {backend!r} has no {op} kernel, only {', '.join(ops_of(backend))}. "
            f"For {op}, choose from: {', '.join(backends(op))}."
        )
    return _kernels[op, backend]


def ops_of(backend: object) -> list[str]:
    if isinstance(backend, str) and backend == AUTO:
        return list(KERNEL_OPS)
    ops = [op for op in KERNEL_OPS if isinstance(backend, str) and (op, backend) in _kernels]
    if not ops:
        raise unknown("backend", backend, [AUTO, *backends()])
    return ops


def known_now() -> Known:
    """The kernels as they are registered now, for a result that runs the model again later."""
    return dict(_kernels)


def candidates(op: str, choice: str, known: Known | None = None) -> list[Kernel]:
    """The kernels to try for a choice, in order. An explicit choice has no fallback."""
    if known and (op, choice) in known:
        return [known[op, choice]]
    if not isinstance(choice, str) or choice != AUTO:
        return [find(op, choice)]
    return [_kernels[op, name] for name in _FASTEST_FIRST if (op, name) in _kernels]


def needs_self_check(backend: str) -> bool:
    """Whether `"auto"` tries a few cases first, as the code is compiled for hardware not tested."""
    tested = sys.platform == "linux" and platform.machine() == "x86_64"
    return backend in GPU_BACKENDS or (backend == "numba" and not tested)


def _add(op: str, backend: str, fn: F, **limits: Any) -> F:
    global _revision
    kernel = Kernel(op, backend, fn, _options_of(op, fn), **limits)
    if not kernel.ours:  # a user's backend replaces the whole of ours of that name
        for key in [key for key, old in _kernels.items() if old.backend == backend and old.ours]:
            del _kernels[key]
    _kernels[op, backend] = kernel
    _revision += 1
    return fn


def _options_of(op: str, fn: Callable[..., Any]) -> frozenset[str]:
    """The options that `fn` supports, after checking that it can be called as `op`."""
    if not callable(fn):
        raise LlmlabError(f"A kernel must be a function, not {fn!r}.")
    try:
        signature = inspect.signature(fn)
    except ValueError:  # a function written in C, such as torch.add
        return frozenset()
    known = KERNEL_OPS[op].options
    options = {name for name in known if name in signature.parameters}
    if any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        options |= set(known) - set(KERNEL_OPS[op].must_name)
    try:
        signature.bind(*KERNEL_OPS[op].arguments, **dict.fromkeys(options))
    except TypeError as error:
        offered = f", and may name the options {', '.join(known)}" if known else ""
        raise LlmlabError(
            f"A {op} kernel takes ({', '.join(KERNEL_OPS[op].arguments)}){offered}. "
            f"This one takes {signature}: {error}."
        ) from None
    return frozenset(options)
