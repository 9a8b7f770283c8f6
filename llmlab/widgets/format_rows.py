"""The kernel grid's two rows of formats: the weights', and the KV cache's."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError
from llmlab.kernels.formats import PACKABLE
from llmlab.kernels.formats.blocks import Blocks
from llmlab.models.architecture.param import Param
from llmlab.models.checkpoint.matching import some
from llmlab.models.engine.engine import Engine
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.program.quantising import CACHE_FORMATS, Rules
from llmlab.models.program.settings import Settings
from llmlab.models.weights import packing
from llmlab.placement.units import Unit, selector_for

WEIGHTS, CACHE = "weights", "KV cache"
CHECKPOINT, AS_DTYPE = "checkpoint", "as dtype"  # the choices that stand for `None`
FORMAT_CHOICES = {WEIGHTS: [CHECKPOINT, *PACKABLE], CACHE: [AS_DTYPE, *DTYPES, *CACHE_FORMATS]}
_UNPACKED = "not packed"


class Cell(NamedTuple):
    text: str
    how: str  # "chosen", "auto", "mixed", "waiting", "idle", "broken" or "absent"
    note: str = ""  # follows the text, if there is room
    detail: str = ""  # on hover, and under the choices
    format: str = ""  # the packed format that gives it its colour


ABSENT = Cell("", "absent")


class FormatRows:
    """What each unit holds, which may differ from what the settings ask for."""

    def __init__(self, engine: Engine, program: Program) -> None:
        self._engine, self._units = engine, program.units
        self._matrices = {
            name: packing.quantisable(engine.store.held(unit), unit.outline)
            for name, unit in program.units.items()
        }

    def cells(self) -> dict[str, list[Cell]]:
        """A row that no unit has is left out."""
        units = self._units.values()
        rows = {WEIGHTS: list(map(self._weights, units)), CACHE: list(map(_cache, units))}
        return {name: cells for name, cells in rows.items() if set(cells) != {ABSENT}}

    def refusal(self, row: str, units: list[Unit], name: str) -> str:
        """Why `model.quantize` would refuse this choice, if it would."""
        if row != WEIGHTS or name == CHECKPOINT:
            return ""
        spec, params = self._engine.spec, self._engine.store.params
        try:
            packing.check_choice(spec, params, name, selector_for(units), "*")
        except LlmlabError:
            widths = {p.shape[-1] for unit in units for p in self._matrices[unit].values()}
            found = ", ".join(map(str, sorted(widths)))
            return f"needs rows of a multiple of {PACKABLE[name].block} values, not of {found}"
        return ""

    def warning(self) -> str:
        """About the matrices that do not fit the format that was asked for."""
        left: dict[str, dict[str, list[Unit]]] = {}  # by format, then by matrix
        for unit, matrices in self._matrices.items():
            for role, param in matrices.items():
                asked = packing.asked_for(role, param, self._units[unit].formats)
                if asked and not packing.fits(param, asked):
                    matrix = f"{_short_name(param)} (rows of {param.shape[-1]:,})"
                    left.setdefault(asked, {}).setdefault(matrix, []).append(unit)
        return " ".join(
            f"{format} needs rows of a multiple of {PACKABLE[format].block} values, so these keep "
            "the checkpoint's format: "
            f"{some((f'{name} in {selector_for(units)}' for name, units in names.items()), 3)}."
            for format, names in left.items()
        )

    def rounds_input(self, unit: UnitProgram, op: str) -> bool:
        """Whether the op has a weight whose input `int8` rounds."""
        nodes = (node for node in unit.outline.nodes.values() if node.site.op == op)
        held = self._engine.store.held(unit)
        params = (held.get(role) for node in nodes for role in node.weights.values())
        return any(param and isinstance(param.format, Blocks) for param in params)

    def _weights(self, unit: UnitProgram) -> Cell:
        if not (matrices := self._matrices[unit.unit].values()):
            return ABSENT
        sizes = Counter[str]()
        for param in matrices:
            sizes[_format_name(param)] += param.numel
        if not (packed := [name for name, _ in sizes.most_common() if name != _UNPACKED]):
            return Cell(_UNPACKED, "idle")
        main, as_stored = packed[0], all(param.format == param.kept_format for param in matrices)
        note = CHECKPOINT * as_stored
        if len(sizes) == 1:
            return Cell(main, "auto" if as_stored else "chosen", note, format=main)
        detail = "; ".join(
            f"{name}: {_names(p for p in matrices if _format_name(p) == name)}" for name in sizes
        )
        return Cell(f"mixed {main}", "mixed", note, detail, main)


def with_choice(settings: Settings, row: str, units: list[Unit], name: str) -> Settings:
    if row == WEIGHTS:
        return settings.with_format(None if name == CHECKPOINT else name, selector_for(units))
    return settings.with_cache(None if name == AS_DTYPE else name, selector_for(units))


def chosen_formats(settings: Settings) -> dict[str, dict[Unit, str]]:
    """Each row's choice in each unit, as the grid names it."""
    return {
        WEIGHTS: {unit: _rules_words(rules) for unit, rules in settings.formats.items()},
        CACHE: {unit: name or AS_DTYPE for unit, name in settings.caches.items()},
    }


def tint(format: str) -> str:
    """One see-through hue for all formats. The fewer the bits, the stronger it is."""
    bits = int(next(filter(str.isdigit, format), "8"))
    return f"#B0308C{48 + 18 * max(8 - bits, 0):02X}"


def _cache(unit: UnitProgram) -> Cell:
    if not unit.outline.cache:
        return ABSENT
    if (name := unit.cache_format) is None:
        return Cell(AS_DTYPE, "idle")
    return Cell(name, "chosen", format=name * (name in CACHE_FORMATS))


def _rules_words(rules: Rules) -> str:
    """`q4_0, then q8_0 for *.down_proj.*`."""
    words = ((name or CHECKPOINT) + f" for {glob}" * (glob != "*") for glob, name in rules)
    return ", then ".join(words) or CHECKPOINT


def _format_name(param: Param) -> str:
    return param.format.name if param.format else _UNPACKED


def _names(params: Iterable[Param]) -> str:
    return ", ".join(dict.fromkeys(map(_short_name, params)))


def _short_name(param: Param) -> str:
    """Without its block's number, so that alike blocks make one band: `mlp.down_proj`."""
    return re.sub(r"^(.*?\.)??\d+\.", "", param.name).removesuffix(".weight")
