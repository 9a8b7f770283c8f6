"""A place where tensors live, and how much room it has."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import psutil
import torch
from torch import Tensor

from llmlab.errors import LlmlabError, OutOfMemoryError


@dataclass(frozen=True)
class Memory:
    """The memory of one real device."""

    name: str

    @property
    def label(self) -> str:
        """The name to show."""
        return self.name

    @cached_property
    def torch_device(self) -> torch.device:
        return torch.device(self.name)

    def check_present(self) -> None:
        device = self.torch_device
        if device.type == "cuda" and device.index >= (count := torch.cuda.device_count()):
            if count:
                why = f"the last GPU here is cuda:{count - 1}"
            elif torch.version.cuda or torch.version.hip:
                why = "PyTorch finds no GPU"
            else:
                why = "this PyTorch was built without CUDA, so it can use no GPU"
            raise LlmlabError(f'{self.name} is not available: {why}. Use "cpu" or "disk".')
        if device.type == "mps" and not torch.backends.mps.is_available():
            raise LlmlabError('mps is not available: there is no Apple GPU. Use "cpu" or "disk".')

    def refusal(self, op: str | None, dtype: torch.dtype | None) -> str | None:
        """Why this device cannot run `op` in `dtype`, if it cannot. Either may be left open."""
        return None

    def available(self) -> int:
        """The bytes that could be allocated now."""
        device = self.torch_device
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return torch.cuda.mem_get_info(device)[0] + cached
        if device.type == "mps":
            room = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
            return min(room, host_available())
        return host_available()

    def claim(self, tensor: Tensor) -> Tensor:
        """Note that a tensor was just computed here. Real devices keep their own books."""
        return tensor

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.torch_device or tensor.device.type == self.name

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.claim(torch.empty(shape, dtype=dtype, device=self.torch_device))

    def take(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous copy of `tensor` that lives here."""
        return self.empty(tuple(tensor.shape), dtype or tensor.dtype).copy_(tensor)

    def now(self) -> "Moment":
        """When the work queued so far will be done. On CUDA, nothing waits to find out."""
        if self.torch_device.type != "cuda":
            self.synchronize()
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.torch_device))
        return event

    def synchronize(self) -> None:
        """Wait for the work that this thread has queued on the device."""
        if self.torch_device.type == "cuda":
            torch.cuda.current_stream(self.torch_device).synchronize()
        elif self.torch_device.type == "mps":
            torch.mps.synchronize()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Queue copies beside the computation, and wait for them at the end."""
        if self.torch_device.type != "cuda":
            yield
            return
        with torch.cuda.stream(_side_stream(self.torch_device)):
            yield
            self.synchronize()


HOST = Memory("cpu")
Moment = float | torch.cuda.Event


def seconds_between(start: Moment, end: Moment) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert isinstance(start, torch.cuda.Event)
    assert isinstance(end, torch.cuda.Event)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def memory_name(memory: Memory | None) -> str:
    """`None` stands for the disk."""
    return memory.name if memory else "disk"


def memory_label(memory: Memory | None) -> str:
    return memory.label if memory else "disk"


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, because PyTorch reuses freed memory only on the stream that had it."""
    return torch.cuda.Stream(device)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU and MPS allocators raise a plain `RuntimeError`."""
    return isinstance(error, OutOfMemoryError | torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    )


def host_available(root: Path = Path("/")) -> int:
    """Free RAM, or the room left under a container's limit if that is less."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_room(root)]))


def _cgroup_room(root: Path) -> list[int]:
    """The room under each memory limit that Linux puts on this process."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    rooms = []
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            top, limit, usage = "sys/fs/cgroup", "memory.max", "memory.current"
            pages = ("active_file", "inactive_file")
        elif "memory" in controllers.split(","):  # cgroup version 1
            top, limit = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
            usage, pages = "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / top / level for level in (own, *own.parents)):
            try:
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - sum(int(stat[key]) for key in pages)
                rooms.append(int((folder / limit).read_text()) - used)  # page cache gives way
            except (OSError, KeyError, ValueError):  # this level is not mounted, or says "max"
                continue
    return rooms
