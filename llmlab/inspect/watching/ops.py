"""What `watch` knows about PyTorch's ops, by name."""

import math
from dataclasses import fields
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_CONTAINERS = (list, tuple, dict)


class Role(Enum):
    IGNORE = auto()  # gives a view, no tensor, or memory that nothing has written yet
    MOVE = auto()  # rearranges values
    WRITE = auto()  # puts values into part of its first argument
    CAST = auto()
    UPDATE = auto()  # computes in place
    COMPUTE = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IGNORED = _names(
    """get set size dim ndimension numel stride view view_as transpose t permute expand expand_as
    unsqueeze squeeze narrow select split chunk unbind unflatten detach movedim swapaxes as_strided
    empty empty_like new_empty empty_strided requires_grad share_memory resize len repr
    is_contiguous is_floating_point item tolist numpy backward"""
)
_MOVES = _names(
    """getitem reshape reshape_as flatten contiguous clone cat concat concatenate stack repeat tile
    repeat_interleave index_select gather roll flip deepcopy"""
)
_WRITES = _names("setitem copy index_copy index_put")
CASTS = _names("to half float bfloat16 double type type_as cpu cuda copy setitem")
FILLS = _names(
    """masked_fill where fill full full_like new_full tensor as_tensor scalar_tensor new_tensor
    setitem index_fill index_put pad scatter"""
)
# A cell of the result comes from the same cell of each operand.
POINTWISE = (CASTS | FILLS) | _names(
    "add sub mul div truediv neg triu tril min max minimum maximum clamp dropout"
)
# Only their first operand is added; the others are multiplied.
BIASED_PRODUCTS = _names("addmm baddbmm addbmm")
# Given a mask's -inf, these rightly give -inf somewhere else.
PASS_MASKS = _MOVES | _names(
    "max min amax amin log_softmax logsumexp logaddexp logcumsumexp sum cumsum sort topk"
)
_REFLECTED = _names("add sub mul div truediv floordiv pow matmul mod")


def describe(func: Any) -> tuple[str, Role]:
    """An op's plain name, such as `"add"` for `Tensor.__iadd__`, and its role."""
    raw = str(getattr(func, "__name__", func)).removesuffix(".default")
    name = raw.strip("_")
    in_place = raw.endswith("_") and not raw.endswith("__")
    if raw.startswith("__") and name[0] in "ri" and name[1:] in _REFLECTED:
        name, in_place = name[1:], name[0] == "i"
    if name in _IGNORED:
        return name, Role.IGNORE
    if name in _WRITES and (in_place or name == "setitem"):
        return name, Role.WRITE
    if name in CASTS:
        return name, Role.CAST
    return name, Role.UPDATE if in_place else Role.MOVE if name in _MOVES else Role.COMPUTE


def leaves(value: object) -> list[object]:
    found, pending = [], [value]
    while pending:
        item = pending.pop()
        if isinstance(item, _CONTAINERS):
            pending += reversed(item.values() if isinstance(item, dict) else item)
        elif hasattr(type(item), "__dataclass_fields__"):
            pending += [getattr(item, f.name, None) for f in reversed(fields(item))]  # type: ignore[arg-type]
        else:
            found.append(item)
    return found


def floats(value: object) -> list[Tensor]:
    """The floating-point tensors in an argument or a result."""
    return [x for x in leaves(value) if isinstance(x, Tensor) and x.dtype in FLOATS and x.numel()]


def is_finite(x: Tensor) -> bool:
    """`x.isfinite().all()` without its temporaries, which are large for logits."""
    return all(math.isfinite(bound) for bound in x.detach().aminmax())
