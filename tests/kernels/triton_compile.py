"""Compiles what the backend would launch, for a GPU that is not here. Run as a script."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from llmlab.kernels.formats.examples import FORMATS, like
from llmlab.kernels.triton import (
    backend,
    kernels,
    packed,
    packed_kernel,
    runtime,
    statistics,
    statistics_kernel,
)


def described(kernel):
    """`order` has the PTX instructions that reach global memory or order it."""
    instruction = r"\b(?:(?:ld|st|atom|red)\.global[\w.:]*|bar\.sync|barrier[\w.]*)"
    return {
        "name": kernel.name,
        "size": len(kernel.asm["cubin"]),
        "shared": kernel.metadata.shared,
        "order": re.findall(instruction, kernel.asm["ptx"]),
    }


def main(arch):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    runtime.capability = lambda device: arch
    runtime.multiprocessors = lambda device: 80
    compiled = []

    class CompileOnly:
        def __init__(self, function):
            self.function = function

        def __getitem__(self, grid):
            return lambda *a, **k: compiled.append(self.function.warmup(*a, grid=grid, **k))

    for name in ("softmax", "attention", "decode"):
        setattr(kernels, name, CompileOnly(getattr(kernels, name)))
    statistics_kernel.measure = CompileOnly(statistics_kernel.measure)
    statistics.measure([(torch.zeros(1, 2, 3), None)])
    padding = torch.zeros(1, 512, dtype=torch.bool)
    options = {"padding": padding, "window": 9, "slopes": torch.ones(4), "softcap": 30.0}
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for width in (77, 20_000):
            backend.softmax(torch.zeros(3, width, dtype=dtype))
        for queries, dim, chosen in (
            (512, 128, {}),
            (1, 80, options),
            (9, 80, options),
            (512, 256, {"padding": padding}),
        ):
            keys = torch.zeros(1, 2, 512, dim, dtype=dtype)
            backend.attention(torch.zeros(1, 4, queries, dim, dtype=dtype), keys, keys, **chosen)
    packed_kernel.linear = CompileOnly(packed_kernel.linear)
    dtypes = torch.float16, torch.bfloat16, torch.float32
    for index, name in enumerate(packed.FORMATS):  # each format, dtype and tile, but not each pair
        x = torch.zeros(1, 64 if index in (0, 1, 5) else 1, 256, dtype=dtypes[index % 3])
        weight = like(FORMATS[name], torch.randn(48, 256, dtype=x.dtype))
        backend.linear(x, weight, x[0, 0, :48] if index % 2 else None)
    print(json.dumps([described(each) for each in compiled]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
