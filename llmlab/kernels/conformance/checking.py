"""`llmlab.kernels.check`, and the quick form of it that `"auto"` makes."""

import warnings
from collections.abc import Sequence
from functools import cache

import torch

from llmlab import gpus
from llmlab.dtypes import DTYPES, dtype_name, parse_dtype
from llmlab.errors import LlmlabError
from llmlab.kernels import registry
from llmlab.kernels.conformance.report import Report
from llmlab.kernels.conformance.running import Result, run_cases
from llmlab.kernels.contract.cases import Case
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import Kernel


def check(
    backend: str,
    op: str | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Compare a backend's kernels with the ops in float64, on a seeded table of awkward cases.

        report = llmlab.kernels.check("mine")
        report.passed, report.failures

    By default it covers all its ops and dtypes, on the GPU if there is one that it runs on.
    """
    ops = registry.ops_of(backend)
    if backend == registry.AUTO:
        raise LlmlabError(f"Name the backend to check: {', '.join(registry.backends())}.")
    kernels = [
        registry.find(each, backend)
        for each in (ops if op is None or (isinstance(op, str) and not op) else [op])
    ]
    dtypes = list(DTYPES.values()) if dtype is None else [parse_dtype(dtype)]
    where = pick_device(device, kernels, dtypes)
    cases = [
        (kernel, case, each)
        for kernel in kernels
        for each in dtypes
        for case in cases_of(kernel.op)
        if case.layout != "far" or each.itemsize == 2  # in float32 it would span 16 GiB
        if case.format is None or kernel.takes(case.format)
    ]
    return Report(backend, str(where), tuple(run_cases(cases, where)))


def cases_of(op: str) -> Sequence[Case]:
    return OPS[op].cases


def quick_failure(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> Result | None:
    """The first of a few small cases that the kernel fails, if any."""
    quick = [case for case in cases_of(kernel.op) if case.quick]
    cases = (
        (kernel, each, dtype) for each in quick if not each.format or kernel.takes(each.format)
    )
    return next((result for result in run_cases(cases, device) if result.outcome == "failed"), None)


@cache
def distrust(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `"auto"` must not use a kernel here. It finds out once, and warns then."""
    if failure := quick_failure(kernel, device, dtype):
        warnings.warn(
            f"The {kernel.backend} {kernel.op} kernel failed its check on {device}, so it will "
            f"not be chosen automatically in {dtype_name(dtype)}. {failure}",
            stacklevel=2,
        )
        return f"failed its check on {device}"
    return None


def pick_device(asked: object, kernels: list[Kernel], dtypes: list[torch.dtype]) -> torch.device:
    """The working device that was asked for, or else the first that one of the kernels runs on."""
    device = _named_or_first(asked, kernels, dtypes)
    if device.type != "cpu" and (error := gpus.failure(device)):
        raise LlmlabError(
            f"Cannot check on {device}, which fails every call ({error}). Restart Python, or the "
            "notebook's kernel."
        )
    return device


def _named_or_first(
    asked: object, kernels: list[Kernel], dtypes: list[torch.dtype]
) -> torch.device:
    if asked is not None:
        name = str(asked).strip().lower()
        name = "cuda:0" if name == "cuda" else name
        if name not in (present := [*gpus.listed(), "cpu"]):
            raise LlmlabError(f"Cannot check on {asked!r}. This machine has: {', '.join(present)}.")
        if name != "cpu" and (why := gpus.problem(name)):
            raise LlmlabError(f"Cannot check on {name}: {why}.")
        return torch.device(name)
    devices = [torch.device(name) for name in (*gpus.usable(), "cpu")]
    usable = (d for d in devices if any(not k.refusal(d, t, ()) for k in kernels for t in dtypes))
    return next(usable, devices[0])
