"""Settings, resolved against a model: the kernels that each unit runs and the sites that it has.

Building a `Program` is what validates settings. It touches no weights.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch

from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError, UnsupportedError
from llmlab.kernels import registry
from llmlab.kernels.conformance.checking import distrust
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.registry import Kernel
from llmlab.models.architecture.outline import Outline, outline_of, unit_sites
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Holds, Site
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.lacks import devices_running, running_ops, unit_lack
from llmlab.models.program.packed_only import gains_nothing
from llmlab.models.program.quantising import Rules
from llmlab.models.program.settings import Settings
from llmlab.nodes import cluster, here
from llmlab.nodes.code import Code
from llmlab.nodes.travel import Twinned
from llmlab.placement.devices import Device
from llmlab.placement.placement import devices_of, experts_device, nodes_of
from llmlab.placement.units import Unit, describe_unit, selector_for


@dataclass(frozen=True)
class Binding:
    kernel: Kernel
    passed_over: tuple[str, ...]  # why each faster backend was not taken


@dataclass(frozen=True)
class UnitProgram:
    unit: Unit
    device: Device
    dtype: torch.dtype
    bindings: Mapping[str, Binding]  # by op, for the swappable ops that it runs
    sites: dict[str, Site]  # by local name
    outline: Outline
    options: Mapping[str, Mapping[str, Any]]  # by local name: all that are known before a pass
    experts_device: Device  # `device`, unless it has experts that were placed elsewhere
    # For ops that run both in the block and, on another device, in its experts: the latter's.
    experts_bindings: Mapping[str, Binding]
    formats: Rules = ()  # of its weights; `WeightStore.held` applies them
    cache_format: str | None = None

    def kernel(self, op: str) -> Kernel:
        return self.bindings[op].kernel if op in self.bindings else registry.FIXED[op]

    def kernel_at(self, site: Site) -> Kernel:
        op = site.op or ""
        if site.routed and op in self.experts_bindings:
            return self.experts_bindings[op].kernel
        return self.kernel(op)

    def device_of(self, what: Site | Param) -> Device:
        """Where a site is computed, or a parameter kept."""
        return self.experts_device if what.routed else self.device

    @cached_property
    def users_code(self) -> list[Code]:
        """`Program` reads it in the notebook, so that on a node it has the twins of these."""
        bindings = *self.bindings.values(), *self.experts_bindings.values()
        return [binding.kernel.code for binding in bindings if not binding.kernel.ours]

    @cached_property
    def last_site(self) -> Site:
        return next(reversed(self.sites.values()))

    def still_needed(self, site: Site) -> tuple[str, ...]:
        """The unit's sites before this one that an op after it reads."""
        return self._still_needed[site.name]

    @cached_property
    def _still_needed(self) -> dict[str, tuple[str, ...]]:
        needed: dict[str, tuple[str, ...]] = {}
        later: set[str] = set()
        for site in reversed(self.sites.values()):
            later.discard(site.name)
            needed[site.name] = tuple(sorted(later))
            later.update(site.reads)
        return needed

    @cached_property
    def attended(self) -> tuple[Site, ...]:
        """The sites that its attention takes as queries, keys and values, if it has any."""
        return tuple(self.sites[name] for name in self.outline.attended)

    def site_holding(self, holds: Holds) -> Site:
        """The last site of the unit that holds this."""
        return next(site for site in reversed(self.sites.values()) if site.holds == holds)


class Program(Twinned):
    def __init__(self, spec: Spec, settings: Settings, known: registry.Known | None = None) -> None:
        """`known` are kernels to take in place of those that are registered now."""
        if len(settings.dtypes) != spec.n_blocks + 2:
            raise LlmlabError(
                f"These settings are for {len(settings.dtypes) - 2} blocks, and the model has "
                f"{spec.n_blocks}. Start from model.settings."
            )
        self.settings = settings
        self.revision = registry.revision()
        self.units: dict[Unit, UnitProgram] = {}
        previous = None
        for unit in settings.dtypes:
            previous = self.units[unit] = _bind_unit(spec, settings, unit, previous, known)
        self.sites = {s.name: s for unit in self.units.values() for s in unit.sites.values()}
        self.reads_disk = any(
            None in (unit.device.home, unit.experts_device.home) for unit in self.units.values()
        )
        self.nodes = nodes_of(settings.placement)
        self._users_code = {code for unit in self.units.values() for code in unit.users_code}

    def stamped_parts(self) -> Iterable[Twinned]:
        return self._users_code


def ops_of_unit(spec: Spec, unit: Unit) -> set[str]:
    """The ops that a unit runs under some settings."""
    sites = unit_sites(spec, unit, None, transfer=unit != "embed", fused=False)
    return {op for op in KERNEL_OPS if any(site.op == op for site in sites)}


def kernel_refusal(spec: Spec, settings: Settings, unit: Unit, op: str) -> str | None:
    """Why the kernel chosen for an op could not run in a unit, whether or not the op runs now."""
    if settings.kernels[op][unit] == registry.AUTO:
        return None
    for device in devices_running(spec, settings, unit, op):
        device.compute.check_present()
        if isinstance(binding := _bind(spec, settings, unit, op, device), str):
            return binding
    return None


