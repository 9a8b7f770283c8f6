"""`llmlab.widgets.DeviceSplit`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from llmlab import colours, markup
from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError
from llmlab.figures import render
from llmlab.inspect.words import file_stem
from llmlab.models.model import Model
from llmlab.placement.memory import HOST, memory_label, memory_name
from llmlab.placement.plan import Plan
from llmlab.widgets.live.bench import Bench, bench_of
from llmlab.widgets.live.hub import Hub
from llmlab.widgets.live.sizing import PlanSizing, Sizing
from llmlab.widgets.view import View, clip, module


class DeviceSplit(View):
    """Drag blocks between devices, with a memory bar for each.

        llmlab.widgets.DeviceSplit(model)
        split = llmlab.widgets.DeviceSplit(llmlab.plan(source, memory={"cuda:0": "24GiB"}))

    On a model, a move is made at once. On a plan nothing is loaded, and `plan` is the result.
    """

    _esm = module("split")
    _by_arguments = {"edit": ("field",), "add": ("name",), "save": ("file_type",)}
    _outcome: tuple[object, str] = None, ""  # a placement, and what it took to get there

    def __init__(self, model: Model | Plan) -> None:
        self._own = PlanSizing(model) if isinstance(model, Plan) else None
        if not isinstance(model, Plan | Model):
            raise LlmlabError(
                "DeviceSplit takes a model from llmlab.load or a plan from llmlab.plan, not a "
                f"{type(model).__name__}."
            )
        super().__init__(Hub() if isinstance(model, Plan) else bench_of("DeviceSplit", model))

    @property
    def plan(self) -> Plan:
        """The plan as it has been edited, for `llmlab.load(source, placement=split.plan)`."""
        if self._own is None:
            raise LlmlabError("This split is of a live model. Read model.placement instead.")
        self.wait()
        return self._own.plan

    @property
    def _sizing(self) -> Sizing:
        if self._own is not None:
            return self._own
        assert isinstance(self._hub, Bench)
        return self._hub.sizing

    def _state(self) -> dict[str, Any]:
        sizing = self._sizing
        plan, devices = sizing.plan, sizing.devices()
        memories = [*sizing.accelerators(), HOST, None]
        fills = colours.device_colours(device.label for device in devices)
        needs = [asdict(need) for need in sizing.needs()]
        names = [device.name for device in devices]
        return {
            "title": clip(plan.name, 200) if self._own else "",
            "is_plan": self._own is not None,
            "units": list(map(str, plan.placement)),
            "placement": [names.index(name) for name in plan.placement.values()],
            "devices": [
                {
                    "name": device.name,
                    "label": device.label,
                    "colour": fills[device.label],
                    "ink": colours.ink_on(fills[device.label]),
                    "home": memories.index(device.home),
                    "compute": memories.index(device.compute),
                }
                for device in devices
            ],
            "memories": [
                {
                    "name": memory_name(m),
                    "label": memory_label(m),
                    "colour": fills[memory_label(m)],
                    "budget": plan._budgets.get(m),
                }
                for m in memories
            ],
            "host": memories.index(HOST),
            "needs": {part: [need[part] for need in needs] for part in needs[0]},
            "fields": {"context": str(plan.context), "batch": str(plan.batch), "dtype": plan.dtype},
            "attention": "fused" if plan._fused else "eager",
            "dtypes": list(DTYPES),
            "outcome": self._outcome[1] if self._outcome[0] == plan.placement else "",
        }

    def _on_move(self, devices: Sequence[str]) -> None:
        words = self._sizing.move(devices)
        self._outcome = self._sizing.plan.placement, words

    def _on_auto(self) -> None:
        words = self._sizing.auto()
        self._outcome = self._sizing.plan.placement, words

    def _on_add(self, name: str, size: str, lacks: str = "") -> None:
        self._sizing.add(name.strip(), size, lacks.replace(",", " ").split())

    def _on_edit(self, field: str, text: str) -> None:
        self._sizing.edit(field, text)

    def _on_save(self, file_type: str) -> None:
        plan = self._sizing.plan
        name = f"{file_stem(plan.name)}-plan.{file_type}"
        self._deliver(name, render(plan.plot(), file_type, 200))

    def _still(self) -> str:
        plan = self._sizing.plan
        picture = markup.image(plan.plot(), "Memory on each device")
        return plan.placement._repr_html_() + picture
