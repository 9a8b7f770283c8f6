"""Where Triton kernels can run: on a GPU, or on the CPU in Triton's interpreter."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from llmlab.kernels.requirements import import_problem

HUGE_TILE = 2048  # keys
_HOW = "set TRITON_INTERPRET=1 before Python starts"
_NEW_NUMPY = np.lib.NumpyVersion(np.__version__) >= "2.4.0"


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        missing = import_problem("triton", "triton", look_only=True)
        return f"runs only on a CUDA GPU, or slowly on the CPU if you {_HOW}" + (
            f", and {missing}" if missing else ""
        )
    if problem := import_problem("triton", "triton"):
        return problem
    import triton

    if interpreting() and isinstance(triton.language.sum, triton.JITFunction):
        return f"was imported before its interpreter was turned on; {_HOW}"
    if interpreting() and triton.__version__.startswith("3.6.") and _NEW_NUMPY:
        return "needs Triton 3.7 or later, or NumPy before 2.4, for the interpreter to run loops"
    return None


def capability(device: torch.device) -> int:
    """80 for sm_80. The interpreter takes that one's tiles."""
    if interpreting():
        return 80
    card = _properties(device)
    return int(10 * card.major + card.minor)


def needs_huge_tiles(n_keys: int) -> bool:
    """The interpreter takes milliseconds for a tile of any size, so a GPU's would take minutes."""
    return interpreting() and n_keys > HUGE_TILE


def multiprocessors(device: torch.device) -> int:
    """The interpreter runs programs one by one, and takes just enough to split some work."""
    return 4 if interpreting() else int(_properties(device).multi_processor_count)


@cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def lacks_bfloat16(device: torch.device) -> bool:
    """The interpreter does bfloat16 arithmetic on the raw bits; before sm_80 GPUs have none."""
    return interpreting() or capability(device) < 80


@contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    """Triton launches on torch's current device and stream."""
    if not interpreting():
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
        return
    with np.errstate(all="ignore"), warnings.catch_warnings():  # NumPy would remark on each NaN
        warnings.filterwarnings("ignore", "All-NaN")
        yield
