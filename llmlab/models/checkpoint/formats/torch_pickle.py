"""Reads the pickles that `torch.load` cannot locate tensors in.

There are two kinds. For the stream format of PyTorch 1.5 and earlier, in which many early models
were published, `torch.load` gives no offsets. And with `weights_only=True` it refuses pickle
protocols 4 and 5.

Nothing that a pickle names is imported. The few functions that rebuild a tensor are replaced by
ones that return a record of where it lies, and every other name is refused.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import torch


class NotWeights(Exception):
    """The pickle is intact, but needs something other than tensors and plain values."""


class Storage(NamedTuple):
    key: str  # its name in the file
    dtype: torch.dtype
    length: int  # in elements

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


class SavedTensor(NamedTuple):
    key: str  # of its storage
    dtype: torch.dtype
    offset: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def unpickle(stream: BinaryIO, storages: dict[str, Storage]) -> object:
    """The next pickle in `stream`. The storages that it mentions are added to `storages`."""
    return _Unpickler(stream, storages).load()


# The pure-Python unpickler, because in the C one a damaged memo index can allocate 64 GiB.
class _Unpickler(pickle._Unpickler):
    def __init__(self, stream: BinaryIO, storages: dict[str, Storage]) -> None:
        super().__init__(stream, encoding="utf-8")  # for the strings of Python 2
        self._storages = storages

    def find_class(self, module: str, name: str) -> object:
        path = f"{module}.{name}"
        if path in _FUNCTIONS:
            return partial(_FUNCTIONS[path])  # a copy, since a pickle can set attributes on it
        if path in _CONSTANTS:
            return _CONSTANTS[path]
        raise NotWeights(path)

    def persistent_load(self, reference: object) -> Storage:
        match reference:
            case ("storage", torch.dtype() as dtype, str(key), _, int(length), *view):
                if view not in ([], [None]):
                    raise NotWeights("a storage view from before PyTorch 0.4")
                storage = Storage(key, dtype, length)
                if length >= 0 and self._storages.setdefault(key, storage) == storage:
                    return storage
        raise ValueError("it has a malformed storage")


def _tensor_v2(storage: Storage, *layout: Any) -> SavedTensor:
    return _tensor_v3(storage, *layout[:5], storage.dtype, *layout[5:])


def _tensor_v3(storage: Storage, *layout: Any) -> SavedTensor:
    offset, shape, strides, _requires_grad, _hooks, dtype, *flags = layout
    if any(flags):
        raise NotWeights("a negated or conjugated view")
    whole = all(type(n) is int and 0 <= n < 2**63 for n in (offset, *shape, *strides))
    if not (whole and len(shape) == len(strides) <= 64 and isinstance(dtype, torch.dtype)):
        raise ValueError("it has a malformed tensor")
    return SavedTensor(storage.key, dtype, offset, tuple(shape), tuple(strides))


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, args, _state: rebuild(*args),
}
_CONSTANTS: dict[str, torch.dtype | None] = {  # a storage class stands for its dtype
    "torch.Tensor": None,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.storage.UntypedStorage": torch.uint8,
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
}
