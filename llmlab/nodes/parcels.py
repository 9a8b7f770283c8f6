"""Pickles what goes between the processes of a cluster, by the rules in `travel.py`."""

import ctypes
import io
import pickle
import zlib
from types import FunctionType, MappingProxyType
from typing import Any

import torch
from ray import cloudpickle
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.nodes import here, travel
from llmlab.nodes.link import Link
from llmlab.nodes.travel import (
    Contents,
    Roaming,
    Staying,
    Twinned,
    guest_stamps,
    guests,
    passport_of,
)

Parcel = bytes  # a pickle, and then its CRC-32


class DamagedError(Exception):
    """A parcel is not as it was sent."""


def opened(parcel: Parcel) -> Any:
    data = memoryview(parcel)[:-4]
    if zlib.crc32(data) != int.from_bytes(parcel[-4:]):
        raise DamagedError
    return pickle.loads(data)


class _Packer(cloudpickle.CloudPickler):  # type: ignore[misc]
    dispatch_table = MappingProxyType(dict(cloudpickle.CloudPickler.dispatch_table))  # for speed

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def pack(self, value: object) -> Parcel:
        self.dump(value)
        self.clear_memo()
        self._file.write(zlib.crc32(self._file.getbuffer()).to_bytes(4))
        return self._file.getvalue()

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type | FunctionType) and _goes_by_name(thing):
            return NotImplemented  # cloudpickle takes far longer to find that out
        if isinstance(thing, Tensor):
            return _tensor, (tuple(thing.shape), thing.dtype, _bytes_of(thing))
        if hasattr(type(thing), "_portable_"):
            return thing._portable_()
        return super().reducer_override(thing)


class NodePacker(_Packer):
    """For one parcel from a node."""

    def __init__(self, actor: str) -> None:
        super().__init__()
        self._actor = actor

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Staying):
            return travel.left, (self._actor, here.name, travel.keep(thing))
        assert not isinstance(thing, Twinned), "only the notebook can send this"
        return super().reducer_override(thing)


class NotebookPacker(_Packer):
    """For one parcel to a node. Call `delivered` once the node has opened it."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._twinned: list[tuple[Twinned, object]] = []
        self._roaming: list[Roaming] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Twinned):
            return self._twin_of(thing)
        if isinstance(thing, Roaming):
            return self._roam(thing)
        if isinstance(thing, Staying):
            return travel.left, ("", "", travel.keep(thing))
        return super().reducer_override(thing)

    def delivered(self) -> None:
        for thing, stamp in self._twinned:
            passport_of(thing).stamps[self._link] = stamp
        for each in self._roaming:
            passport_of(each).away = self._link
            each.vacate()

    def _twin_of(self, thing: Twinned) -> tuple[Any, ...]:
        passport, stamp, link = passport_of(thing), thing.stamp(), self._link
        if link in passport.stamps and passport.stamps[link] == stamp:
            return _twin, (passport.key, stamp, *thing.stamped_parts())
        passport.stamps.pop(link, None)  # if no reply is read, the node may have either
        passport.sent_to.add(link)
        self._twinned.append((thing, stamp))
        state = passport.key, stamp, thing.twin_contents()
        return _guest, (type(thing), passport.key), state, None, None, _fill_twin

    def _roam(self, thing: Roaming) -> tuple[Any, ...]:
        if travel.whereabouts(thing) is self._link:
            return _roamer, (passport_of(thing).key,)
        travel.recall(thing)
        thing.pack_up()
        passport = passport_of(thing)
        passport.sent_to.add(self._link)
        self._roaming.append(thing)
        return _guest, (type(thing), passport.key), (vars(thing),), None, None, _fill_roaming


def _twin(key: int, stamp: object, *_: Twinned) -> Any:
    """The further arguments are there only to be unpickled, which brings them up to date."""
    if guest_stamps[key] != stamp:
        raise LlmlabError("A hook or a kernel changed while another thread ran it. Run it again.")
    return guests[key]


def _roamer(key: int) -> Any:
    return guests[key]


def _guest(kind: Any, key: int) -> Any:
    if key not in guests:
        guests[key] = kind.__new__(kind)
    return guests[key]


def _fill_twin(twin: Twinned, state: tuple[int, object, Contents]) -> None:
    """Contents come twice if the notebook never saw the first reply."""
    key, stamp, contents = state
    if key not in guest_stamps or guest_stamps[key] != stamp:
        twin.become_twin(contents)
        guest_stamps[key] = stamp


def _fill_roaming(thing: Roaming, state: tuple[Contents]) -> None:
    vars(thing).update(state[0])


def _goes_by_name(code: type | FunctionType) -> bool:
    return (code.__module__ or "").startswith("llmlab.") and "<" not in code.__qualname__


def _bytes_of(tensor: Tensor) -> bytes:
    """PyTorch's own pickle has a view's whole storage, and puts it back on the same GPU."""
    in_order = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
    if type(tensor) is not Tensor or not in_order:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _tensor(shape: tuple[int, ...], dtype: torch.dtype, data: bytes) -> Tensor:
    """In PyTorch's own memory, since the BLAS's bits depend on alignment."""
    with torch.inference_mode(False):
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
    return tensor
