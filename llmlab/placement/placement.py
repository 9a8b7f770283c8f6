"""Which device each unit is on, and each block's experts."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType

from llmlab import markup
from llmlab.errors import LlmlabError, UnknownNameError
from llmlab.placement.devices import Device, parse_device, simulated_among
from llmlab.placement.memory import HOST, Memory
from llmlab.placement.parts import experts_name, experts_runs, no_experts, select_with_parts
from llmlab.placement.simulated import SimulatedDevice
from llmlab.placement.units import Unit, UnitMap, runs, selector_for

Experts = Mapping[int, Device | None]  # for each block that has experts; None follows the block


class Placement(UnitMap[str]):
    """A read-only mapping of unit to device name: `model.placement[7] == "disk"`.

    `placement["7.experts"]` is the device of a block's experts. Iterating gives only the units.
    """

    def __init__(
        self,
        devices: Iterable[Device],
        prefer: Iterable[SimulatedDevice] = (),
        experts: Experts | None = None,
    ) -> None:
        """Simulated devices that are alike become one: the one in `prefer`, else the first."""
        ordered, given = list(devices), dict(sorted((experts or {}).items()))
        preferred = {repr(each): each for each in prefer}
        simulated = simulated_among([*ordered, *filter(None, given.values())])
        self._simulated = [preferred.get(repr(each), each) for each in simulated]
        self._devices = UnitMap(parse_device(device.name, self._simulated) for device in ordered)
        self._experts = {b: d and parse_device(d.name, self._simulated) for b, d in given.items()}
        super().__init__(device.name for device in ordered)

    @property
    def parts(self) -> Mapping[str, str]:
        """The parts that were placed themselves, and so do not follow their block."""
        return MappingProxyType({experts_name(b): d.name for b, d in self._experts.items() if d})

    def __getitem__(self, unit: Unit) -> str:
        if not isinstance(unit, str) or "." not in unit:
            return super().__getitem__(unit)
        for block, device in expert_devices(self).items():
            if unit == experts_name(block):
                return device.name
        raise UnknownNameError(
            f'{unit!r} is not a part. Use "N.experts", for N among {selector_for(self._experts)}.'
            if self._experts
            else f"{unit!r} is not a unit or a part: this model has no experts."
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        parts = other.parts if isinstance(other, Placement) else {}
        return dict([*self.items(), *self.parts.items()]) == dict([*other.items(), *parts.items()])

    def __repr__(self) -> str:
        return repr({selector: device.label for selector, device in device_runs(self)})

    def _repr_html_(self) -> str:
        rows = [(selector, device.label) for selector, device in device_runs(self)]
        strip = markup.device_strip(list(device_labels(self).values()))
        return strip + markup.table(["units", "device"], rows)


# Users see only names. The rest of llmlab works with the devices, through these functions.


def devices_of(placement: Placement) -> UnitMap[Device]:
    return placement._devices


def experts_of(placement: Placement) -> Experts:
    return placement._experts


def expert_devices(placement: Placement) -> dict[int, Device]:
    """The device of each block's experts, whether they were placed there or follow the block."""
    return {b: device or placement._devices[b] for b, device in placement._experts.items()}


def experts_device(placement: Placement, unit: Unit) -> Device:
    """The unit's own device, if it has no experts or they follow it."""
    placed = placement._experts.get(unit) if isinstance(unit, int) else None
    return placed or placement._devices[unit]


def all_devices(placement: Placement) -> list[Device]:
    """Of the units, and then of the parts that were placed themselves."""
    return [*placement._devices.values(), *filter(None, placement._experts.values())]


def nodes_of(placement: Placement) -> list[str]:
    """The Ray nodes that it uses."""
    return list(dict.fromkeys(device.node for device in all_devices(placement) if device.node))


def refuse_nodes(placement: Placement, tool: str) -> None:
    """For another tool's form of a placement."""
    if remote := next((device for device in all_devices(placement) if device.node), None):
        raise LlmlabError(
            f"{tool} has no way to name {remote.name}, which is on another machine. Give a "
            "placement on this machine's devices."
        )


