"""What the device split works on: a live model, or a plan."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.errors import LlmlabError, OutOfMemoryError, whole_number
from llmlab.inspect.words import distinct
from llmlab.models.model import Model
from llmlab.models.needs import unit_needs
from llmlab.models.planning import usual_context
from llmlab.placement import planner
from llmlab.placement.devices import CPU, DISK, Device, parse_device
from llmlab.placement.memory import HOST, Memory, memory_label
from llmlab.placement.placement import Placement
from llmlab.placement.plan import Plan, machine_budgets, parse_budgets
from llmlab.placement.planner import Budgets, Need
from llmlab.placement.simulated import SimulatedDevice
from llmlab.sizes import format_size
from llmlab.widgets.live.runner import Runner


class Sizing(ABC):
    @property
    @abstractmethod
    def plan(self) -> Plan:
        """The placement as it is now, and what it takes."""

    @abstractmethod
    def needs(self) -> Sequence[Need]: ...

    @abstractmethod
    def add(self, name: str, size: str, lacks: Sequence[str]) -> None: ...

    @abstractmethod
    def edit(self, field: str, text: str) -> None: ...

    @abstractmethod
    def _apply(self, placement: Placement) -> str: ...

    @abstractmethod
    def accelerators(self) -> list[Memory]: ...

    def devices(self) -> list[Device]:
        """All that a unit can be moved to."""
        memories = self.accelerators()
        streamed = [Device(home, m) for m in memories if m.name != "mps" for home in (HOST, None)]
        return [*(Device(m, m) for m in memories), CPU, DISK, *streamed]

    def move(self, names: Sequence[str]) -> str:
        """An overflow is refused, unless the move leaves it no worse than it is."""
        simulated = [m for m in self.accelerators() if isinstance(m, SimulatedDevice)]
        devices, plan = [parse_device(name, simulated) for name in names], self.plan
        for memory, used in planner.usage(self.needs(), devices).items():
            budget, now = plan._budgets.get(memory), plan._used.get(memory, planner.Usage())
            if budget is not None and used.total > max(budget, now.total):
                raise OutOfMemoryError(
                    f"Not moved: {memory_label(memory)} would need {format_size(used.total)} for "
                    f"{plan.context:,} tokens, and has {format_size(budget)}."
                )
        return self._apply(Placement(devices))

    def auto(self) -> str:
        return self._apply(Placement(planner.fit(self.needs(), self.plan._budgets)))

    def _check_new(self, name: str) -> None:
        if name in (device.name for device in self.devices()):
            raise LlmlabError(f"There is a device {name!r} already. Choose another name.")


class LiveSizing(Sizing):
    def __init__(self, model: Model, runner: Runner) -> None:
        self._model, self._runner = model, runner
        self._simulated: dict[str, SimulatedDevice] = {}  # also those that hold nothing now
        self._context: int | None = None
        self._known: tuple[object, Sequence[Need], Budgets] = None, [], {}

    @property
    def context(self) -> int:
        """Unless one was typed, the length of the run on display."""
        return self._context or self._runner.n_tokens or usual_context(self._model._engine.spec)

    @property
    def plan(self) -> Plan:
        model, (needs, budgets) = self._model, self._measure()
        placement, dtype = model.placement, distinct(model.settings.dtypes.values())
        used = planner.usage(needs, list(placement._devices.values()))
        return Plan(model.name, placement, dtype, self.context, 1, used, budgets, model._modules)

    def needs(self) -> Sequence[Need]:
        return self._measure()[0]

    def accelerators(self) -> list[Memory]:
        self._simulated |= {device.name: device for device in self._model.placement._simulated}
        real = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        real += ["mps"] * torch.backends.mps.is_available()
        return [*map(Memory, real), *self._simulated.values()]

    def add(self, name: str, size: str, lacks: Sequence[str]) -> None:
        self._check_new(name)
        self._simulated[name] = SimulatedDevice(name, size, lacks=lacks)

    def edit(self, field: str, text: str) -> None:
        most = self._model._engine.spec.context
        self._context = _count("The context", text, most) if text.strip() else None

    def _apply(self, placement: Placement) -> str:
        return repr(self._model.place(placement))

    def _measure(self) -> tuple[Sequence[Need], Budgets]:
        """Free memory is read once for each state, so that the bars do not flicker."""
        engine, accelerators = self._model._engine, self.accelerators()
        program = engine._program
        if self._known[0] != (key := (program, self.context, accelerators)):
            blocks = [unit for name, unit in program.units.items() if isinstance(name, int)]
            fused = all(unit.bindings["attention"].kernel.fused for unit in blocks)
            params, settings = engine.store.params, program.settings
            needs = unit_needs(engine.spec, params, settings, self.context, 1, fused=fused)
            with engine.locked():
                free = machine_budgets(engine.held())
            budgets: dict[Memory | None, int] = {
                m: m.memory if isinstance(m, SimulatedDevice) else free[m]
                for m in (*accelerators, HOST)
            }
            self._known = key, needs, budgets
        return self._known[1:]


class PlanSizing(Sizing):
    def __init__(self, plan: Plan) -> None:
        assert plan._sizer is not None
        self._plan, self._sizer = plan, plan._sizer

    @property
    def plan(self) -> Plan:
        return self._plan

    def needs(self) -> Sequence[Need]:
        return self._needs(self._plan)

    def _needs(self, plan: Plan) -> Sequence[Need]:
        return self._sizer(plan.dtype, plan.context, plan.batch, plan._fused)

    def accelerators(self) -> list[Memory]:
        return [m for m in self._plan._budgets if m is not None and m != HOST]

    def add(self, name: str, size: str, lacks: Sequence[str]) -> None:
        """A plan needs no hardware, so a real device's name stands for that device."""
        try:
            device: object = parse_device(name)
        except LlmlabError:
            device = SimulatedDevice(name, size, lacks=lacks)
        self._check_new(parse_device(device).name)
        budgets = {**self._plan._budgets, **parse_budgets({device: size})}
        self._resize(_budgets=dict(sorted(budgets.items(), key=lambda b: b[0] in (HOST, None))))

    def edit(self, field: str, text: str) -> None:
        if field == "context":
            self._resize(context=_count("The context", text, self._sizer.most_context))
        elif field == "batch":
            self._resize(batch=_count("The batch", text, None))
        elif field == "attention":
            self._resize(_fused=text == "fused")
        elif field == "dtype":
            self._resize(dtype=dtype_name(parse_dtype(text)))
        else:
            budgets: Mapping[Memory | None, int] = self._plan._budgets
            memory = next((m for m in budgets if m and m.name == field.removeprefix("@")), HOST)
            self._resize(_budgets={**budgets, **parse_budgets({Device(memory, memory): text})})

    def _apply(self, placement: Placement) -> str:
        used = planner.usage(self.needs(), list(placement._devices.values()))
        self._plan = replace(self._plan, placement=placement, _used=used)
        return ""

    def _resize(self, **changes: object) -> None:
        """The split stays if it still fits. Otherwise the planner makes a new one."""
        plan = replace(self._plan, **changes)  # type: ignore[arg-type]
        needs, placement = self._needs(plan), plan.placement
        used = planner.usage(needs, list(placement._devices.values()))
        if any(u.total > plan._budgets.get(memory, u.total) for memory, u in used.items()):
            placement = Placement(planner.fit(needs, plan._budgets))
        self._plan = plan
        self._apply(placement)


def _count(name: str, text: str, most: int | None) -> int:
    digits = text.strip().replace(",", "").replace("_", "")
    return whole_number(name, int(digits) if digits.isdecimal() else text, 1, most or 2**31)
