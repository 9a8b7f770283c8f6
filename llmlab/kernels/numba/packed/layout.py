"""Which formats have native code, and the words that tell that code where a matrix's parts lie."""

from functools import cache, lru_cache

import torch
from torch import Tensor

from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Format, offsets
from llmlab.kernels.formats.scaled import Fp8, Integers, Nvfp4, Table

_BLOCKS = {
    *("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "mxfp4", "iq4_nl"),
    *("q6_k", "q5_k", "q4_k", "q3_k", "q2_k", "iq4_xs"),
}


def is_native(format: Format, columns: int) -> bool:
    """The native code reads 32 values at a time, which must share their scale."""
    if not columns or columns % 32 or columns % format.block:
        return False
    match format:
        case Blocks():
            return format.name in _BLOCKS
        case Fp8():
            return (format.tile_columns or columns) % 32 == 0
        case Integers():
            return format.group % 32 == 0 and not format.reordered
        case Table():
            return format.group % 32 == 0
    return isinstance(format, Nvfp4)


@cache
def _halves() -> Tensor:
    """Every float16 as a float32, by its bits. A look-up leaves the vector units free."""
    return torch.arange(2**16, device="cpu").to(torch.int16).view(torch.float16).float()


@lru_cache(maxsize=4096)
def layout(format: Format, rows: int, columns: int, job: str) -> Tensor:
    """The first one of a format and a job has its kernel compiled or loaded."""
    from llmlab.kernels.numba.packed import loops

    words = [loops.compiled(format, job).address, loops.SEVERAL, loops.room(columns), columns]
    words.append(_halves().data_ptr())
    for part, start in zip(format.parts(columns), offsets(format, rows, columns), strict=False):
        words += start, part.columns * part.dtype.itemsize
    with torch.inference_mode(False):
        return torch.tensor(words, dtype=torch.int64, device="cpu")