def unrunnable(spec: Spec, settings: Settings) -> dict[tuple[str, Unit], str]:
    """Each op and unit that runs with a chosen kernel which cannot, and why."""
    found = {}
    for before, unit in zip([None, *settings.dtypes], settings.dtypes, strict=False):
        attention = registry.candidates("attention", settings.kernels["attention"][unit])[0]
        running = running_ops(spec, settings, unit, before, attention.fused)
        for op in (op for op in KERNEL_OPS if op in running):
            if refusal := kernel_refusal(spec, settings, unit, op):
                found[op, unit] = refusal
    return found


def _bind_unit(
    spec: Spec,
    settings: Settings,
    unit: Unit,
    previous: UnitProgram | None,
    known: registry.Known | None,
) -> UnitProgram:
    device, dtype = devices_of(settings.placement)[unit], DTYPES[settings.dtypes[unit]]
    experts = experts_device(settings.placement, unit) if outline_of(spec, unit).routed else device
    for each in {device, experts}:
        each.compute.check_present()
    transfer = previous is not None and (previous.device, previous.dtype) != (device, dtype)

    def bind(op: str, where: Device = device) -> Binding:
        binding = _bind(spec, settings, unit, op, where, known)
        if isinstance(binding, str):
            raise _cannot_run(spec, settings, unit, op, where, binding)
        return binding

    fused = bool(outline_of(spec, unit).attended) and bind("attention").kernel.fused
    last = list(previous.sites.values())[-1].name if previous else None
    sites = unit_sites(spec, unit, last, transfer=transfer, fused=fused)
    running = {site.op for site in sites if not site.hidden}
    if lack := unit_lack(spec, settings, unit, previous.unit if previous else None, running):
        raise lack.error
    for op in KERNEL_OPS.keys() - running:  # still refuse a backend that does not exist
        registry.candidates(op, settings.kernels[op][unit])
    places = {op: devices_running(spec, settings, unit, op) for op in KERNEL_OPS if op in running}
    bindings = {op: bind(op, where[0]) for op, where in places.items()}
    apart = {op: bind(op, where[1]) for op, where in places.items() if where[1:]}
    outline, by_name = outline_of(spec, unit), {site.local: site for site in sites}
    options = _options(outline, dtype)
    parts = experts, apart, settings.formats[unit], settings.caches[unit]
    return UnitProgram(unit, device, dtype, bindings, by_name, outline, options, *parts)


def _bind(
    spec: Spec,
    settings: Settings,
    unit: Unit,
    op: str,
    device: Device,
    known: registry.Known | None = None,
) -> Binding | str:
    """The kernel for an op, or why the choice has none that can run."""
    dtype = DTYPES[settings.dtypes[unit]]
    choice, needed = settings.kernels[op][unit], _needed(outline_of(spec, unit), op, dtype)
    passed_over: list[str] = []
    for kernel in registry.candidates(op, choice, known):
        if choice == registry.AUTO and gains_nothing(kernel, spec, unit, settings.formats[unit]):
            continue
        asked = kernel, choice, device.compute.torch_device, dtype, needed
        if device.node and kernel.ours:  # only the node knows what it has installed
            refusal = cluster.link_to(device.node).ask(asked, choice_refusal, *asked)
        else:
            refusal = choice_refusal(*asked)
        if refusal is None:
            return Binding(kernel, tuple(passed_over))
        passed_over.append(f"{kernel.backend} {refusal}")
    return "; ".join(passed_over)


def _cannot_run(
    spec: Spec, settings: Settings, unit: Unit, op: str, device: Device, why: str
) -> UnsupportedError:
    """Settings change all or nothing, so the call that it suggests covers every such place."""
    places = [(op, unit), *unrunnable(spec, settings)]
    blocks = selector_for(u for u in settings.dtypes if any(u == each for _, each in places))
    which = f' op="{op}",' if all(each == op for each, _ in places) else ""
    return UnsupportedError(
        f"Cannot run {op} for {describe_unit(unit)} in {settings.dtypes[unit]} on "
        f"{device.label}: {why}. Choose another kernel there, such "
        f'as with use_kernels("auto",{which} blocks="{blocks}").',
        op,
        why,
    )


@here.patiently()  # a self-check compiles the kernel
def choice_refusal(
    kernel: Kernel, choice: str, device: torch.device, dtype: torch.dtype, needed: Collection[str]
) -> str | None:
    if choice != registry.AUTO or not registry.needs_self_check(kernel.backend):
        return kernel.refusal(device, dtype, needed)
    if kernel.backend in registry.GPU_BACKENDS and device.type != "cuda":
        return "needs a CUDA GPU"
    return kernel.refusal(device, dtype, needed) or distrust(kernel, device, dtype)


@lru_cache(maxsize=1024)
def _needed(outline: Outline, op: str, dtype: torch.dtype) -> frozenset[str]:
    """The options without which a kernel would compute something else in this unit."""
    nodes = (node for node in outline.nodes.values() if node.op.name == op)
    return frozenset(name for node in nodes for name in node.needs(dtype))


@lru_cache(maxsize=1024)
def _options(outline: Outline, dtype: torch.dtype) -> Mapping[str, Mapping[str, Any]]:
    """An option that makes no difference in this dtype is left at its default, if it has one."""
    by_site: dict[str, Mapping[str, Any]] = {"transfer": {}}
    for name, node in outline.nodes.items():
        defaults, needed = node.op.defaults, node.needs(dtype)
        given = {k: v for k, v in node.options.items() if k in needed or defaults[k] is None}
        by_site[name] = defaults | given
    return by_site
