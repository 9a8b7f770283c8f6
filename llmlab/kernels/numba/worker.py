"""What every thread runs: a loop over the instructions, with a barrier after each.

An instruction names its routine by address. Each routine is compiled on its own, for one dtype,
when it is first needed, so a model waits only for the code that it runs.
"""

import hashlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import carray, cfunc, types
from numba.core.caching import FunctionCache

from llmlab.dtypes import dtype_name
from llmlab.kernels.numba import cellwise, products, recurrent, routing, rowwise
from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba import vectors as v
from llmlab.kernels.numba.packed import driver

_LIKE = {torch.float32: np.float32(0), torch.float16: np.uint16(0), torch.bfloat16: np.int16(0)}

Routine = Callable[[v.Like, Any, Any, int, int], None]  # like, words, reals, thread, threads
_CODES: dict[Routine, tuple[int, ...]] = {
    products.linear: (w.LINEAR, w.HEAD_LINEAR, w.EXPERT_LINEAR),
    driver.packed_linear: (w.PACKED_LINEAR, w.PACKED_EXPERT_LINEAR),
    driver.widen_rows: (w.WIDEN_PACKED,),
    products.attention: (w.ATTENTION,),
    rowwise.measure: (w.MEASURE,),
    rowwise.by_row: (
        *(w.RMS_NORM, w.LAYER_NORM, w.ROPE, w.ACTIVATION),
        *(w.ADD, w.COPY, w.WIDEN, w.NARROW),
    ),
    cellwise.by_cell: (w.SCALE, w.MULTIPLY, w.SIGMOID, w.CLAMPED_SWIGLU, w.CONCAT, w.EXPERT_SUM),
    routing.router_linear: (w.ROUTER_LINEAR,),
    routing.route: (w.TOP_K, w.ROUTER),
    recurrent.conv: (w.CONV,),
    recurrent.steps: (w.TIME_STEP, w.DECAY),
    recurrent.scan: (w.DELTA_RULE, w.SSM_SCAN),
    recurrent.gated_norm: (w.GATED_NORM,),
}
ROUTINES = {code: routine for routine, codes in _CODES.items() for code in codes}


@v.inline
def _note_time(header: Any, index: int) -> None:
    if header[w.TIMES]:
        v.call_c(header[w.CLOCK], header[w.CLOCK_ID], header[w.TIMES] + 16 * index)


@v.kernel
def _execute(address: int) -> None:
    header = carray(v.at(address), w.HEADER, np.int64)
    thread = np.int64(v.call_c(header[w.THREAD], 0, 0))
    threads, count = np.int64(v.call_c(header[w.THREADS], 0, 0)), header[w.COUNT]
    for index in range(count):
        words = address + 8 * (w.HEADER + index * w.WORDS)
        op = carray(v.at(words), w.WORDS, np.int64)
        if thread == 0:
            _note_time(header, index)
        measures = op[w.CODE] == w.MEASURE  # they come last, and nothing waits for one
        turn = (thread + index) % threads if measures else thread
        v.call_c(op[w.ROUTINE], words, threads << 32 | turn)
        if index + 1 < count and not measures:
            v.call_c(header[w.BARRIER], 0, 0)


def compile_worker() -> Any:
    def worker(address: int) -> None:
        _execute(address)

    return compile_cached(worker, "worker", types.void(types.int64))


@cache
def compile_routine(routine: Routine, dtype: torch.dtype) -> Any:
    like = _LIKE[dtype]

    def entry(address: int, team: int) -> int:
        words = v.at(address)
        op, reals = carray(words, w.WORDS, np.int64), carray(words, w.WORDS, np.float64)
        routine(like, op, reals, team & 0xFFFFFFFF, team >> 32)
        return 0

    name = f"{routine.__name__}_{dtype_name(dtype)}"
    return compile_cached(entry, name, types.int32(types.int64, types.int64))


def compile_cached(fn: Callable[..., Any], name: str, signature: Any) -> Any:
    """Compiled at first use on a machine, and loaded from Numba's cache on disk after that."""
    # Numba names its cache files after the function, and notices changes to this file only. With
    # the routine, its dtype and a digest of all the sources in the name, no file holds other code.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    fn.__qualname__ = f"{name}_{hashlib.sha256(sources).hexdigest()[:14]}"

    compiler = partial(cfunc, signature, error_model="numpy")
    try:
        return compiler(cache=True)(fn)
    except Exception as error:  # a damaged pickle can raise nearly anything
        problem = f"{type(error).__name__}: {error}"
    compiled = compiler(cache=False)(fn)  # an error that was not the cache's comes back here
    with suppress(OSError, RuntimeError):  # forget a damaged entry, so the next process replaces it
        FunctionCache(fn).flush()
    warnings.warn(
        f"Numba's cache could not be used ({problem}), so the CPU kernels were compiled without "
        "it, which takes some seconds. If this happens again, set NUMBA_CACHE_DIR to a folder "
        "that is writable and has room.",
        stacklevel=1,  # so that it is shown once, and not for each routine
    )
    return compiled
