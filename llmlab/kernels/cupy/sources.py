"""The CUDA sources, and every variant of each kernel."""

from importlib import resources
from itertools import product

import torch

OPTIONS = ("--std=c++17",)
_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
FILES = {
    "add": "elementwise.cu",
    "activation": "elementwise.cu",
    "copy": "elementwise.cu",
    "rope": "rope.cu",
    "rms_norm": "rowwise.cu",
    "layer_norm": "rowwise.cu",
    "softmax": "rowwise.cu",
}


def source(file: str) -> str:
    folder = resources.files(__package__)
    common, own = ((folder / name).read_text(encoding="utf-8") for name in ("common.cuh", file))
    return f'{common}\n#line 1 "{file}"\n{own}'


def vector_width(dtypes: tuple[torch.dtype, ...]) -> int:
    """The elements in 16 bytes of the narrowest dtype."""
    return 16 // min(dtype.itemsize for dtype in dtypes)


def variant(
    kernel: str, dtypes: tuple[torch.dtype, ...], width: int, flags: tuple[bool, ...]
) -> str:
    """The C++ name of one instance of a kernel's template: `rope<f16, 8, true>`."""
    arguments = [*(_TYPES[dtype] for dtype in dtypes), width, *flags]
    return f"{kernel}<{', '.join(str(argument).lower() for argument in arguments)}>"


def variants(file: str) -> list[str]:
    return [
        variant(kernel, dtypes, width, flags)
        for kernel in FILES
        if FILES[kernel] == file
        for dtypes in product(_TYPES, repeat=2 if kernel == "copy" else 1)
        for width in (1, vector_width(dtypes))
        for flags in ([(False,), (True,)] if kernel == "rope" else [()])
    ]
