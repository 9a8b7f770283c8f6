"""What can be wrong with one tensor, as it is stored or in a dtype."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES, dtype_name
from llmlab.inspect.wording import exceeds, spell

Problem = Literal["non-finite", "out of range", "underflow", "all zero"]
_CHUNK = 2**22  # values that are read at once, which bounds the temporaries


@dataclass(frozen=True, repr=False)
class WeightProblem:
    """`count` values of one tensor, the first of them `value` at `index` in the checkpoint."""

    name: str
    problem: Problem
    count: int
    index: tuple[int, ...]
    value: float
    dtype: str | None  # the dtype that cannot hold them, if the stored values are sound
    share: float | None = None  # of the values that underflow
    expert: int | None = None  # if the problem is with one matrix of a stack

    def __repr__(self) -> str:
        if self.problem == "all zero":
            what = self.name if self.expert is None else f"expert {self.expert} of {self.name}"
            return f"{what} is all zero" + (f" in {self.dtype}" if self.dtype else "")
        if self.share is not None:
            share = f"{self.name}: {math.floor(1000 * self.share) / 10:g}% of its values"
            if self.dtype is None:
                return f"{share} are zero and the rest subnormal, so it has underflowed"
            return f"{share} underflow to zero in {self.dtype}, such as {spell(self.value)}"
        more = f" (and {self.count - 1:,} more)" if self.count > 1 else ""
        what = exceeds(self.value, DTYPES[self.dtype]) if self.dtype else spell(self.value)
        return f"{self.name}{list(self.index)}{':' if self.dtype else ' is'} {what}{more}"


def underflow(name: str, tensor: Tensor, dtype: torch.dtype) -> WeightProblem | None:
    """The problem, if most of the values of `tensor` that are not zero become zero in `dtype`.

    It prints as `w: 99.7% of its values underflow to zero in float16, such as 2.1e-09`.
    """
    if _smallest(dtype) <= _smallest(tensor.dtype):
        return None
    lost = _cells(tensor, lambda x: (x != 0) & (x.to(dtype) == 0))
    if lost is None or (share := lost[0] / int(_wide(tensor).count_nonzero())) <= 0.5:
        return None
    return WeightProblem(name, "underflow", *lost, dtype_name(dtype), share)


def problems(name: str, tensor: Tensor, dtypes: Collection[torch.dtype]) -> Iterator[WeightProblem]:
    """Those of a tensor that is used in each of `dtypes`."""
    largest = torch.stack(_wide(tensor).aminmax()).abs().max().cpu()
    origin = (0,) * tensor.ndim
    if largest == 0:
        yield WeightProblem(name, "all zero", tensor.numel(), origin, 0.0, None)
        return
    if not largest.isfinite() and (bad := _cells(tensor, lambda x: ~x.isfinite())):
        yield WeightProblem(name, "non-finite", *bad, None)
    # A tensor that was cast before it got here shows its underflow only by what is left.
    zeros = _cells(tensor, lambda x: x == 0) if largest < torch.finfo(tensor.dtype).tiny else None
    if zeros and (share := zeros[0] / tensor.numel()) > 0.5:
        yield WeightProblem(name, "underflow", *zeros, None, share)
    for dtype in dtypes:
        if not largest.to(dtype).isfinite() and (over := _out_of_range(tensor, dtype)):
            yield WeightProblem(name, "out of range", *over, dtype_name(dtype))
        if largest.to(dtype) == 0:
            value = float(tensor[origin])
            yield WeightProblem(name, "all zero", tensor.numel(), origin, value, dtype_name(dtype))
        elif problem := underflow(name, tensor, dtype):
            yield problem


def empty_experts(name: str, stack: Tensor) -> Iterator[WeightProblem]:
    """The experts whose matrix is all zero, in a stack that is not."""
    filled = [bool(matrix.any()) for matrix in stack]
    for expert in range(len(stack)) if any(filled) else ():
        if not filled[expert]:
            size = stack[expert].numel()
            yield WeightProblem(name, "all zero", size, (expert, 0, 0), 0.0, None, expert=expert)


_Cells = tuple[int, tuple[int, ...], float]  # how many, then the first one's index and value


def _out_of_range(tensor: Tensor, dtype: torch.dtype) -> _Cells | None:
    return _cells(tensor, lambda x: x.isfinite() & ~x.to(dtype).isfinite())


def _cells(tensor: Tensor, test: Callable[[Tensor], Tensor]) -> _Cells | None:
    count, first = 0, 0
    for number, chunk in enumerate(tensor.reshape(-1).split(_CHUNK)):
        found = test(_wide(chunk))
        if not count and found.any():
            first = number * _CHUNK + int(found.byte().argmax())
        count += int(found.sum())
    if not count:
        return None
    shape = tensor.shape
    index = tuple(first // math.prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape))
    return count, index, float(tensor[index])


def _wide(tensor: Tensor) -> Tensor:
    """PyTorch has few ops for float8."""
    return tensor.bfloat16() if tensor.itemsize == 1 else tensor


def _smallest(dtype: torch.dtype) -> float:
    """The smallest positive value."""
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps
