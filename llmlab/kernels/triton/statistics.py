"""Per-token statistics of many tensors, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.kernels.contract.plain import plain
from llmlab.kernels.triton import runtime

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_NO_WINDOW = 2**31 - 1


class ScoreMask(NamedTuple):
    """The cells of attention scores that count: those that a causal query sees."""

    padding: Tensor | None  # dense booleans [batch, keys]
    window: int | None
    applied: bool  # the mask has been applied, so NaN or +inf outside it is no longer harmless


class Entry(NamedTuple):
    """One tensor `[batch, heads, tokens, width]`, as the kernel reads it."""

    address: int
    dtype: int  # its place in DTYPES
    heads: int
    width: int
    row_stride: int
    head_stride: int
    token_stride: int
    column_stride: int
    scores: int = 0  # 1 before the mask is applied, and 2 after
    window: int = _NO_WINDOW
    padding: int = 0  # an address, or none


def measure(values: Sequence[tuple[Tensor, ScoreMask | None]]) -> Tensor:
    """`[tensors, 6, batch, tokens]`, without waiting. The tensors share batch and tokens.

    The six rows are the largest magnitude, RMS and count of the finite values, the count of all
    the others together, and two of zeros.
    """
    from llmlab.kernels.triton import statistics_kernel

    values = [(plain(value), mask) for value, mask in values]
    first = values[0][0]
    # The kernel gets bare addresses, so nothing else would notice.
    assert all(value.device == first.device for value, _ in values)
    words = torch.tensor([_entry(*each) for each in values], dtype=torch.int64, device="cpu")
    table, batch, tokens = words.to(first.device, non_blocking=True), len(first), first.shape[-2]
    out = table.new_empty((len(values), 6, batch, tokens), dtype=torch.float32)
    with runtime.launching_on(out.device):
        statistics_kernel.measure[batch * tokens, len(values)](
            out, table, tokens, WORDS=len(Entry._fields), TILE=2048, num_warps=8
        )
    return out


def _entry(x: Tensor, mask: ScoreMask | None) -> Entry:
    start, shape, strides = (x.data_ptr(), DTYPES.index(x.dtype)), x.shape, x.stride()
    if len(shape) == 3:
        return Entry(*start, 1, shape[2], strides[0], 0, strides[1], strides[2])
    entry = Entry(*start, shape[1], shape[3], strides[0], strides[1], strides[2], strides[3])
    if mask is None:
        return entry
    padding = 0 if mask.padding is None else mask.padding.data_ptr()
    return entry._replace(
        scores=1 + mask.applied, window=mask.window or _NO_WINDOW, padding=padding
    )
