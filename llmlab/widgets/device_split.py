"""`llmlab.widgets.DeviceSplit`."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from llmlab import colours, markup
from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError, OutOfMemoryError
from llmlab.figures import render
from llmlab.inspect.wording import file_stem
from llmlab.models.architecture.spec import DeltaRule, Mamba, ShortConv
from llmlab.models.model import Model
from llmlab.placement.llama_cpp import llama_cpp_command
from llmlab.placement.memory import HOST, memory_label, memory_name
from llmlab.placement.placement import Placement, experts_of
from llmlab.placement.plan import Plan, details_of
from llmlab.placement.units import Unit
from llmlab.widgets.live.bench import Bench, bench_of
from llmlab.widgets.live.hub import Hub
from llmlab.widgets.live.plan_sizing import PlanSizing
from llmlab.widgets.live.sizing import Sizing
from llmlab.widgets.view import View, clip, module


class DeviceSplit(View):
    """Drag blocks and their experts between devices, with a memory bar for each.

        llmlab.widgets.DeviceSplit(model)
        split = llmlab.widgets.DeviceSplit(llmlab.plan(source, memory={"cuda:0": "24GiB"}))

    On a model, a move is made at once. On a plan nothing is loaded, and `plan` is the result.
    """

    _esm = module("split")
    _by_arguments = {
        "edit": ("field",),
        "add": ("name",),
        "remove": ("name",),
        "save": ("file_type",),
        "copy": ("kind",),
    }
    _outcome: tuple[object, str] = None, ""  # a split, and the message of the edit that led to it
    _revision = 0  # counts edits, so that the page can drop code that it copied before one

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
        if overflow := self._own.overflow():
            warnings.warn(f"This plan does not fit: {overflow}", stacklevel=2)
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
        owned = list(filter(sizing.owns, sizing.accelerators()))
        request = self._own and self._own.request
        fills = colours.device_colours(device.label for device in devices)
        needs = [asdict(need) for need in sizing.workload.needs]
        names = [device.name for device in devices]
        mixers = (block.mixer for block in sizing.workload.spec.blocks)
        return {
            "title": clip(plan.name, 200) if self._own else "",
            "is_plan": self._own is not None,
            "units": list(map(str, plan.placement)),
            "placement": [names.index(name) for name in plan.placement.values()],
            "experts": _experts_state(plan.placement, names),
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
                    "budget": details_of(plan).budgets.get(m),
                    "editable": m in owned or (m == HOST and self._own is not None),
                    "removable": m in owned,
                }
                for m in memories
            ],
            "host": memories.index(HOST),
            "disk": memories.index(None),
            "needs": {part: [need[part] for need in needs] for part in needs[0]},
            "fields": {"context": str(plan.context), "batch": str(plan.batch), "dtype": plan.dtype},
            "recurrent": any(isinstance(each, DeltaRule | Mamba | ShortConv) for each in mixers),
            "attention": "fused" if sizing.workload.fused else "eager",
            "fill": "balanced" if request and request.balance else "ordered",
            "by_hand": bool(request and request.placement),
            "revision": self._revision,
            "problem": clip(sizing.overflow()),
            "dtypes": list(DTYPES),
            "outcome": clip(self._outcome[1]) if self._outcome[0] == self._moment() else "",
        }

    def _moment(self) -> object:
        sizing = self._sizing
        return sizing.plan.placement, sizing.workload

    def _changed(self, words: str) -> None:
        self._outcome, self._revision = (self._moment(), words), self._revision + 1

    def _on_move(self, devices: Sequence[str], experts: Sequence[str | None] | None = None) -> None:
        self._changed(self._sizing.move(devices, experts))

    def _on_auto(self) -> None:
        self._changed(self._sizing.auto())

    def _on_add(self, name: str, size: str, lacks: str = "") -> None:
        self._changed(self._sizing.add(name.strip(), size, lacks.replace(",", " ").split()))

    def _on_remove(self, name: str) -> None:
        self._changed(self._sizing.remove(name))

    def _on_edit(self, field: str, text: str) -> None:
        """A device's memory is the field `@` and its name."""
        sizing = self._sizing
        words = sizing.resize(field[1:], text) if field[0] == "@" else sizing.edit(field, text)
        self._changed(words)

    def _on_copy(self, kind: str) -> None:
        plan = self._sizing.plan
        if self._sizing.overflow():
            raise OutOfMemoryError("This split does not fit. Move some units, or press Auto.")
        flags = plan.placement, plan.context, plan.batch
        text = plan.to_code() if kind == "code" else llama_cpp_command(*flags)
        self._deliver(None, text.encode(errors="backslashreplace"))

    def _on_save(self, file_type: str) -> None:
        plan = self._sizing.plan
        name = f"{file_stem(plan.name)}-plan.{file_type}"
        self._deliver(name, render(plan.plot(), file_type, 200))

    def _still(self) -> str:
        plan = self._sizing.plan
        picture = markup.image(plan.plot(), "Memory on each device")
        return plan.placement._repr_html_() + picture


def _experts_state(placement: Placement, names: list[str]) -> list[int | None] | None:
    """For each unit: its experts' own device, -1 if they follow it, or `None` if it has none."""
    own = experts_of(placement).items()
    indices: dict[Unit, int] = {b: names.index(device.name) if device else -1 for b, device in own}
    return [indices.get(unit) for unit in placement] if indices else None