def device_runs(placement: Placement) -> list[tuple[str, Device]]:
    """The selectors and devices that make this placement: those of units, and then of parts."""
    return [*runs(placement._devices), *experts_runs(placement._experts)]


def simulated_of(placement: Placement) -> list[SimulatedDevice]:
    return placement._simulated


def preferring(placement: Placement, simulated: Iterable[SimulatedDevice]) -> Placement:
    """The same placement, on these objects where its simulated devices are alike."""
    return Placement(devices_of(placement).values(), simulated, experts_of(placement))


def with_mixtures(placement: Placement, mixtures: Collection[int]) -> Placement:
    """The same placement, for a model in which these blocks have experts."""
    experts = experts_of(placement)
    if experts.keys() == set(mixtures):
        return placement
    if stray := [block for block, device in experts.items() if device and block not in mixtures]:
        problem = f"This placement has experts in blocks {selector_for(stray)}, and the model not"
        raise no_experts(problem, mixtures)
    experts = {block: experts.get(block) for block in mixtures}
    return Placement(devices_of(placement).values(), simulated_of(placement), experts)


def updated_placement(
    placement: Placement, spec: object, named: Iterable[SimulatedDevice] = ()
) -> Placement:
    """`placement` after `spec`: a device, a placement, or a mapping of selector to device.

    `spec` may give by name the simulated devices in use, and those in `named`. Where selectors
    overlap, the later one wins. A part that is given `None` follows its block again.
    """
    n_blocks, experts = len(placement) - 2, dict(experts_of(placement))
    if isinstance(spec, Placement):
        if len(spec) != len(placement):
            raise LlmlabError(
                f"This placement is for {len(spec) - 2} blocks, and the model has "
                f"{n_blocks}. Make one for this model."
            )
        return with_mixtures(spec, experts) if experts else spec
    by_selector = spec if isinstance(spec, Mapping) else {"*": spec}
    ends = [end for v in by_selector.values() for end in (v if isinstance(v, tuple) else [v])]
    given = [end for end in ends if isinstance(end, SimulatedDevice)]
    known, devices = [*simulated_of(placement), *named, *given], dict(devices_of(placement))
    for selector, value in by_selector.items():
        units, blocks = select_with_parts(selector, n_blocks, experts)
        if value is None and not units:
            experts |= dict.fromkeys(blocks)
            continue
        device = parse_device(value, known)
        devices |= dict.fromkeys(units, device)
        experts |= dict.fromkeys(blocks, device)
    return Placement(devices.values(), given, experts)


def replace_memory(placement: Placement, old: Memory, new: Memory) -> Placement:
    """`placement` with `new` wherever weights rest or compute in `old`."""

    def replaced(d: Device) -> Device:
        return Device(new if d.home == old else d.home, new if d.compute == old else d.compute)

    experts = {block: d and replaced(d) for block, d in experts_of(placement).items()}
    return Placement(map(replaced, devices_of(placement).values()), experts=experts)


def gpu_numbers(placement: Placement) -> dict[Memory, int]:
    """Each accelerator's index for other tools. Simulated ones follow the real ones."""
    simulated = simulated_of(placement)
    memories = dict.fromkeys(d.compute for d in all_devices(placement) if d.compute != HOST)
    numbers = {m: m.torch_device.index or 0 for m in memories if m not in simulated}
    first = max(numbers.values(), default=-1) + 1
    return numbers | {device: index for index, device in enumerate(simulated, first)}


def device_labels(placement: Placement) -> dict[Unit, str]:
    """Each unit's device as it is shown, which says if the device is simulated."""
    return {unit: device.label for unit, device in devices_of(placement).items()}


def describe_placement(placement: Placement) -> str:
    names = {"*": "all", "*.experts": "experts"}
    words = [f"{names.get(units, units)} on {d.label}" for units, d in device_runs(placement)]
    return f"Units: {'; '.join(words)}"
