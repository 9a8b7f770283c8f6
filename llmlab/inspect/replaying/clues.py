"""Numbers that can be read off wrong values directly, where a search would not find them."""

from dataclasses import replace

import torch
from torch import Tensor

from llmlab.inspect.replaying.operation import Operation
from llmlab.kernels.positions import rotary_tables

_ROWS = 256  # of values, by which channels are told apart
_FARTHEST = 8192  # the largest offset of a position that is looked for


def channel_order(got: Tensor, right: Tensor) -> Tensor | None:
    """The order in which `got` has the channels of `right`, if it is a permutation of them."""
    a, b = (x.flatten(0, -2)[-_ROWS:].float().nan_to_num().T for x in (got, right))
    order = torch.cat([torch.cdist(some, b).argmin(1) for some in a.split(1024)])
    identity = torch.arange(len(order))
    return order if order.sort().values.equal(identity) and not order.equal(identity) else None


def rotary_offset(operation: Operation, got: Tensor, right: Tensor) -> int:
    """The shift in position that best turns the last token of `right` into that of `got`."""
    assert operation.rotary is not None
    dims = operation.rotary.dims

    def pairs(x: Tensor) -> Tensor:
        x = x[:, :, -1, :dims].float()
        halves = (x[..., ::2], x[..., 1::2]) if operation.options["interleaved"] else x.chunk(2, -1)
        return torch.complex(*halves)

    turn = (pairs(got) * pairs(right).conj()).sum((0, 1)).sgn()
    shifts = torch.arange(-_FARTHEST, _FARTHEST + 1)
    cos, sin = rotary_tables(replace(operation.rotary, threshold=None), shifts[None])
    return int(shifts[(cos[0] @ turn.real + sin[0] @ turn.imag).nan_to_num().argmax()])
