"""Placement, dtypes, formats and kernel choices, as one immutable value."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from types import MappingProxyType
from typing import Any, TypeVar

import torch

from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.errors import LlmlabError, unknown, whole_number
from llmlab.kernels import registry
from llmlab.kernels.ops import KERNEL_OPS, check_op
from llmlab.models.architecture.config import MOST_BLOCKS
from llmlab.models.architecture.spec import Spec
from llmlab.models.files import parse_json
from llmlab.models.program.packed_only import usual_ops
from llmlab.models.program.quantising import Rules, parse_cache_format, parse_rules, with_rule
from llmlab.placement.devices import CPU, parse_device
from llmlab.placement.placement import (
    Placement,
    device_runs,
    experts_of,
    nodes_of,
    simulated_of,
    updated_placement,
)
from llmlab.placement.simulated import SimulatedDevice
from llmlab.placement.units import Selector, UnitMap, all_units, assign, runs, select, selector_for

V = TypeVar("V")

# Version 2 adds experts, formats, caches, Ray's devices, and the ops that are not in `_FIRST_OPS`.
# Settings that need none of those are written as version 1, which every release reads.
_FORMAT, _VERSION = "llmlab-settings", 2
_KEYS = (
    "format",
    "version",
    "blocks",
    "experts",
    "placement",
    "dtypes",
    "kernels",
    "formats",
    "caches",
    "simulated",
)
_UNSET: Any = None  # stands for a row in which no unit has anything
_FIRST_OPS = frozenset(
    {
        "linear",
        "rms_norm",
        "layer_norm",
        "rope",
        "attention",
        "softmax",
        "activation",
        "add",
        "copy",
    }
)


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    """Everything that can be changed on a live model, apart from its weights.

        before = model.settings
        model.cast("float16")
        model.apply(before)

    `placement[unit]`, `dtypes[unit]` and `kernels[op][unit]` are names. `formats[unit]` has the
    pairs of glob and format that `quantize` was given, and `caches[unit]` is a name or `None`.
    """

    placement: Placement
    dtypes: UnitMap[str]
    kernels: Mapping[str, UnitMap[str]]
    formats: UnitMap[Rules] = _UNSET
    caches: UnitMap[str | None] = _UNSET

    def __post_init__(self) -> None:
        for name, default in (("formats", ()), ("caches", None)):
            if getattr(self, name) is _UNSET:
                object.__setattr__(self, name, UnitMap([default] * len(self.dtypes)))

    def with_placement(self, spec: object) -> "Settings":
        """These settings as `model.place(spec)` would leave them."""
        return replace(self, placement=updated_placement(self.placement, spec))

    def with_dtype(self, dtype: str | torch.dtype, blocks: Selector = "*") -> "Settings":
        """These settings as `model.cast(dtype, blocks)` would leave them."""
        return replace(self, dtypes=_set(self.dtypes, blocks, dtype_name(parse_dtype(dtype))))

    def with_kernels(
        self, backend: str, *, op: str | None = None, blocks: Selector = "*"
    ) -> "Settings":
        """These settings as `model.use_kernels(backend, op=op, blocks=blocks)` would leave them."""
        ops = usual_ops(backend)
        if op is not None:
            registry.candidates(check_op(op), backend)  # raises if the backend lacks it
            ops = [op]
        chosen = {each: _set(self.kernels[each], blocks, backend) for each in ops}
        return replace(self, kernels=MappingProxyType({**self.kernels, **chosen}))

    def with_format(
        self, format: str | None, blocks: Selector = "*", *, tensors: str = "*"
    ) -> "Settings":
        """These settings as `model.quantize(format, blocks, tensors=tensors)` would leave them."""
        units = select(blocks, len(self.dtypes) - 2)
        changed = {unit: with_rule(self.formats[unit], tensors, format) for unit in units}
        return replace(self, formats=UnitMap({**self.formats, **changed}.values()))

    def with_cache(self, format: str | torch.dtype | None, blocks: Selector = "*") -> "Settings":
        """These settings as `model.cast_cache(format, blocks)` would leave them."""
        caches = _set(self.caches, blocks, parse_cache_format(format))
        return replace(self, caches=_set(caches, "embed,head", None))

    def to_json(self) -> str:
        """Text for `from_json`, with a format version."""
        mixtures = selector_for(experts_of(self.placement))
        implied = _implied_by_version_1(self.kernels)
        newer = (choices for op, choices in self.kernels.items() if op not in _FIRST_OPS)
        quantised = {
            name: dict(runs(row))
            for name, row in (("formats", self.formats), ("caches", self.caches))
            if any(row.values())
        }
        has_new_kernels = any(choices != implied for choices in newer)
        is_new = mixtures or quantised or nodes_of(self.placement) or has_new_kernels
        version = _VERSION if is_new else 1
        kernels = {
            op: dict(runs(choices))
            for op, choices in self.kernels.items()
            if op in _FIRST_OPS or version > 1
        }
        document = {
            "format": _FORMAT,
            "version": version,
            "blocks": len(self.dtypes) - 2,
            **({"experts": mixtures} if mixtures else {}),
            "placement": {selector: d.name for selector, d in device_runs(self.placement)},
            "dtypes": dict(runs(self.dtypes)),
            "kernels": kernels,
            **quantised,
            "simulated": {
                device.name: {"memory": device.memory, "lacks": device.lacks}
                for device in simulated_of(self.placement)
            },
        }
        return json.dumps(document, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> "Settings":
        """Read what `to_json` wrote. Its devices and backends need not exist until `apply`."""
        is_path = isinstance(text, str) and text.lower().endswith(".json")
        if is_path or not isinstance(text, str | bytes):
            raise LlmlabError(
                f"from_json takes the JSON text, not {text!r:.80}. Read the file first."
            )
        document = parse_json(text, "The settings text", LlmlabError)
        if document.get("format") != _FORMAT:
            raise LlmlabError("This JSON is not llmlab settings. Give what Settings.to_json wrote.")
        if whole_number("The settings' version", document.get("version"), 1) > _VERSION:
            raise LlmlabError(
                "These settings were written by a newer llmlab. Upgrade to read them."
            )
        for key in document.keys() - set(_KEYS):
            raise unknown("settings key", key, _KEYS)
        n_blocks = whole_number("The settings' blocks", document.get("blocks"), 1, MOST_BLOCKS)

        def by_unit(name: str, spec: object, parse: Callable[[object], V]) -> list[V]:
            values = assign(_object(name, spec), n_blocks, parse)
            for unit in all_units(n_blocks):
                if unit not in values:
                    raise LlmlabError(
                        f"The settings' {name} has nothing for unit {unit!r}. Add it."
                    )
            return [values[unit] for unit in all_units(n_blocks)]

        simulated = [
            SimulatedDevice(
                name, _object(name, info).get("memory", ""), lacks=info.get("lacks", ())
            )
            for name, info in _object("simulated", document.get("simulated", {})).items()
        ]
        places = _object("placement", document.get("placement"))
        parts = {selector: places.pop(selector) for selector in list(places) if "." in selector}
        devices = by_unit("placement", places, lambda d: parse_device(d, simulated))
        mixtures = select(document["experts"], n_blocks) if "experts" in document else []
        experts = {block: None for block in mixtures if isinstance(block, int)}
        placement = updated_placement(Placement(devices, experts=experts), parts, simulated)
        dtypes = by_unit("dtypes", document.get("dtypes"), parse_dtype)
        choices = {check_op(op): c for op, c in _object("kernels", document.get("kernels")).items()}
        kernels = {
            op: UnitMap(by_unit(op, choices.get(op, {"*": "auto"}), str)) for op in KERNEL_OPS
        }
        if document["version"] == 1:
            unnamed = KERNEL_OPS.keys() - _FIRST_OPS - choices.keys()
            kernels |= dict.fromkeys(unnamed, _implied_by_version_1(kernels))
        formats = by_unit("formats", document.get("formats", {"*": []}), parse_rules)
        caches = by_unit("caches", document.get("caches", {"*": None}), parse_cache_format)
        return Settings(
            *(placement, UnitMap(map(dtype_name, dtypes)), MappingProxyType(kernels)),
            formats=UnitMap(formats),
            caches=UnitMap(caches),
        )

    @cached_property
    def _choices(self) -> tuple[object, ...]:
        """What equality goes by. Which blocks have experts is the model's, and no choice."""
        rows: tuple[Mapping[Any, object], ...]
        rows = self.placement, self.placement.parts, self.dtypes, *self.kernels.values()
        rows = *rows, self.formats, self.caches
        simulated = frozenset(map(repr, simulated_of(self.placement)))
        return simulated, *(tuple(row.items()) for row in rows)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Settings) and self._choices == other._choices)

    def __hash__(self) -> int:
        return hash(self._choices)

    def __reduce__(self) -> tuple[Callable[[str], "Settings"], tuple[str]]:
        return Settings.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        chosen = {op: c for op, c in self.kernels.items() if set(c.values()) != {registry.AUTO}}
        rows: dict[str, UnitMap[Any]] = {"formats": self.formats, "caches": self.caches}
        more = "".join(f", {name}={row}" for name, row in rows.items() if any(row.values()))
        return f"Settings(placement={self.placement}, dtypes={self.dtypes}, kernels={chosen}{more})"


