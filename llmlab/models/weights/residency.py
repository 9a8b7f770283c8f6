"""The weights that rest on devices, and how they get from one set of settings to the next."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.errors import OutOfMemoryError
from llmlab.models.architecture.layout import TABLES
from llmlab.models.architecture.param import Param
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.weights.store import WeightStore
from llmlab.placement import pinned
from llmlab.placement.memory import HOST, Memory, is_out_of_memory
from llmlab.progress import progress_line
from llmlab.sizes import format_size


class Key(NamedTuple):
    """Units that ask for the same key share one tensor, which is all that tying takes."""

    param: Param
    memory: Memory
    dtype: torch.dtype

    @staticmethod
    def of(param: Param, memory: Memory, unit_dtype: torch.dtype) -> "Key":
        return Key(param, memory, param.held_dtype(unit_dtype))

    @property
    def nbytes(self) -> int:
        return self.param.nbytes(self.dtype)


def _plain(key: Key) -> Param:
    """The same for a parameter in any format."""
    return replace(key.param, format=None, stored_format=None)


class Residency:
    """Everything in `tensors` can be read again from the store, so any of it may be dropped."""

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self.tensors: dict[Key, Tensor] = {}
        self.settled = False
        self._versions: dict[Key, int] = {}  # PyTorch's count of in-place writes, when loaded
        self._pinned: set[Key] = set()

    def keys(self, program: Program) -> list[Key]:
        """Those that this process is to hold."""
        return list(
            dict.fromkeys(self._keys(u for u in program.units.values() if u.device.is_here))
        )

    def keys_anywhere(self, program: Program) -> list[Key]:
        """In the notebook: its own, and those of every node."""
        return list(dict.fromkeys(self._keys(program.units.values())))

    def _keys(self, units: Iterable[UnitProgram]) -> Iterable[Key]:
        return (
            Key.of(param, home, unit.dtype)
            for unit in units
            for param in self.store.held(unit).values()
            if (home := unit.device_of(param).home) is not None
        )

    def check_room(self, wanted: Iterable[Key], extra: Counter[Memory]) -> None:
        """Refuse weights that cannot fit, before anything moves. `extra` is other net growth."""
        growth = Counter(extra)
        for key in wanted:
            growth[key.memory] += key.nbytes
        for key in self.tensors:
            growth[key.memory] -= key.nbytes
        for memory, n_bytes in growth.items():
            if n_bytes > 0 and n_bytes > (available := memory.available()):
                raise OutOfMemoryError(
                    f"This needs {format_size(n_bytes)} more on {memory.label}, which has "
                    f"{format_size(available)} free: {format_size(n_bytes - available)} too much. "
                    'Put some blocks elsewhere, such as on "disk", or use placement "auto".'
                )

    def settle(self, wanted: list[Key]) -> None:
        """Hold exactly `wanted`. Each old tensor goes as soon as its successor is there."""
        self.settled = False
        missing = [key for key in wanted if key not in self.tensors]
        leaving: dict[Param, list[Key]] = {}
        for key in self.tensors.keys() - set(wanted):
            leaving.setdefault(_plain(key), []).append(key)
        for param in leaving.keys() - set(map(_plain, missing)):
            self.drop(leaving.pop(param))

        memories = {key.memory for key in (*self.tensors, *missing)}
        with progress_line("weights", " tensors", total=len(missing)) as tick:
            for key in missing:
                tick(f"{key.param.name} to {key.memory.label}")
                while not self._try_to_add(key, memories):
                    self._make_room(key, chain.from_iterable(leaving.values()))
                self.drop(leaving.pop(_plain(key), []))
        self.settled = True

    def pin(self, program: Program) -> None:
        """Keep the weights that stream from RAM to CUDA in pinned memory, and no others."""
        wanted = {
            Key.of(param, HOST, unit.dtype)
            for unit in program.units.values()
            for role, param in self.store.held(unit).items()
            for device in [unit.device_of(param)]
            if device.is_here and device.to_cuda and device.home == HOST and role not in TABLES
        }
        for key in wanted ^ self._pinned:
            empty = pinned.empty if key in wanted else HOST.empty
            tensor = empty(key.param.held_shape, key.dtype).copy_(self.tensors[key])
            self._versions[key], self.tensors[key] = tensor._version, tensor
            self._pinned ^= {key}

    def drop(self, keys: Iterable[Key]) -> None:
        for key in list(keys):
            self.settled = False
            self.tensors.pop(key, None)
            self._versions.pop(key, None)
            self._pinned.discard(key)

    def altered(self) -> list[Key]:
        return [
            key for key, tensor in self.tensors.items() if tensor._version != self._versions[key]
        ]

    def _make_room(self, key: Key, leaving: Iterable[Key]) -> None:
        """Drop, ahead of its turn, the largest tensor that is to leave the same memory."""
        in_the_way = [k for k in leaving if k.memory == key.memory and k in self.tensors]
        if not in_the_way:
            raise OutOfMemoryError(
                f"{key.memory.label} ran out of memory at {key.param.name} "
                f"({format_size(key.nbytes)}). Put fewer blocks on it."
            )
        self.store.verify()  # it will have to be read again
        self.drop([max(in_the_way, key=lambda k: k.nbytes)])

    def _twin(self, key: Key, memories: set[Memory]) -> Key | None:
        """A resident twin to copy from. Another dtype will not do: it may have lost bits."""
        twins = (Key(key.param, memory, key.dtype) for memory in memories)
        return next((twin for twin in twins if twin in self.tensors), None)

    def _try_to_add(self, key: Key, memories: set[Memory]) -> bool:
        twin = self._twin(key, memories)
        try:
            tensor = key.memory.take(self.tensors[twin]) if twin else self.store.load(*key)
        except (OutOfMemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        self._versions[key], self.tensors[key] = tensor._version, tensor
        return True
