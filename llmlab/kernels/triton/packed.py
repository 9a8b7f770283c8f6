"""`linear` on a packed weight, which is widened in registers and never written out."""

import torch
from torch import Tensor

from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.formats.scaled import Fp8
from llmlab.kernels.triton import runtime

FORMATS = ("q8_0", "q5_0", "q4_0", "q4_k", "q6_k", "fp8")


def product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    from llmlab.kernels.triton import packed_kernel

    (features, width), dtype, format = weight.shape, x.dtype, weight.format
    widened = dtype == torch.bfloat16 and runtime.lacks_bfloat16(x.device)
    if widened:
        x, bias = x.float(), None if bias is None else bias.float()
    rows, out = x.reshape(-1, width), x.new_empty((*x.shape[:-1], features))
    scales, tile = None, (1, 1, 1)
    if isinstance(format, Fp8):
        scales = weight.parts["scales"]
        tile = format.tile_rows, format.tile_columns or width, scales.shape[1]
    tiles = (interpreter_tiles if runtime.interpreting() else gpu_tiles)(len(rows))
    programs = -(-len(rows) // tiles["TOKENS"]) * -(-features // tiles["FEATURES"])
    with runtime.launching_on(x.device):
        packed_kernel.linear[(programs,)](
            *(out, rows, weight.data, scales, None if bias is None else bias.contiguous()),
            *(len(rows), features, width, *rows.stride()),
            width if scales is not None else format.nbytes(1, width),
            *tile,
            FORMAT=format.name,
            AS_BFLOAT16=widened,
            **tiles,
        )
    return out.to(dtype)


def gpu_tiles(n_tokens: int) -> dict[str, int]:
    """They have not been tuned on a GPU."""
    size = 16 if n_tokens <= 32 else 64
    return {"TOKENS": size, "FEATURES": size, "COLUMNS": 32}


def interpreter_tiles(n_tokens: int) -> dict[str, int]:
    """The interpreter takes milliseconds for a tile of any size, so a GPU's would take minutes."""
    return {"TOKENS": 16 if n_tokens <= 32 else 64, "FEATURES": 128, "COLUMNS": 512}
