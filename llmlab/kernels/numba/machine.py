"""Runs instructions on PyTorch's own OpenMP threads, so that no second pool fights them."""

import ctypes
import struct
import time
from functools import cache
from typing import Any

import torch

from llmlab.dtypes import DTYPES
from llmlab.kernels.numba.instructions import BadArgumentError, Instruction
from llmlab.kernels.requirements import import_problem
from llmlab.nodes import here

_SYMBOLS = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier", "clock_gettime")
NATIVE_ROWS = 24  # of x; up to this, a product is faster here than through the BLAS
_WORTH_SHARING = 2**14  # elements; less is done sooner than a second thread wakes


@cache
def _runtime() -> tuple[Any, bytes] | None:
    """The function that starts a team of threads, and the header's first words."""
    try:
        library = ctypes.CDLL(torch._C.__file__)  # its dependencies are searched too
        addresses = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _SYMBOLS]
        start = library["GOMP_parallel"]
    except (OSError, AttributeError):
        return None
    start.restype = None
    start.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return start, struct.pack("5q", *addresses, time.CLOCK_MONOTONIC)


@cache
def _missing() -> str | None:
    if _runtime() is None:
        return "needs a PyTorch whose OpenMP has the GNU interface, as on Linux"
    return import_problem("numba", None)


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    return _missing() if device.type == "cpu" else "runs only on the CPU"


@cache
@here.patiently()
def _worker() -> Any:
    from llmlab.kernels.numba.worker import compile_worker

    return compile_worker()


@cache
@here.patiently()
def _routine(code: int, dtype: torch.dtype) -> int:
    """The address of the code that runs such an instruction."""
    if dtype not in DTYPES.values():
        raise BadArgumentError(f"numba has no kernels for {dtype}.")
    from llmlab.kernels.numba.worker import ROUTINES, compile_routine

    return int(compile_routine(ROUTINES[code], dtype).address)


@cache
def native_rows() -> int:
    """MKL takes a slow path on AMD's processors, so with AVX-512 we stay ahead of it for longer."""
    from llvmlite import binding

    slow_blas = torch.backends.mkl.is_available() and binding.get_host_cpu_name().startswith(
        "znver"
    )
    return 512 if slow_blas and torch.backends.cpu.get_cpu_capability() == "AVX512" else NATIVE_ROWS


@cache
def header(count: int) -> bytes:
    runtime = _runtime()
    if runtime is None:
        raise RuntimeError(f"numba {_missing()}")
    return runtime[1] + struct.pack("2q", count, 0)


def packed(instruction: Instruction, dtype: torch.dtype) -> bytes:
    """Its words. The first instruction of a kind and dtype has its routine compiled or loaded."""
    return instruction.packed(_routine(instruction.code, dtype))


def start(program: bytes | int, threads: int) -> None:
    """Run a header and its instructions, given as bytes or by address. It lets go of the GIL."""
    runtime = _runtime()
    assert runtime is not None
    runtime[0](_worker().address, program, threads, 0)


def run(instruction: Instruction, dtype: torch.dtype) -> torch.Tensor:
    """One instruction. Gives its output."""
    n0, n1, n2, width = instruction.shape
    work = n0 * n1 * n2 * width * max(1, instruction.ints[0])
    threads = torch.get_num_threads() if work >= _WORTH_SHARING else 1
    start(header(1) + packed(instruction, dtype), threads)
    return instruction.output
