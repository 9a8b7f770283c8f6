"""What the device split works on: a live model, or a plan."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from llmlab import gpus
from llmlab.errors import LlmlabError, OutOfMemoryError, unknown
from llmlab.inspect.wording import distinct
from llmlab.models.model import Model, engine_of, internals_of
from llmlab.models.planning.plan import usual_context
from llmlab.models.planning.workload import Workload
from llmlab.placement.devices import CPU, DISK, Device, parse_device
from llmlab.placement.memory import HOST, Memory
from llmlab.placement.placement import (
    Placement,
    all_devices,
    devices_of,
    expert_devices,
    experts_of,
    replace_memory,
    simulated_of,
)
from llmlab.placement.plan import Plan, details_of, machine_budgets
from llmlab.placement.planner import Budgets, Usage
from llmlab.placement.remote import last_free, listed_memories
from llmlab.placement.simulated import SimulatedDevice
from llmlab.widgets.live.runner import Runner
from llmlab.widgets.live.typed import about_field, read_count, read_size


class Sizing(ABC):
    """A method that makes a change returns a message to show. On an error it changes nothing."""

    _overflow: tuple[object, str] = None, ""

    @property
    @abstractmethod
    def plan(self) -> Plan:
        """The placement as it is now, and what it takes."""

    @property
    @abstractmethod
    def workload(self) -> Workload: ...

    @abstractmethod
    def accelerators(self) -> list[Memory]: ...

    @abstractmethod
    def owns(self, memory: Memory) -> bool:
        """Whether the view can resize this accelerator, and take it away."""

    @abstractmethod
    def add(self, name: str, size: str, lacks: Sequence[str]) -> str: ...

    @abstractmethod
    def resize(self, name: str, size: str) -> str: ...

    @abstractmethod
    def remove(self, name: str) -> str: ...

    @abstractmethod
    def edit(self, field: str, text: str) -> str: ...

    @abstractmethod
    def auto(self) -> str: ...

    @abstractmethod
    def _apply(self, placement: Placement) -> str: ...

    def devices(self) -> list[Device]:
        """All that a unit can be moved to."""
        memories = self.accelerators()
        streaming = (m for m in memories if m.name != "mps" and not m.node)
        streamed = [Device(home, m) for m in streaming for home in (HOST, None)]
        return [*(Device(m, m) for m in memories), CPU, DISK, *streamed]

    def overflow(self) -> str:
        """Why the split as it is does not fit, if it does not."""
        plan, workload = self.plan, self.workload
        budgets = details_of(plan).budgets
        if self._overflow[0] != (key := (workload, plan.placement, budgets)):
            self._overflow = key, workload.overflow(plan.placement, budgets)
        return self._overflow[1]

    def move(self, names: Sequence[str], experts: Sequence[str | None] | None = None) -> str:
        """Both have a device for each unit. Experts that get `None` follow their block."""
        simulated = [m for m in self.accelerators() if isinstance(m, SimulatedDevice)]
        parts = experts_of(self.plan.placement)
        if experts is not None:
            given = {block: experts[block + 1] for block in parts}
            parts = {
                b: parse_device(name, simulated) if name else None for b, name in given.items()
            }
        placement = Placement((parse_device(name, simulated) for name in names), experts=parts)
        self._check_room(placement, "Not moved")
        return self._apply(placement)

    def _check_room(self, placement: Placement, refusal: str) -> None:
        """An overflow is refused, unless it is no worse than it is now."""
        now, used = details_of(self.plan), self.workload.usage(placement)
        worse = {
            memory: budget
            for memory, budget in now.budgets.items()
            if used.get(memory, Usage()).total > now.used.get(memory, Usage()).total
        }
        if words := self.workload.overflow(placement, worse):
            raise OutOfMemoryError(f"{refusal}: {words}")

    def _unused_words(self) -> str:
        """Why an accelerator has no block, if some are left on the CPU or the disk."""
        plan = self.plan
        devices = devices_of(plan.placement)
        blocks = {unit: device for unit, device in devices.items() if isinstance(unit, int)}
        left = next((unit for unit, device in blocks.items() if device.compute == HOST), None)
        busy = [*blocks.values(), *expert_devices(plan.placement).values()]
        idle = [m for m in self.accelerators() if all(device.compute != m for device in busy)]
        if left is None or not idle:
            return ""
        experts = expert_devices(plan.placement)  # they stay, as the planner would leave them
        tried = Placement({**devices, left: Device(idle[0], idle[0])}.values(), experts=experts)
        words = self.workload.overflow(tried, {idle[0]: details_of(plan).budgets[idle[0]]})
        return words and f"No block fits on {idle[0].name}: {words}"

    def _simulated_device(self, name: str, size: str, lacks: Sequence[str]) -> SimulatedDevice:
        with about_field("Name"):
            SimulatedDevice(name, 0)
        self._check_new(name)
        n_bytes = read_size("Memory", size)
        with about_field("Lacks"):
            return SimulatedDevice(name, n_bytes, lacks=lacks)

    def _check_new(self, name: str) -> None:
        if name in (device.name for device in self.devices()):
            raise LlmlabError(f"Name: there is a device {name!r} already. Choose another.")

    def _own(self, name: str) -> Memory:
        own = {memory.name: memory for memory in self.accelerators() if self.owns(memory)}
        if name not in own:
            raise unknown("device", name, own, "It is real, or was removed.")
        return own[name]


class LiveSizing(Sizing):
    def __init__(self, model: Model, runner: Runner) -> None:
        self._model, self._runner = model, runner
        self._simulated: dict[str, SimulatedDevice] = {}  # also those that hold nothing now
        self._remote: dict[Memory, None] = {}  # likewise
        self._context: int | None = None
        self._known: tuple[object, Workload, Budgets] | None = None

    @property
    def context(self) -> int:
        """Unless one was typed, the length of the run on display."""
        return self._context or self._runner.n_tokens or usual_context(engine_of(self._model).spec)

    @property
    def plan(self) -> Plan:
        model, (workload, budgets) = self._model, self._measure()
        placement, dtype = model.placement, distinct(model.settings.dtypes.values())
        used = workload.usage(placement)
        return Plan(
            model.name,
            placement,
            dtype,
            self.context,
            1,
            used,
            budgets,
            internals_of(model).modules,
        )

    @property
    def workload(self) -> Workload:
        return self._measure()[0]

    def accelerators(self) -> list[Memory]:
        self._simulated |= {device.name: device for device in simulated_of(self._model.placement)}
        used = (device.compute for device in all_devices(self._model.placement) if device.node)
        self._remote |= dict.fromkeys([*listed_memories(), *used])
        return [*map(Memory, gpus.usable()), *self._simulated.values(), *self._remote]

    def owns(self, memory: Memory) -> bool:
        return isinstance(memory, SimulatedDevice)

    def add(self, name: str, size: str, lacks: Sequence[str]) -> str:
        self._simulated[name] = self._simulated_device(name, size, lacks)
        return ""

    def resize(self, name: str, size: str) -> str:
        old = self._own(name)
        assert isinstance(old, SimulatedDevice)
        new = SimulatedDevice(name, read_size(f"Memory of {name}", size), lacks=old.lacks)
        placement = replace_memory(self._model.placement, old, new)
        shrunk: Budgets = {new: new.memory} if new.memory < old.memory else {}
        if words := self.workload.overflow(placement, shrunk):
            raise OutOfMemoryError(f"Not resized: {words}")
        if old in simulated_of(self._model.placement):
            self._apply(placement)
        self._simulated[name] = new
        return ""

    def remove(self, name: str) -> str:
        memory, words = self._own(name), ""
        if memory in simulated_of(self._model.placement):
            placement = replace_memory(self._model.placement, memory, HOST)
            self._check_room(placement, "Not removed")
            words = self._apply(placement)
        del self._simulated[name]
        return words

    def edit(self, field: str, text: str) -> str:
        most = engine_of(self._model).spec.context
        self._context = read_count("Tokens", text, most) if text.strip() else None
        return ""

    def auto(self) -> str:
        placement, passed_over = self.workload.arrange(details_of(self.plan).budgets)
        moved = self._apply(placement)
        return f"{moved}. {passed_over or self._unused_words()}".rstrip()

    def _apply(self, placement: Placement) -> str:
        return repr(self._model.place(placement))

    def _measure(self) -> tuple[Workload, Budgets]:
        """Free memory is read once for each state, so that the bars do not flicker."""
        engine, accelerators = engine_of(self._model), self.accelerators()
        program = engine.last_program
        key = program, self.context, accelerators
        if self._known is None or self._known[0] != key:
            attending = [unit for unit in program.units.values() if unit.attended]
            fused = all(unit.bindings["attention"].kernel.fused for unit in attending)
            params, settings = engine.store.params, program.settings
            with engine.locked():
                held = engine.held()
                free = {**machine_budgets(held)}
                free |= {m: (room := last_free(m)) and room + held[m] for m in self._remote}
            budgets: dict[Memory | None, int] = {
                m: m.memory if isinstance(m, SimulatedDevice) else free[m]
                for m in (*accelerators, HOST)
            }
            workload = Workload(engine.spec, params, settings, self.context, 1, fused)
            self._known = key, workload, budgets
        return self._known[1:]
