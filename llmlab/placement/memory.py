"""A place where tensors live, and how much room it has."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from llmlab import gpus
from llmlab.errors import LlmlabError, OutOfMemoryError
from llmlab.nodes import cluster, here

_NO_MEMORY = (
    "out of memory",  # CUDA's runtime and driver, and MPS
    "can't allocate memory",  # the CPU, on Linux and macOS
    "not enough memory",  # the CPU, on Windows
    "_ALLOC_FAILED",  # cuBLAS and cuDNN, for their workspaces
    "Invalid buffer size",  # MPS, for one tensor larger than Metal allows
)


@dataclass(frozen=True)
class Memory:
    """The memory of one real device."""

    name: str
    # Set on a Ray node, for its own memories. They still equal the plain ones, such as `HOST`.
    node: str = field(default="", kw_only=True, compare=False, repr=False)

    @property
    def full_name(self) -> str:
        """The name that the notebook knows it by."""
        return f"ray:{self.node}/{self.name}" if self.node else self.name

    @property
    def label(self) -> str:
        """The name to show."""
        return self.full_name

    def _portable_(self) -> tuple[Any, ...]:
        return memory_on, (self.node, self.name.rpartition("/")[2])

    @cached_property
    def torch_device(self) -> torch.device:
        return torch.device(self.name)

    def check_present(self) -> None:
        if self.torch_device.type != "cpu" and (why := gpus.problem(self.name)):
            raise LlmlabError(f'{self.label} is not available: {why}. Use "cpu" or "disk".')

    def refusal(self, op: str | None, dtype: torch.dtype | None) -> str | None:
        """Why this device cannot run `op` in `dtype`, if it cannot. Either may be left open."""
        return None

    def available(self) -> int:
        """The bytes that could be allocated now."""
        device = self.torch_device
        if device.type == "cuda":
            return gpus.free_bytes(device)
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

    def send(self, tensor: Tensor) -> Tensor:
        """`tensor` on this device, without waiting for the work that is queued there.

        CUDA has read ordinary RAM by the time that the call returns, so `tensor` may then change.
        """
        return tensor.to(self.torch_device, non_blocking=self.torch_device.type == "cuda")

    def clock(self) -> Callable[[], "Moment"]:
        """A function that tells when the work queued so far is done. On CUDA it does not wait."""
        if self.torch_device.type == "cpu":
            return time.perf_counter
        if self.torch_device.type == "cuda":
            return partial(_event_on, torch.cuda.current_stream(self.torch_device))

        def now() -> float:
            self.synchronize()
            return time.perf_counter()

        return now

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
            try:
                yield
            finally:
                self.synchronize()


HOST = Memory("cpu")


@dataclass(frozen=True)
class RemoteMemory(Memory):
    """That of a device on another machine. Tensors that are meant for it wait in RAM."""

    @property
    def full_name(self) -> str:
        return self.name

    @cached_property
    def torch_device(self) -> torch.device:
        """As its own node calls it."""
        return torch.device(self.name.rpartition("/")[2])

    def check_present(self) -> None:
        cluster.link_to(self.node).ask(self, Memory.check_present, self)

    def available(self) -> int:
        return cluster.link_to(self.node).call(Memory.available, self)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return HOST.empty(shape, dtype)

    def send(self, tensor: Tensor) -> Tensor:
        return HOST.send(tensor)


def memory_on(node: str, name: str) -> Memory:
    """A node's memory as this process sees it. With no `node`, it is this machine's own."""
    if node in ("", here.name):
        return Memory(name, node=node)
    return RemoteMemory(f"ray:{node}/{name}", node=node)


Moment = float | torch.cuda.Event


def _event_on(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def seconds_between(start: Moment, end: Moment) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert isinstance(start, torch.cuda.Event)
    assert isinstance(end, torch.cuda.Event)
    if not end.query():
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
    """Only CUDA's allocator has an error class for it. The others raise a `RuntimeError`."""
    return isinstance(error, OutOfMemoryError | torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    )


@contextmanager
def reporting_no_memory(task: str, advice: str) -> Iterator[None]:
    """Turns a failed allocation into an `OutOfMemoryError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LlmlabError) or not is_out_of_memory(error):
            raise
        # A notebook keeps the traceback, and would keep every tensor in its frames.
        traceback.clear_frames(error.__traceback__)
        raise OutOfMemoryError(
            f"There is not enough memory for {task}. {advice} The allocator said: {error!r}"
        ) from None


def host_available(root: Path = Path("/")) -> int:
    """Free RAM, or the room under a container's, a process's or Ray's limit if that is less."""
    limited = [*_cgroup_room(root), *_rlimit_room(), *here.declared_room()]
    return max(0, min([psutil.virtual_memory().available, *limited]))


def _rlimit_room() -> list[int]:
    """The room under `ulimit -v` and `ulimit -d`, which only Linux enforces."""
    if not psutil.LINUX:
        return []
    process = psutil.Process()
    used = process.memory_info()
    return [
        limit - n_bytes
        for kind, n_bytes in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data))
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY
    ]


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