def steps_changed(by_step: Iterable[Settings]) -> list[int]:
    """The steps that ran under other settings than the one before."""
    return [step for step, (a, b) in enumerate(pairwise(by_step), 1) if a != b]


def default_settings(n_blocks: int, dtype: torch.dtype, mixtures: Collection[int] = ()) -> Settings:
    """All on the CPU, with automatic kernels. `mixtures` are the blocks that have experts."""
    n_units = n_blocks + 2
    kernels = MappingProxyType(dict.fromkeys(KERNEL_OPS, UnitMap([registry.AUTO] * n_units)))
    placement = Placement([CPU] * n_units, experts=dict.fromkeys(mixtures))
    return Settings(placement, UnitMap([dtype_name(dtype)] * n_units), kernels)


def mixtures_of(spec: Spec) -> list[int]:
    """The blocks that have experts."""
    return [index for index, block in enumerate(spec.blocks) if block.experts]


def _implied_by_version_1(kernels: Mapping[str, UnitMap[str]]) -> UnitMap[str]:
    """The choice for an op that version 1 cannot name: `eager` where most of its own ops have that.

    `use_kernels("eager")` sets every op, and must not cost a dense model its version 1.
    """
    by_unit = zip(*(kernels[op].values() for op in _FIRST_OPS), strict=True)
    mostly_eager = (2 * choices.count("eager") > len(choices) for choices in by_unit)
    return UnitMap("eager" if eager else registry.AUTO for eager in mostly_eager)


def _set(values: UnitMap[V], selector: Selector, value: V) -> UnitMap[V]:
    return UnitMap({**values, **dict.fromkeys(select(selector, len(values) - 2), value)}.values())


def _object(name: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise LlmlabError(f"The settings' {name} must be a JSON object, not {value!r:.80}.")
    return value
