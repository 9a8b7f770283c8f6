"""A pretend accelerator, for rehearsing a split without the hardware."""

import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES, dtype_name, parse_dtype
from llmlab.errors import LlmlabError, OutOfMemoryError, several, unknown
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.placement.memory import Memory
from llmlab.sizes import format_size, parse_size

Lack = str | torch.dtype | tuple[str, str | torch.dtype]


class _Ledger:
    def __init__(self, label: str) -> None:
        self.label = label
        self.used = self.peak = 0
        self.lock = threading.RLock()  # reentrant: the collector may release a charge at any time


class _Charge:
    """Hangs on a tensor's storage, and gives the bytes back when the storage is freed."""

    def __init__(self, ledger: _Ledger, n_bytes: int) -> None:
        self.ledger, self.n_bytes = ledger, n_bytes
        with ledger.lock:
            ledger.used += n_bytes
            ledger.peak = max(ledger.peak, ledger.used)

    def __del__(self) -> None:
        with self.ledger.lock:
            self.ledger.used -= self.n_bytes


def _charge_of(tensor: Tensor) -> _Charge | None:
    return getattr(tensor.untyped_storage(), "_llmlab_charge", None)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class SimulatedDevice(Memory):
    """A device that computes on the CPU but is a separate memory with a budget.

        t4 = llmlab.SimulatedDevice("t4", "16GiB", lacks=["bfloat16", ("copy", "float16")])
        model.place({"0-15": t4})

    It holds its own copies, runs out of memory at `memory`, and refuses a tensor that was not
    transferred to it. `lacks` lists the ops, dtypes and (op, dtype) pairs that it cannot run; for
    `copy` a pair means from that dtype to the same. It does not imitate any device's speed.
    """

    memory: int
    lacks: tuple[str, ...]  # each "op", "dtype" or "op:dtype"
    _ledger: _Ledger

    __eq__ = object.__eq__  # two alike are still two memories
    __hash__ = object.__hash__

    def __init__(self, name: str, memory: int | str, *, lacks: Iterable[Lack] = ()) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w([\w .:#-]*\w)?", name):
            raise LlmlabError(f'A simulated device needs a plain name such as "t4", not {name!r}.')
        if re.fullmatch(r"(cpu|cuda|mps|disk|auto)(:\d+)?", name.lower()):
            raise LlmlabError(f'{name!r} names a real device. Call it "sim0" or "t4" instead.')
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "memory", parse_size(memory))
        object.__setattr__(self, "lacks", tuple(sorted(set(map(_parse_lack, several(lacks))))))
        object.__setattr__(self, "_ledger", _Ledger(self.label))

    def __repr__(self) -> str:
        lacks = f", lacks={list(self.lacks)}" if self.lacks else ""
        return f"SimulatedDevice({self.name!r}, {self.memory:_}{lacks})"

    def _portable_(self) -> tuple[Any, ...]:
        return partial(SimulatedDevice, lacks=self.lacks), (self.name, self.memory)

    @property
    def used(self) -> int:
        """The bytes held now, by all the models that use this object."""
        return self._ledger.used

    @property
    def peak(self) -> int:
        """The most bytes ever held at once."""
        return self._ledger.peak

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)"

    @cached_property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    def refusal(self, op: str | None, dtype: torch.dtype | None) -> str | None:
        name = dtype_name(dtype) if dtype else None
        if name in self.lacks or op in self.lacks:
            return f"{self.label} lacks {name if name in self.lacks else op}"
        if f"{op}:{name}" in self.lacks:
            what = f"a {name}-to-{name} copy" if op == "copy" else f"{op} in {name}"
            return f"{self.label} lacks {what}"
        return None

    def available(self) -> int:
        return self.memory - self.used

    def claim(self, tensor: Tensor) -> Tensor:
        charge = _charge_of(tensor)
        if charge is None:
            storage = tensor.untyped_storage()
            with self._ledger.lock:
                self._check_room(storage.nbytes())
                storage._llmlab_charge = _Charge(self._ledger, storage.nbytes())  # type: ignore[attr-defined]
        elif charge.ledger is not self._ledger:
            raise LlmlabError(
                f"A tensor on {charge.ledger.label} was used on {self.label} without a transfer. "
                "Clone it first."
            )
        return tensor

    def holds(self, tensor: Tensor) -> bool:
        charge = _charge_of(tensor)
        return charge is not None and charge.ledger is self._ledger

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._check_room(torch.Size(shape).numel() * dtype.itemsize)
        return super().empty(shape, dtype)

    def _check_room(self, n_bytes: int) -> None:
        if n_bytes > self.available():
            raise OutOfMemoryError(
                f"{self.label} is out of memory: it needs {format_size(n_bytes)} more, and has "
                f"{format_size(self.available())} of {format_size(self.memory)} left. Move some "
                "blocks off it, or let `llmlab.plan` leave room for the cache and working memory. "
                "Fewer tokens need less of both, and fused attention less working memory."
            )


def simulated_home(tensor: Tensor) -> str | None:
    """The label of the simulated device that holds `tensor`, if one does."""
    charge = _charge_of(tensor)
    return charge.ledger.label if charge else None


def _parse_lack(lack: object) -> str:
    parts = lack if isinstance(lack, tuple | list) else str(lack).split(":")
    if len(parts) == 2 and str(parts[0]) in KERNEL_OPS:
        return f"{parts[0]}:{dtype_name(parse_dtype(parts[1]))}"
    if len(parts) == 1 and str(parts[0]) in KERNEL_OPS:
        return str(parts[0])
    try:
        return dtype_name(parse_dtype(lack))
    except LlmlabError:
        raise unknown("op or dtype", lack, [*KERNEL_OPS, *DTYPES]) from None
