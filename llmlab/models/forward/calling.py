"""Calls a kernel, and holds it to its op's contract."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from llmlab.errors import KernelError
from llmlab.kernels.contract.call import mismatch, same_bits
from llmlab.kernels.contract.plain import not_plain, resolved
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import Kernel
from llmlab.nodes import here
from llmlab.placement.memory import Memory, Moment, is_out_of_memory

# The tests hold these backends to the contract on every machine. Checking each call again would
# cost a tenth of a small model's time, so that is done only in a traced pass.
_PROVEN = frozenset({"eager", "sdpa", "numba"})


class PassThrough(BaseException):
    """Carries an error that is not the kernel's, such as a hook's, out through the kernel."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Stopwatch:
    """Times one kernel call by its device's clock."""

    def __init__(self, memory: Memory) -> None:
        self._now = memory.clock()
        self.start()

    def start(self) -> None:
        self._started: Moment = self._now()
        self._stopped: Moment | None = None

    def skip(self) -> None:
        """Record a time of zero, for a site that runs no kernel."""
        self._started = self._stopped = 0.0

    def stop(self) -> tuple[Moment, Moment]:
        """Stopping again changes nothing."""
        if self._stopped is None:
            self._stopped = self._now()
        return self._started, self._stopped


class InputGuard:
    """Notices whether a kernel writes to its inputs.

    PyTorch counts most in-place writes. In a traced pass, the inputs of a user's kernel are also
    copied, to catch the writes that it does not count, such as those through NumPy.
    """

    def __init__(self, kernel: Kernel, args: tuple[Any, ...], *, traced: bool) -> None:
        op = OPS[kernel.op]
        given = {i: arg for i, arg in enumerate(args) if isinstance(arg, Tensor)}
        packed = [arg.data for arg in args if isinstance(arg, Packed)]
        self.inputs = [arg for i, arg in given.items() if i not in op.filled] + packed
        self._copied: list[Tensor] = []
        if traced and not kernel.ours:
            # Weight matrices are left out, since copying one costs more than multiplying by it.
            matrices = [i for i in op.places("weight") if i in given and given[i].ndim > 1]
            self._copied = [arg for i, arg in given.items() if i not in (*op.filled, *matrices)]
        self._written = False
        self._remember()

    def written(self) -> bool:
        """Whether the kernel has written to them. Those that were copied get their values back."""
        for tensor, before in self._saved:
            if not same_bits(tensor, before):
                tensor.copy_(before)
                self._written = True
        self._written |= self._versions != [_version(tensor) for tensor in self.inputs]
        return self._written

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For code that runs in the middle of the kernel and is not its own, as a hook does."""
        self.written()
        yield
        self._remember()

    def _remember(self) -> None:
        self._versions = [_version(tensor) for tensor in self.inputs]
        self._saved = [(tensor, tensor.clone()) for tensor in self._copied]


def call_kernel(
    kernel: Kernel,
    site: str,
    memory: Memory,
    args: tuple[Any, ...],
    options: Mapping[str, Any],
    stopwatch: Stopwatch | None = None,
    guard: InputGuard | None = None,
) -> Tensor:
    """The kernel's result as a plain tensor, or a `KernelError`.

    A `stopwatch` means that the pass is traced, and the call is timed. Give a `guard` of `args`
    only to be able to pause it.
    """
    if kernel.op == "softmax":  # the only op whose input comes straight from another kernel's code
        if what := not_plain(args[0]):
            raise kernel_error(kernel, site, (), f"was given {what} by the attention kernel")
        args = (resolved(args[0]),)
    if OPS[kernel.op].packable and any(isinstance(arg, Packed) for arg in args):
        args = tuple(
            memory.claim(a) if isinstance(a, Tensor) and a is not b else a
            for a, b in zip(kernel.readable(args), args, strict=True)
        )
    if kernel.op != "copy":
        for arg in args:
            if isinstance(arg, Tensor) and not memory.holds(arg):
                problem = f"got a tensor that is not on {memory.label}"
                raise kernel_error(kernel, site, args, problem)
        if stopwatch is None and kernel.backend in _PROVEN:
            return memory.claim(_call(kernel, site, args, options, None))

    guard = guard or InputGuard(kernel, args, traced=stopwatch is not None)
    out = _call(kernel, site, args, options, stopwatch)
    if guard.written():
        raise kernel_error(kernel, site, args, "changed one of its inputs in place")
    op = OPS[kernel.op]
    like = args[op.output_index or 0]
    out = out if op.output_index is None else like
    if wrong := mismatch(out, op.shape_for(args), op.output_dtype(like.dtype), like.device):
        raise kernel_error(kernel, site, args, f"returned {wrong}")
    return memory.claim(resolved(out.detach() if out.requires_grad else out))


def _call(
    kernel: Kernel,
    site: str,
    args: tuple[Any, ...],
    options: Mapping[str, Any],
    stopwatch: Stopwatch | None,
) -> Tensor:
    passing = None
    here.beat()
    if options:
        options = {name: value for name, value in options.items() if name in kernel.options}
    try:
        if stopwatch:
            stopwatch.start()
        out: Tensor = kernel.fn(*args, **options)
        if stopwatch:
            stopwatch.stop()
    except PassThrough as carrier:
        passing = [carrier.error]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise kernel_error(kernel, site, args, f"raised {type(error).__name__}: {error}") from error
    if passing:
        raise passing.pop()
    return out


def kernel_error(kernel: Kernel, site: str, args: tuple[Any, ...], problem: str) -> KernelError:
    shapes = tuple(tuple(arg.shape) for arg in args if isinstance(arg, Tensor))
    advice = f' Fix it and register it again, or call model.use_kernels("auto", op="{kernel.op}").'
    words = f"At {site}, the {kernel.op} kernel {kernel.backend!r} {problem.rstrip('.')}."
    if shapes:
        words += f" Its inputs had the shapes {', '.join(str(list(shape)) for shape in shapes)}."
    error = KernelError(words + advice if OPS[kernel.op].swappable else words)
    error.site, error.op, error.backend, error.shapes = site, kernel.op, kernel.backend, shapes
    return error


def _version(tensor: Tensor) -> int:
    """PyTorch counts the in-place writes to each tensor, except those made for inference only."""
    return 0 if tensor.is_inference() else tensor._version
