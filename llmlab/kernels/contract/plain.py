"""Plain tensors: those whose values are exactly what their address and strides point to.

Native code reads a tensor that way, so it would crash on any other kind, or misread it.
"""

import torch
from torch import Tensor

from llmlab.errors import LlmlabError

_PLAIN_TYPES: tuple[type[Tensor], ...] = (Tensor,)


class NotPlainError(LlmlabError, ValueError):
    """Native code was about to be given a tensor that it cannot read."""


def not_plain(tensor: Tensor) -> str | None:
    """What `tensor` is, as in "a sparse tensor", if `resolved` cannot make it plain."""
    kind = type(tensor)
    if tensor.is_nested:
        return "a nested tensor"
    if kind not in _PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {kind.__name__}, which is a wrapper subclass of Tensor"
    if tensor.layout is not torch.strided:
        return f"a tensor with the layout {tensor.layout}"
    if tensor.is_meta:
        return "a tensor on the device meta"
    try:
        # Freed storage and PyTorch's lazy zeros start at the null address.
        in_memory = tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize
    except RuntimeError:  # as for a tensor that escaped from `torch.vmap`
        in_memory = False
    return None if in_memory or not tensor.numel() else "a tensor that has no memory of its own"


def resolved(tensor: Tensor) -> Tensor:
    """The same values with no subclass, and with any lazy negation or conjugation carried out."""
    if type(tensor) not in _PLAIN_TYPES:
        tensor = Tensor.as_subclass(tensor, Tensor)
    return tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor


def plain(tensor: Tensor) -> Tensor:
    """`tensor` as native code can read it, or a `NotPlainError`."""
    if what := not_plain(tensor):
        raise NotPlainError(f"A native kernel needs plain, dense tensors, and was given {what}.")
    return resolved(tensor)
