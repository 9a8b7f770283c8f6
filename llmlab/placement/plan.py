"""The planner's result, and the memory that it plans for."""

import html
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from llmlab import gpus
from llmlab.errors import LlmlabError
from llmlab.placement.devices import DISK, parse_device, simulated_among
from llmlab.placement.memory import HOST, Memory, memory_label, memory_name
from llmlab.placement.placement import Placement, describe_placement
from llmlab.placement.planner import Budgets, Usage
from llmlab.placement.simulated import SimulatedDevice
from llmlab.placement.units import Unit
from llmlab.sizes import format_size, parse_size

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SPARE = 0.1  # share of free memory left for fragmentation, workspaces and other programs
_PARTS = ["weights", "cache", "working", "total", "budget"]


class Request(Protocol):
    """What a plan was made from."""

    @property
    def fused(self) -> bool:
        """Whether it leaves no room for attention's score matrices."""

    def to_code(self) -> str: ...


@dataclass(frozen=True)
class PlanDetails:
    """What a plan knows beyond its public fields. A memory of `None` stands for the disk."""

    used: Mapping[Memory | None, Usage]
    budgets: Budgets
    modules: Mapping[Unit, list[str]]  # the names that transformers gives to each unit's modules
    request: Request | None  # None for the plan of a live model


@dataclass(frozen=True, repr=False)
class Plan:
    """A placement and what it takes on each device. `model.place` and `llmlab.load` accept it."""

    name: str
    placement: Placement
    dtype: str
    context: int
    batch: int
    _used: Mapping[Memory | None, Usage] = field(compare=False)
    _budgets: Budgets = field(compare=False)
    _modules: Mapping[Unit, list[str]] = field(compare=False)
    _request: Request | None = field(default=None, compare=False)

    @property
    def usage(self) -> "pd.DataFrame":
        """Bytes by device. The disk's budget, if none was given, is what it holds."""
        return usage_table(self._used, self._budgets)

    def plot(self) -> "Figure":
        """A bar for each device: weights, cache and working memory against its budget."""
        from llmlab.placement.memory_plot import memory_plot

        title = f"Plan for {self._title()}"
        return memory_plot(self._used, self._budgets, title, describe_placement(self.placement))

    def to_code(self) -> str:
        """A script that makes this plan again, with its context and batch, and loads the model."""
        assert self._request is not None
        return self._request.to_code()

    def _title(self) -> str:
        fused = ", with fused attention" if self._request and self._request.fused else ""
        return f"{self.name} in {self.dtype}, {self.batch} × {self.context:,} tokens{fused}"

    def _readable(self) -> "pd.DataFrame":
        table = self.usage[_PARTS].map(format_size)
        if None in self._used and None not in self._budgets:
            table.loc["disk", "budget"] = "no limit"
        table.index = [memory_label(memory) for memory in {**self._budgets, **self._used}]
        return table

    def __repr__(self) -> str:
        return f"Plan for {self._title()}\n{self.placement}\n{self._readable().to_string()}"

    def _repr_html_(self) -> str:
        return (
            f"<b>Plan for {html.escape(self._title())}</b>"
            f"{self.placement._repr_html_()}{self._readable().to_html()}"
        )


# What the rest of llmlab needs of a plan, and users do not.


def details_of(plan: Plan) -> PlanDetails:
    return PlanDetails(plan._used, plan._budgets, plan._modules, plan._request)


def usage_table(used: Mapping[Memory | None, Usage], budgets: Budgets) -> "pd.DataFrame":
    import pandas as pd

    memories = list({**budgets, **used})
    rows = [
        (u.weights, u.cache, u.working, u.total, budgets.get(memory, u.total))
        for memory in memories
        for u in [used.get(memory, Usage())]
    ]
    names = list(map(memory_name, memories))
    table = pd.DataFrame(rows, columns=_PARTS, index=pd.Index(names, name="device"))
    simulated = [isinstance(memory, SimulatedDevice) for memory in memories]
    return table.assign(simulated=simulated) if any(simulated) else table


def parse_budgets(memory: object) -> Budgets:
    """From a mapping of device to size, or a list of simulated devices."""
    if isinstance(memory, SimulatedDevice):
        memory = [memory]
    if isinstance(memory, list | tuple) and all(isinstance(m, SimulatedDevice) for m in memory):
        memory = {device: device.memory for device in memory}
    if not isinstance(memory, Mapping):
        raise LlmlabError(
            f'memory must map devices to sizes, as in {{"cuda:0": "16GiB"}}, not be {memory!r}.'
        )
    budgets: dict[Memory | None, int] = {}
    devices = [parse_device(key) for key in memory]
    simulated_among(devices)
    for index, (device, size) in enumerate(zip(devices, memory.values(), strict=True)):
        if device.streamed and device != DISK:
            raise LlmlabError(f"{device.name} is two memories. Give each its own size.")
        if device.name in (other.name for other in devices[:index]):
            raise LlmlabError(f"memory names {device.label} twice. Give it one size.")
        budgets[device.home] = budget = parse_size(size)
        if isinstance(device.home, SimulatedDevice) and budget > device.home.memory:
            raise LlmlabError(
                f"{device.label} has {format_size(device.home.memory)}, so it cannot be given a "
                f"budget of {format_size(budget)}."
            )
    if not budgets.keys() - {None}:
        raise LlmlabError('memory needs a device that computes, such as {"cpu": "16GiB"}.')
    return budgets


def machine_budgets(held: Counter[Memory]) -> Budgets:
    """What is free here on each GPU and then in RAM, counting what the model holds as free."""
    memories = [*map(Memory, gpus.usable()), HOST]
    free = {memory: memory.available() + held[memory] for memory in memories}
    if (mps := Memory("mps")) in free:  # it takes its share out of the same RAM
        ram = free[HOST] + held[mps]
        share = min(free[mps], ram * 3 // 4)
        free = {mps: share, HOST: ram - share}
    return {memory: int(n_bytes * (1 - _SPARE)) for memory, n_bytes in free.items()}
