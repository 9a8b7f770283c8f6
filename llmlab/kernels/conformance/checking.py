"""`llmlab.kernels.check`, and the quick form of it that `"auto"` makes."""

import warnings
from functools import cache

import torch

from llmlab.dtypes import DTYPES, dtype_name, parse_dtype
from llmlab.errors import LlmlabError
from llmlab.kernels import registry
from llmlab.kernels.conformance.cases import CASES
from llmlab.kernels.conformance.report import Report
from llmlab.kernels.conformance.running import run_case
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
    if backend == registry.AUTO:
        raise LlmlabError(f"Name the backend to check: {', '.join(registry.backends())}.")
    kernels = [registry.find(each, backend) for each in ([op] if op else registry.ops_of(backend))]
    dtypes = list(DTYPES.values()) if dtype is None else [parse_dtype(dtype)]
    where = _pick_device(device, kernels, dtypes)
    results = [
        run_case(kernel, case, each, where)
        for kernel in kernels
        for each in dtypes
        for case in CASES
        if case.op == kernel.op
        and (case.layout != "far" or each.itemsize == 2)  # in float32 it would span 16 GiB
    ]
    return Report(backend, str(where), tuple(results))


@cache
def distrust(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `"auto"` must not use a GPU kernel here. It finds out once, and warns then."""
    for case in (case for case in CASES if case.op == kernel.op and case.quick):
        result = run_case(kernel, case, dtype, device)
        if result.outcome == "failed":
            warnings.warn(
                f"The {kernel.backend} {kernel.op} kernel failed its check on {device}, so it will "
                f"not be chosen automatically in {dtype_name(dtype)}. {result}",
                stacklevel=2,
            )
            return f"failed its check on {device}"
    return None


def _pick_device(asked: object, kernels: list[Kernel], dtypes: list[torch.dtype]) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += [*(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
    if asked is not None:
        name = str(asked).strip().lower()
        name = "cuda:0" if name == "cuda" else name
        if name not in present:
            raise LlmlabError(f"Cannot check on {asked!r}. This machine has: {', '.join(present)}.")
        return torch.device(name)
    devices = list(map(torch.device, present))
    usable = (d for d in devices if any(not k.refusal(d, t, ()) for k in kernels for t in dtypes))
    return next(usable, devices[0])
