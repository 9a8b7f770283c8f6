"""Finds conversions that change a value and leave it finite.

An integer can lose its value, as 257 does in bfloat16. A cast to float8 can saturate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.watching import ops
from llmlab.inspect.watching.calls import TorchCall
from llmlab.inspect.watching.tensors import REALS, broadcasts, local, real
from llmlab.inspect.wording import exceeds

CONVERTING = ops.CASTS | ops.ARITHMETIC | {"arange", "outer"}
BACK = ops.CASTS | {"long", "int", "short"}  # these can make an integer of a float
_SHORTEST_TABLE = 16  # consecutive integers
_WIDE = (torch.int16, torch.int32, torch.int64)


class Loss(NamedTuple):
    cells: Tensor
    finding: Finding
    # A table of positions has lost some. A count or a length that is merely rounded matters only
    # if it is made an integer again.
    is_grave: bool


def lost(call: TorchCall, out: Tensor) -> Loss | None:
    if out.itemsize == 1:
        return _saturated(call, out)
    if out.dtype not in REALS or (source := _integers(call, out)) is None:
        return None
    exact_up_to = 2 / torch.finfo(out.dtype).eps
    if max(-int(source.min()), int(source.max())) <= exact_up_to:
        return None
    source = source.cpu()
    rounded = source.to(out.dtype).double()
    changed = rounded.isfinite() & (rounded != source)
    if not changed.any():
        return None
    count, before, after = int(changed.sum()), int(source[changed][0]), int(rounded[changed][0])
    words = (
        f"{count:,} {'entry changes' if count == 1 else 'entries change'}, first {before:,} to "
        f"{after:,}, since {dtype_name(out.dtype)} skips integers above {exact_up_to:,.0f}"
    )
    values = source.unique()
    is_grave = _SHORTEST_TABLE <= len(values) == int(values[-1] - values[0]) + 1
    cells = changed if broadcasts(changed, out) else changed.any()
    finding = Finding("overflow", words, float(before))
    return Loss(cells.to(out.device).expand(out.shape), finding, is_grave)


def _saturated(call: TorchCall, out: Tensor) -> Loss | None:
    """float8 e4m3 has no infinity, and PyTorch may give its largest value in place of one."""
    if call.name not in ops.CASTS or not call.operands or not broadcasts(call.operands[0], out):
        return None
    source, info = real(call.operands[0]).to(out.device).expand(out.shape), torch.finfo(out.dtype)
    cells = (source.abs() > info.max * (1 + info.eps)) & real(out).isfinite()
    if not cells.any():
        return None
    value = float(source[cells][0])
    words = f"{exceeds(value, out.dtype)}, so the cast saturates"
    return Loss(cells, Finding("overflow", words, value), is_grave=True)


def _integers(call: TorchCall, out: Tensor) -> Tensor | None:
    """The integers that the op converts to the dtype of `out`."""
    if call.name == "arange":
        is_whole = call.args and all(type(arg) is int for arg in call.args)
        return torch.arange(*call.args, device="cpu") if is_whole else None
    for arg in call.args[:1] if call.name in ops.CASTS else call.args:
        if isinstance(arg, Tensor) and arg.dtype in _WIDE and (arg.ndim or call.name in ops.CASTS):
            return local(arg)
    return None
