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

    def __repr__(self) -> str:
        return repr(dict(runs(device_labels(self))))

    def _repr_html_(self) -> str:
        labels = device_labels(self)
        strip = markup.device_strip(list(labels.values()))
        return strip + markup.table(["units", "device"], runs(labels))


# Users see only names. The rest of llmlab works with the devices, through these functions.


def devices_of(placement: Placement) -> UnitMap[Device]:
    return placement._devices


def simulated_of(placement: Placement) -> list[SimulatedDevice]:
    return placement._simulated


def updated_placement(
    placement: Placement, spec: object, named: Iterable[SimulatedDevice] = ()
) -> Placement:
    """`placement` after `spec`: a device, a placement, or a mapping of selector to device.

    `spec` may give by name the simulated devices in use, and those in `named`.
    """
    n_blocks = len(placement) - 2
    if isinstance(spec, Placement):
        if len(spec) != len(placement):
            raise LlmlabError(
                f"This placement is for {len(spec) - 2} blocks, and the model has "
                f"{n_blocks}. Make one for this model."
            )
        return spec
    by_selector = spec if isinstance(spec, Mapping) else {"*": spec}
    parts = [p for v in by_selector.values() for p in (v if isinstance(v, tuple) else [v])]
    given = [part for part in parts if isinstance(part, SimulatedDevice)]
    known = [*simulated_of(placement), *named, *given]
    changes = assign(by_selector, n_blocks, lambda device: parse_device(device, known))
    return Placement({**devices_of(placement), **changes}.values(), prefer=given)


def replace_memory(placement: Placement, old: Memory, new: Memory) -> Placement:
    """`placement` with `new` wherever weights rest or compute in `old`."""
    return Placement(
        Device(new if d.home == old else d.home, new if d.compute == old else d.compute)
        for d in devices_of(placement).values()
    )


def gpu_numbers(placement: Placement) -> dict[Memory, int]:
    """Each accelerator's index for other tools. Simulated ones follow the real ones."""
    devices, simulated = devices_of(placement).values(), simulated_of(placement)
    memories = dict.fromkeys(d.compute for d in devices if d.compute != HOST)
    numbers = {m: m.torch_device.index or 0 for m in memories if m not in simulated}
    first = max(numbers.values(), default=-1) + 1
    return numbers | {device: index for index, device in enumerate(simulated, first)}


def device_labels(placement: Placement) -> dict[Unit, str]:
    """Each unit's device as it is shown, which says if the device is simulated."""
    return {unit: device.label for unit, device in devices_of(placement).items()}


def describe_placement(placement: Placement) -> str:
    stretches = runs(device_labels(placement))
    parts = [f"{'all' if units == '*' else units} on {label}" for units, label in stretches]
    return f"Units: {'; '.join(parts)}"
