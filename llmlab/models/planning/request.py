"""What `llmlab.plan` was asked. A plan keeps it, to be edited or written out as code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from llmlab.models.planning.workload import Arrangement, Workload
from llmlab.nodes.cluster import CONNECTING
from llmlab.placement.memory import Memory, memory_name
from llmlab.placement.placement import Placement, device_runs
from llmlab.placement.plan import Plan
from llmlab.placement.planner import Budgets
from llmlab.placement.simulated import SimulatedDevice
from llmlab.placement.units import Unit
from llmlab.sizes import size_unit


@dataclass(frozen=True)
class PlanRequest:
    name: str  # of the checkpoint, as `llmlab.load` takes it
    revision: str | None
    modules: Mapping[Unit, list[str]]
    workload: Workload
    budgets: Budgets
    balance: bool
    placement: Placement | None  # None leaves the split to the planner

    @property
    def fused(self) -> bool:
        return self.workload.fused

    @cached_property
    def arrangement(self) -> Arrangement:
        if self.placement is None:
            return self.workload.arrange(self.budgets, balance=self.balance)
        self.workload.check_support(self.placement)
        return Arrangement(self.placement)

    def plan(self) -> Plan:
        """A given placement is kept, whether or not it fits."""
        workload, placement = self.workload, self.arrangement.placement
        sizes = workload.settings.dtypes["embed"], workload.context, workload.batch
        used = workload.usage(placement)
        return Plan(self.name, placement, *sizes, used, self.budgets, self.modules, self)

    def to_code(self) -> str:
        workload, source = self.workload, _literal(self.name)
        revision = [f"revision={_literal(self.revision)}"] if self.revision else []
        given = (
            {units: d.name for units, d in device_runs(self.placement)} if self.placement else {}
        )
        arguments = [
            source,
            "memory=memory",
            f'dtype="{workload.settings.dtypes["embed"]}"',
            f"context={workload.context}",
            f"batch={workload.batch}",
            f'attention="{"sdpa" if workload.fused else "eager"}"',
            *["balance=True"] * self.balance,
            *([f"placement={_literal(given)}"] if given else []),
            *revision,
        ]
        lines = [
            "import llmlab",
            *[CONNECTING] * any(memory and memory.node for memory in self.budgets),
            "",
            "memory = {",
            *(f"    {_device(memory)}: {_size(size)}," for memory, size in self.budgets.items()),
            "}",
            "plan = llmlab.plan(",
            *(f"    {argument}," for argument in arguments),
            ")",
            f"model = llmlab.load({', '.join([source, 'placement=plan', *revision])})",
        ]
        return "\n".join(lines) + "\n"


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _device(memory: Memory | None) -> str:
    if not isinstance(memory, SimulatedDevice):
        return _literal(memory_name(memory))
    lacks = f", lacks={_literal(memory.lacks)}" if memory.lacks else ""
    return f"llmlab.SimulatedDevice({_literal(memory.name)}, {_size(memory.memory)}{lacks})"


def _size(n_bytes: int) -> str:
    """Exact, and with a unit where that allows."""
    scale, unit = size_unit(n_bytes)
    return f"{n_bytes:_}" if n_bytes % scale else f'"{n_bytes // scale}{unit}"'
