"""A plan as the device split edits it."""

from collections.abc import Sequence
from dataclasses import replace

from llmlab.errors import LlmlabError
from llmlab.models.planning.request import PlanRequest
from llmlab.models.planning.workload import Workload
from llmlab.placement.devices import parse_device
from llmlab.placement.memory import HOST, Memory
from llmlab.placement.placement import Placement, replace_memory
from llmlab.placement.plan import Plan, details_of
from llmlab.placement.simulated import SimulatedDevice
from llmlab.widgets.live.sizing import Sizing
from llmlab.widgets.live.typed import read_count, read_size


class PlanSizing(Sizing):
    """Every edit plans again. A split made by hand stays, fitting or not, until Auto is pressed."""

    def __init__(self, plan: Plan) -> None:
        request = details_of(plan).request
        assert isinstance(request, PlanRequest)
        self._plan, self.request = plan, request

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def workload(self) -> Workload:
        return self.request.workload

    def accelerators(self) -> list[Memory]:
        return [m for m in self.request.budgets if m is not None and m != HOST]

    def owns(self, memory: Memory) -> bool:
        return True

    def add(self, name: str, size: str, lacks: Sequence[str]) -> str:
        """A plan needs no hardware, so a real device's name stands for that device."""
        memory = _real_memory(name) or self._simulated_device(name, size, lacks)
        self._check_new(memory.name)
        if lacks and not isinstance(memory, SimulatedDevice):
            raise LlmlabError(f"Lacks is for a simulated device, and {memory.name} is a real one.")
        budgets = {**self.request.budgets, memory: read_size("Memory", size)}
        last = HOST, None
        ordered = dict(sorted(budgets.items(), key=lambda budget: budget[0] in last))
        return self._change(replace(self.request, budgets=ordered))

    def resize(self, name: str, size: str) -> str:
        old = new = HOST if name == HOST.name else self._own(name)
        n_bytes, request = read_size(f"Memory of {name}", size), self.request
        if isinstance(old, SimulatedDevice):
            new = SimulatedDevice(name, n_bytes, lacks=old.lacks)
        budgets = {new if memory == old else memory: n for memory, n in request.budgets.items()}
        placement = request.placement and replace_memory(request.placement, old, new)
        return self._change(replace(request, budgets=budgets | {new: n_bytes}, placement=placement))

    def remove(self, name: str) -> str:
        memory, request = self._own(name), self.request
        budgets = {other: size for other, size in request.budgets.items() if other != memory}
        if not budgets.keys() - {None}:
            raise LlmlabError(f"{name} is the plan's only device. Add another first.")
        placement = request.placement and replace_memory(request.placement, memory, HOST)
        return self._change(replace(request, budgets=budgets, placement=placement))

    def edit(self, field: str, text: str) -> str:
        workload = self.workload
        if field == "fill":
            return self._change(replace(self.request, balance=text == "balanced"))
        if field == "context":
            workload = replace(workload, context=read_count("Tokens", text, workload.spec.context))
        elif field == "batch":
            workload = replace(workload, batch=read_count("Batch", text, None))
        elif field == "attention":
            workload = replace(workload, fused=text == "fused")
        else:
            workload = replace(workload, settings=workload.settings.with_dtype(text))
        return self._change(replace(self.request, workload=workload))

    def auto(self) -> str:
        return self._change(replace(self.request, placement=None))

    def _apply(self, placement: Placement) -> str:
        return self._change(replace(self.request, placement=placement))

    def _change(self, request: PlanRequest) -> str:
        self._plan, self.request = request.plan(), request
        if request.placement is not None:
            return ""
        return request.arrangement.passed_over or self._unused_words()


def _real_memory(name: str) -> Memory | None:
    try:
        device = parse_device(name)
    except LlmlabError:
        return None
    return None if device.streamed else device.compute
