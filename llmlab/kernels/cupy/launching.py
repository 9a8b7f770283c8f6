"""Turns tensors into a launch: axes, strides, vector width and grid."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmlab.kernels.cupy import driver, sources

_THREADS, _WARP = 256, 32
_HELD = 4  # the chunks of a row that one thread keeps in registers
MOST_BLOCKS = 2**31 - 1  # past this, blocks take several turns
_MOST_REMEMBERED = 1024

Strides = list[int]


class _Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    args: list[np.generic]  # with a null for each tensor's address


_launches: dict[Hashable, _Launch] = {}


def run(
    kernel: str,
    tensors: Sequence[Tensor | None],
    *scalars: int | float,
    by_row: bool = False,
    pairs: int = 0,
    flags: tuple[bool, ...] = (),
) -> None:
    """Launch `kernel` over `tensors`: the output, and then inputs that broadcast to it.

    `by_row` gives each row a block. `pairs` is for rotary, whose tables are that wide.
    """
    out = tensors[0]
    assert out is not None
    addresses = [0 if t is None else t.data_ptr() for t in tensors]
    # Working out a launch takes many times longer than a small kernel, and a model repeats a few.
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
    aligned = not any(address % 16 for address in addresses)
    key = kernel, scalars, by_row, pairs, flags, aligned, *layouts
    if (launch := _launches.get(key)) is None:
        if out.numel() == 0:
            return
        launch = _prepare(kernel, tensors, scalars, by_row, pairs, flags)
        if launch is None:
            for index in range(len(out)):
                slices = [None if t is None else t.expand_as(out)[index] for t in tensors]
                run(kernel, slices, *scalars, by_row=by_row)
            return
        if len(_launches) >= _MOST_REMEMBERED:
            _launches.clear()
        _launches[key] = launch
    args = launch.args.copy()
    args[4 : 4 + 5 * len(tensors) : 5] = map(np.uint64, addresses)  # each before its four strides
    blocks = min(launch.blocks, MOST_BLOCKS)
    driver.launch(sources.FILES[kernel], launch.name, out.device, blocks, launch.threads, args)


def _prepare(
    kernel: str,
    tensors: Sequence[Tensor | None],
    scalars: Sequence[int | float],
    by_row: bool,
    pairs: int,
    flags: tuple[bool, ...],
) -> _Launch | None:
    """`None` if the tensors have more axes than one launch can walk."""
    present = [tensor for tensor in tensors if tensor is not None]
    out = present[0]
    for tensor in present:  # a kernel would misread these in silence
        if tensor.device != out.device or (tensor.dtype != out.dtype and kernel != "copy"):
            raise ValueError(
                f"{kernel} needs all its tensors in {out.dtype} on {out.device}; one is in "
                f"{tensor.dtype} on {tensor.device}"
            )
    whole_rows = by_row or pairs > 0
    shape, strides = _merge_axes(out.shape, [_strides(t, out, pairs) for t in tensors], whole_rows)
    if len(shape) > 4:
        return None

    dtypes = tuple(tensor.dtype for tensor in present[: 2 if kernel == "copy" else 1])
    width = sources.vector_width(dtypes)
    aligned = all(t is None or _aligned(t, s) for t, s in zip(tensors, strides, strict=True))
    if not aligned or shape[3] % width or pairs % width:
        width = 1
    rows, chunks = math.prod(shape[:3]), (shape[3] - pairs) // width
    if by_row:
        blocks, threads = rows, min(_THREADS, _WARP * -(-chunks // (_WARP * _HELD)))
    else:
        blocks, threads = -(-rows * chunks // _THREADS), _THREADS

    args: list[np.generic] = [*map(np.int64, shape)]
    for steps in strides:
        args += [np.uint64(0), *map(np.int64, steps)]
    args += [np.float32(x) if isinstance(x, float) else np.int64(x) for x in scalars]
    return _Launch(sources.variant(kernel, dtypes, width, flags), blocks, threads, args)


def _strides(tensor: Tensor | None, out: Tensor, pairs: int) -> Strides:
    if tensor is None:
        return [0] * out.ndim
    shape = (*out.shape[:-1], tensor.shape[-1]) if pairs else out.shape
    return list(tensor.expand(shape).stride())


def _merge_axes(
    shape: torch.Size, strides: list[Strides], whole_rows: bool
) -> tuple[list[int], list[Strides]]:
    """Join the axes that every tensor walks as one, and pad to four. More may remain."""
    axes: list[tuple[int, Strides]] = []  # each a size, and every tensor's stride
    for axis, size in enumerate(shape):
        steps = [each[axis] for each in strides]
        fixed = whole_rows and axis == len(shape) - 1
        if size == 1 and not fixed:
            continue
        if axes and not fixed and axes[-1][1] == [step * size for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))
    axes = [(1, [0] * len(strides))] * (4 - len(axes)) + axes
    return [size for size, _ in axes], [list(s) for s in zip(*(s for _, s in axes), strict=True)]


def _aligned(tensor: Tensor, strides: Strides) -> bool:
    starts = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in strides[:3])]
    return strides[3] == 1 and all(start % 16 == 0 for start in starts)
