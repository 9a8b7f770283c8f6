"""Where a unit's weights rest, and where it computes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from llmlab.errors import LlmlabError, unknown
from llmlab.nodes import cluster, here
from llmlab.placement.memory import HOST, Memory, RemoteMemory, memory_name
from llmlab.placement.simulated import SimulatedDevice

_ADVICE = (
    'A device is "cpu", "disk", "cuda:N", "mps", "cpu->cuda:N", "disk->cuda:N", '
    '"ray:NODE/cpu", "ray:NODE/cuda:N" or an llmlab.SimulatedDevice.'
)
_REMOTE = re.compile(rf"ray:({cluster.NAME})/(?:(cpu)|cuda(?::([0-9]{{1,2}}))?)", re.IGNORECASE)


@dataclass(frozen=True)
class Device:
    home: Memory | None  # where the weights rest; None is the checkpoint's own files
    compute: Memory

    @property
    def name(self) -> str:
        return self._spell(self.compute.full_name)

    @property
    def label(self) -> str:
        """The name to show, which says so if the device is simulated."""
        return self._spell(self.compute.label)

    @property
    def node(self) -> str:
        """The Ray node that has it, or "" for the notebook's machine."""
        return self.compute.node

    @property
    def is_here(self) -> bool:
        """Whether it belongs to this process, be that the notebook or a node's."""
        return self.compute.node == here.name

    @property
    def on_cpu(self) -> bool:
        """Whether it computes on the CPU of its machine, and is not simulated."""
        return self.compute.torch_device.type == "cpu" and not self.simulated

    @property
    def simulated(self) -> bool:
        return isinstance(self.compute, SimulatedDevice)

    @property
    def streamed(self) -> bool:
        """Whether the weights are fetched anew for every pass."""
        return self.home != self.compute

    @property
    def to_cuda(self) -> bool:
        """Whether the weights are streamed to a CUDA GPU, which takes them from pinned RAM."""
        return self.streamed and self.compute.torch_device.type == "cuda"

    def _spell(self, compute: str) -> str:
        if not self.streamed:
            return compute
        home = memory_name(self.home)
        return home if self.compute == HOST else f"{home}->{compute}"


CPU = Device(HOST, HOST)
DISK = Device(None, HOST)


def parse_device(device: object, simulated: Iterable[SimulatedDevice] = ()) -> Device:
    """A device from what a user typed. The devices in `simulated` may be given by name.

    It need not be present on this machine. A pair `("disk", t4)` means the same as `"disk->t4"`.
    """
    known = {each.name: each for each in simulated}
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and "->" in device:
        device = tuple(device.split("->", 1))
    if isinstance(device, tuple) and len(device) == 2:
        home, compute = (parse_device(part, known.values()) for part in device)
        if home not in (CPU, DISK) or compute.streamed:
            raise LlmlabError(f"Weights can be streamed only from the CPU or disk. {_ADVICE}")
        if compute.node:
            raise LlmlabError(
                f"Weights cannot be streamed to {compute.name}: a node holds its own. {_ADVICE}"
            )
        if compute.compute.name == "mps":
            raise LlmlabError(
                'mps shares the CPU\'s memory and takes no stream. Use "mps" or "disk".'
            )
        return Device(home.home, compute.compute)
    if isinstance(device, SimulatedDevice):
        return Device(device, device)
    if not isinstance(device, str | torch.device):
        raise LlmlabError(f"{device!r} is not a device. {_ADVICE}")

    name = str(device).strip()
    if name in known:
        return Device(known[name], known[name])
    if name.lower() == "disk":
        return DISK
    if match := re.fullmatch(r"cuda(?:\s*:\s*([0-9]{1,2}))?|(cpu|mps)(?::0)?", name.lower()):
        memory = Memory(match[2] or f"cuda:{int(match[1] or 0)}")
        return Device(memory, memory)
    if match := _REMOTE.fullmatch(name):
        own = "cpu" if match[2] else f"cuda:{int(match[3] or 0)}"
        memory = RemoteMemory(f"ray:{match[1]}/{own}", node=match[1])
        return Device(memory, memory)
    raise unknown("device", name, ["cpu", "disk", "cuda:0", "mps", *known], _ADVICE)


def simulated_among(devices: Iterable[Device]) -> list[SimulatedDevice]:
    """The simulated devices, one for each name: the first given."""
    found: dict[str, SimulatedDevice] = {}
    for memory in (device.compute for device in devices):
        if isinstance(memory, SimulatedDevice):
            first = found.setdefault(memory.name, memory)
            if repr(first) != repr(memory):
                raise LlmlabError(
                    f"{first!r} and {memory!r} have the same name. Rename one, or move all of the "
                    "old one's units in the same call."
                )
    return list(found.values())
