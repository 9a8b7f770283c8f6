"""Reads the pickle in a `torch.save` file as plain data.

`pickle` would import and call whatever the file names, and `torch.load` neither says where a
tensor's bytes are nor maps the older format. So the opcodes are interpreted here: a name stays a
name, and the few calls that rebuild a tensor give a record of where it lies.
"""

import pickletools
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import torch

_MOST_OPCODES = 2_000_000  # a tensor takes about 40
_STORAGES = {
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
}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_LITERALS = frozenset(
    {"BININT", "BININT1", "BININT2", "INT", "LONG", "LONG1", "BINFLOAT"}
    | {"BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class NotWeights(Exception):
    """The pickle is sound, but asks for something other than tensors and plain values."""


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: torch.dtype
    length: int  # in elements

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


@dataclass(frozen=True)
class SavedTensor:
    storage: Storage
    dtype: torch.dtype
    offset: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class _Name:
    path: str


def unpickle(stream: BinaryIO, storages: dict[str, Storage] | None = None) -> object:
    """The next pickle in `stream`. `storages` gains those that it mentions, by key.

    Raises `NotWeights`, or `ValueError` if the pickle is damaged.
    """
    try:
        return _interpret(stream, {} if storages is None else storages)
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("its opcodes do not fit together") from error


def _interpret(stream: BinaryIO, storages: dict[str, Storage]) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, object] = {}

    def take(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in islice(pickletools.genops(stream), _MOST_OPCODES):
        match code := opcode.name:
            case _ if code in _LITERALS:
                stack.append(argument)
            case _ if code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if code == "EMPTY_DICT" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(marks.pop() if code == "TUPLE" else -int(code[-1]))))
            case "APPEND" | "APPENDS":
                items = take(-1 if code == "APPEND" else marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(-2 if code == "SETITEM" else marks.pop())
                stack[-1].update(_mapping(zip(items[::2], items[1::2], strict=True)))
            case "GLOBAL":
                stack.append(_Name(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(_Name(".".join(take(-2))))
            case "BINPERSID":
                storage = _storage(stack.pop())
                if storages.setdefault(storage.key, storage) != storage:
                    raise ValueError("it gives one storage two sizes")
                stack.append(storage)
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*take(-2)))
            case "BUILD":  # a state dict's attributes: its modules' version numbers
                stack.pop()
            case "PROTO" | "FRAME":
                pass
            case "STOP":
                return stack.pop()
            case _:
                raise NotWeights(f"the pickle opcode {code}")
    raise ValueError(f"it has more than {_MOST_OPCODES:,} opcodes")


def _mapping(pairs: Any) -> dict[object, object]:
    mapping: dict[object, object] = {}
    for key, value in pairs:
        if not isinstance(key, str | int):  # hashing a deep tuple can take for ever, or crash
            raise NotWeights(f"a {type(key).__name__} as a key")
        mapping[key] = value
    return mapping


def _storage(reference: object) -> Storage:
    match reference:
        case ("storage", _Name(kind), str(key), _, int(length), *view) if length >= 0:
            if kind not in _STORAGES:
                raise NotWeights(kind)
            if view not in ([], [None]):
                raise NotWeights("a storage view from before PyTorch 0.4")
            return Storage(key, _STORAGES[kind], length)
        case ("module", _Name(kind), *_):
            raise NotWeights(kind)
    raise ValueError("it has a malformed storage")


def _call(function: _Name, arguments: object) -> object:
    """What the call would give, without making it."""
    match function.path.removeprefix("torch._utils."), arguments:
        case "collections.OrderedDict", ():
            return {}
        case "collections.OrderedDict", (list(pairs),):  # as Python 2 wrote it
            mapping = _mapping(pairs)
            pairs.clear()  # or a small file could have it copied over and over
            return mapping
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (SavedTensor() as tensor, *_):
            return tensor
        case "torch._tensor._rebuild_from_type_v2", (_Name(path), _Name("torch.Tensor"), inner, _):
            if path.startswith("torch._utils."):  # a tensor that was given attributes
                return _call(_Name(path), inner)
        case "_rebuild_tensor_v2", (Storage() as storage, offset, shape, strides, _, _):
            return _tensor(storage, storage.dtype, offset, shape, strides)
        case "_rebuild_tensor_v3", (Storage() as storage, offset, shape, strides, _, _, _Name(t)):
            return _tensor(storage, _DTYPES[t], offset, shape, strides)
    raise NotWeights(function.path)


def _tensor(
    storage: Storage, dtype: torch.dtype, offset: Any, shape: Any, strides: Any
) -> SavedTensor:
    if not len(shape) == len(strides) <= 64 or not all(
        type(n) is int and 0 <= n < 2**63 for n in (offset, *shape, *strides)
    ):
        raise ValueError("it has a malformed tensor")
    return SavedTensor(storage, dtype, offset, tuple(shape), tuple(strides))
