"""Which device each unit is on."""

from collections.abc import Iterable, Mapping

from llmlab import markup
from llmlab.errors import LlmlabError
from llmlab.placement.devices import Device, parse_device, simulated_among
from llmlab.placement.memory import HOST, Memory
from llmlab.placement.simulated import SimulatedDevice
from llmlab.placement.units import Unit, UnitMap, assign, runs


class Placement(UnitMap[str]):
    """A read-only mapping of unit to device name: `model.placement[7] == "disk"`."""

    def __init__(self, devices: Iterable[Device], prefer: Iterable[SimulatedDevice] = ()) -> None:
        """Simulated devices that are alike become one: the one in `prefer`, else the first."""
        ordered = list(devices)
        preferred = {repr(each): each for each in prefer}
        self._simulated = [preferred.get(repr(each), each) for each in simulated_among(ordered)]
        self._devices = UnitMap(parse_device(device.name, self._simulated) for device in ordered)
        super().__init__(device.name for device in ordered)

    def _updated(self, spec: object, named: Iterable[SimulatedDevice] = ()) -> "Placement":
        """This after `spec`: a device, a placement, or a mapping of selector to device.

        `spec` may give by name the simulated devices in use, and those in `named`.
        """
        if isinstance(spec, Placement):
            if len(spec) != len(self):
                raise LlmlabError(
                    f"This placement is for {len(spec) - 2} blocks, and the model has "
                    f"{len(self) - 2}. Make one for this model."
                )
            return spec
        by_selector = spec if isinstance(spec, Mapping) else {"*": spec}
        parts = [p for v in by_selector.values() for p in (v if isinstance(v, tuple) else [v])]
        given = [part for part in parts if isinstance(part, SimulatedDevice)]
        known = [*self._simulated, *named, *given]
        changes = assign(by_selector, len(self) - 2, lambda device: parse_device(device, known))
        return Placement({**self._devices, **changes}.values(), prefer=given)

    def _replacing(self, old: Memory, new: Memory) -> "Placement":
        """This with `new` wherever weights rest or compute in `old`."""
        return Placement(
            Device(new if d.home == old else d.home, new if d.compute == old else d.compute)
            for d in self._devices.values()
        )

    def _gpu_numbers(self) -> dict[Memory, int]:
        """Each accelerator's index for other tools. Simulated ones follow the real ones."""
        memories = dict.fromkeys(d.compute for d in self._devices.values() if d.compute != HOST)
        numbers = {m: m.torch_device.index or 0 for m in memories if m not in self._simulated}
        first = max(numbers.values(), default=-1) + 1
        return numbers | {device: index for index, device in enumerate(self._simulated, first)}

    def _labels(self) -> dict[Unit, str]:
        return {unit: device.label for unit, device in self._devices.items()}

    def _words(self) -> str:
        stretches = runs(self._labels())
        parts = [f"{'all' if units == '*' else units} on {label}" for units, label in stretches]
        return f"Units: {'; '.join(parts)}"

    def __repr__(self) -> str:
        return repr(dict(runs(self._labels())))

    def _repr_html_(self) -> str:
        strip = markup.device_strip(list(self._labels().values()))
        return strip + markup.table(["units", "device"], runs(self._labels()))
