"""Dropdowns that show and change the settings of a range of units."""

from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets as widgets
import torch

from llmlab.dtypes import DTYPES
from llmlab.kernels import registry
from llmlab.models.model import Model
from llmlab.models.program import ops_of_unit
from llmlab.placement.units import select

_MIXED = "(mixed)"

Act = Callable[[Callable[[], object] | None], None]  # runs a change, or with None only a refresh


def field(kind: Any, label: str, width: int, **options: Any) -> Any:
    layout = widgets.Layout(width=f"{width}px")
    return kind(description=label, layout=layout, style={"description_width": "initial"}, **options)


class Controls:
    def __init__(self, model: Model, act: Act) -> None:
        self._model, self._act, self._syncing = model, act, False
        spec = model._engine.spec
        ops = set().union(*(ops_of_unit(spec, unit) for unit in (0, "head")))
        self.blocks = field(widgets.Text, "Blocks", 150, value="*", continuous_update=False)
        self.blocks.tooltip = 'The units to change: "*", "5", "6-", "0-3,head"'
        self.op = field(widgets.Dropdown, "Op", 150, options=sorted(ops), value="attention")
        self.kernel = field(widgets.Dropdown, "Kernel", 160)
        self.device = field(widgets.Dropdown, "Device", 190)
        self.dtype = field(widgets.Dropdown, "Dtype", 150)
        self.all = [self.blocks, self.op, self.kernel, self.device, self.dtype]

        for chooser in (self.blocks, self.op):
            chooser.observe(lambda _: act(None), "value")
        self._on(self.kernel, lambda v, b: model.use_kernels(v, op=self.op.value, blocks=b))
        self._on(self.device, lambda v, b: model.place({b: v}))
        self._on(self.dtype, lambda v, b: model.cast(v, b))

    def sync(self) -> None:
        """Show what the model really has in the selected units."""
        settings, spec, op = self._model.settings, self._model._engine.spec, self.op.value
        for dropdown in (self.kernel, self.device, self.dtype):
            dropdown.disabled = True  # and they stay so if the selector is bad
        units = select(self.blocks.value, spec.n_blocks)
        devices = {name: name for name in _device_names()}
        devices |= {device.name: device.label for device in settings.placement._devices.values()}
        self._syncing = True
        try:
            _show(
                self.kernel,
                {name: name for name in (registry.AUTO, *registry.backends(op))},
                (settings.kernels[op][unit] for unit in units if op in ops_of_unit(spec, unit)),
            )
            _show(self.device, devices, (settings.placement[unit] for unit in units))
            _show(self.dtype, {name: name for name in DTYPES}, (settings.dtypes[u] for u in units))
        finally:
            self._syncing = False

    def _on(self, dropdown: Any, change: Callable[[str, str], object]) -> None:
        def chosen(event: dict[str, Any]) -> None:
            if not self._syncing and event["new"] not in (None, _MIXED):
                self._act(lambda: change(event["new"], self.blocks.value))

        dropdown.observe(chosen, "value")


def _show(dropdown: Any, labels: dict[str, str], current: Iterable[str]) -> None:
    values = set(current)
    # "(mixed)" comes last, so that dropping it does not shift the index that the browser holds.
    options = [(label, value) for value, label in labels.items()]
    options += [(_MIXED, _MIXED)] if len(values) > 1 else []
    if list(dropdown.options) != options:
        dropdown.options = options
    dropdown.value = _MIXED if len(values) > 1 else next(iter(values), None)
    dropdown.disabled = not values


def _device_names() -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    streamed = [f"{home}->{gpu}" for gpu in gpus for home in ("cpu", "disk")]
    return [
        "cpu",
        "disk",
        *gpus,
        *streamed,
        *(["mps"] if torch.backends.mps.is_available() else []),
    ]
