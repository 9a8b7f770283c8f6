"""What `watch` knows about PyTorch's ops, by name."""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch


class Role(Enum):
    IGNORE = auto()  # gives a view, or no tensor
    EXPOSE = auto()  # gives memory that code outside PyTorch may write: `numpy`, `empty`
    MOVE = auto()  # rearranges values
    WRITE = auto()  # puts values into part of its first argument
    CAST = auto()
    UPDATE = auto()  # computes in place
    COMPUTE = auto()
    EACH = auto()  # one op on each tensor of some lists, as optimisers use
    COLLECTIVE = auto()


class Op(NamedTuple):
    name: str  # `"add"` for `Tensor.__iadd__`
    role: Role
    pointwise: bool = False  # a cell of the result comes from the same cell of each operand
    builtin: bool = False  # one of PyTorch's own, which can be run again with no side effect
    in_place: bool = False


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IGNORED = _names(
    """get set size dim ndimension numel stride view view_as transpose t permute expand expand_as
    unsqueeze squeeze narrow select split chunk unbind unflatten detach movedim swapaxes as_strided
    requires_grad share_memory resize len repr format hash is_contiguous is_floating_point item
    tolist backward grad unsafe_view view_as_real view_as_complex split_with_sizes tensor_split
    broadcast_to diagonal unfold register_hook retain_grad untyped_storage reduce_ex setstate
    wait_tensor wrap_tensor_autograd record_stream"""
)
_EXPOSING = _names(
    "empty empty_like new_empty empty_strided new_empty_strided numpy array data_ptr dlpack"
)
MOVES = _names(
    """getitem reshape reshape_as flatten contiguous clone cat concat concatenate stack hstack
    vstack repeat tile repeat_interleave index index_select gather take take_along_dim roll flip
    masked_select deepcopy"""
)
_WRITES = _names("setitem copy index_copy index_put")
CASTS = _names("to to_copy half float bfloat16 double type type_as cpu cuda copy setitem")
# These put a constant into the cells that a condition or an index selects.
SELECTING_FILLS = _names("masked_fill where setitem index_fill index_put pad scatter")
FILLS = SELECTING_FILLS | _names(
    "fill full full_like new_full tensor as_tensor scalar_tensor new_tensor"
)
# Their first argument gives only a shape and a dtype.
SHAPED_LIKE = _names(
    """fill full_like zeros_like ones_like rand_like randn_like new_full new_zeros new_ones
    new_tensor"""
)
ARITHMETIC = _names("add sub rsub mul div truediv")
# A masked cell of an operand is a masked cell of the result.
KEEP_MASKS = (CASTS | ARITHMETIC) | _names(
    """masked_fill where neg triu tril min max minimum maximum clamp clamp_min clamp_max clip
    nan_to_num dropout log_softmax"""
)
# Given a masked cell, these rightly give one somewhere else.
MOVE_MASKS = _names(
    """max min amax amin logsumexp logaddexp logcumsumexp sum cumsum sort topk pad scatter
    index_put index_copy embedding max_pool1d max_pool2d"""
)
PRODUCTS = _names("matmul mm bmm")
BIASED_PRODUCTS = _names("addmm baddbmm")  # the first operand is added to the others' product
GROUPED_PRODUCTS = _names("grouped_mm grouped_mm_fallback")
# These have no pole, so an infinite result of finite operands is too large rather than undefined.
GROWING = (PRODUCTS | BIASED_PRODUCTS | GROUPED_PRODUCTS) | _names(
    "exp exp2 expm1 cosh sinh prod cumprod add sub mul square sum cumsum linear einsum"
)
_POINTWISE = (CASTS | ARITHMETIC) | _names(
    "masked_fill where triu tril dropout gelu silu relu leaky_relu softplus"
)
_REFLECTED = _names("add sub mul div truediv floordiv pow matmul mod")
_COLLECTIVE_SPACES = ("c10d", "_c10d_functional", "_dtensor", "torch.distributed")


def describe(func: Any) -> Op:
    """`func` is what a function mode or a dispatch mode is given."""
    if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        space, raw = str(func).split(".")[:2]
    else:
        raw = str(getattr(func, "__name__", func))
        space = getattr(func, "__module__", None) or "torch"  # a method of Tensor has none
    name = raw.strip("_")
    in_place = raw.endswith("_") and not raw.endswith("__")
    if raw.startswith("__") and name[0] in "ri" and name[1:] in _REFLECTED:
        name, in_place = name[1:], name[0] == "i"
    if name in _IGNORED or getattr(func, "is_view", False) or space == "profiler":
        return Op(name, Role.IGNORE)
    if space.startswith(_COLLECTIVE_SPACES):
        return Op(name, Role.COLLECTIVE)
    if space != "aten" and space.split(".")[0] != "torch":
        return Op(name, Role.UPDATE if in_place else Role.COMPUTE, in_place=in_place)
    if name.startswith(("foreach_", "fused_adam", "fused_sgd", "fused_adagrad")):
        name = name.removeprefix("foreach_")
        return Op(name, Role.EACH, _is_pointwise(name) or "fused" in name, True, in_place)
    return Op(name, _role(name, in_place), _is_pointwise(name), True, in_place)


def _role(name: str, in_place: bool) -> Role:
    if name in _EXPOSING:
        return Role.EXPOSE
    if name in _WRITES and (in_place or name == "setitem"):
        return Role.WRITE
    if name in CASTS:
        return Role.CAST
    return Role.UPDATE if in_place else Role.MOVE if name in MOVES else Role.COMPUTE


def _is_pointwise(name: str) -> bool:
    if name in _POINTWISE:
        return True
    packet = getattr(torch.ops.aten, name, None)
    if name in ("max", "min") or not isinstance(packet, torch._ops.OpOverloadPacket):
        return False  # those two also reduce
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
