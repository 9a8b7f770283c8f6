"""What every thread runs: a loop over the instructions, with a barrier after each."""

import hashlib
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import carray, cfunc, types
from numba.core.caching import FunctionCache

from llmlab.dtypes import dtype_name
from llmlab.kernels.numba import instructions as w
from llmlab.kernels.numba import products, rowwise
from llmlab.kernels.numba import vectors as v

_LIKE = {torch.float32: np.float32(0), torch.float16: np.uint16(0), torch.bfloat16: np.int16(0)}


@v.inline
def _note_time(header: Any, index: int) -> None:
    if header[w.TIMES]:
        v.call_c(header[w.CLOCK], header[w.CLOCK_ID], header[w.TIMES] + 16 * index)


@v.kernel
def _execute(like: v.Like, address: int) -> None:
    header = carray(v.at(address), w.HEADER, np.int64)
    thread = np.int64(v.call_c(header[w.THREAD], 0, 0))
    threads, count = np.int64(v.call_c(header[w.THREADS], 0, 0)), header[w.COUNT]
    for index in range(count):
        words = v.at(address + 8 * (w.HEADER + index * w.WORDS))
        op, reals = carray(words, w.WORDS, np.int64), carray(words, w.WORDS, np.float64)
        if thread == 0:
            _note_time(header, index)
        if op[w.CODE] == w.MEASURE:  # they come last, and nothing waits for one
            rowwise.measure(like, op, (thread + index) % threads, threads)
            continue
        if op[w.CODE] == w.LINEAR:
            products.linear(like, op, thread, threads)
        elif op[w.CODE] == w.ATTENTION:
            products.attention(like, op, reals, thread, threads)
        else:
            rowwise.by_row(like, op, reals, thread, threads)
        if index + 1 < count:
            v.call_c(header[w.BARRIER], 0, 0)


def compile_worker(dtype: torch.dtype) -> Any:
    """Compiled at first use on a machine, and loaded from Numba's cache on disk after that."""
    like = _LIKE[dtype]

    def worker(address: int) -> None:
        _execute(like, address)

    # Numba names its cache files after the function, and notices changes to this file only. With
    # the dtype and a digest of all the sources in the name, no file can hold other code.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    worker.__qualname__ = f"worker_{dtype_name(dtype)}_{hashlib.sha256(sources).hexdigest()[:14]}"

    compiler = partial(cfunc, types.void(types.int64), error_model="numpy")
    try:
        return compiler(cache=True)(worker)
    except Exception as error:  # a damaged pickle can raise nearly anything
        problem = f"{type(error).__name__}: {error}"
    compiled = compiler(cache=False)(worker)  # an error that was not the cache's comes back here
    with suppress(OSError, RuntimeError):  # forget a damaged entry, so the next process replaces it
        FunctionCache(worker).flush()
    warnings.warn(
        f"Numba's cache could not be used ({problem}), so the {dtype_name(dtype)} CPU kernels were "
        "compiled without it, which takes some seconds. If this happens again, set "
        "NUMBA_CACHE_DIR to a folder that is writable and has room.",
        stacklevel=2,
    )
    return compiled
