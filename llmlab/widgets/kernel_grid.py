"""`llmlab.widgets.KernelGrid`."""

from collections.abc import Collection, Mapping
from typing import Any

from llmlab import colours
from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError, UnsupportedError
from llmlab.kernels import registry
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.architecture.spec import Spec
from llmlab.models.model import Model, engine_of
from llmlab.models.program.program import Program, UnitProgram, ops_of_unit
from llmlab.models.program.settings import Settings
from llmlab.models.program.tables import waiting
from llmlab.placement.units import Unit, selector_for
from llmlab.widgets.format_rows import (
    ABSENT,
    CACHE,
    FORMAT_CHOICES,
    WEIGHTS,
    Cell,
    FormatRows,
    chosen_formats,
    tint,
)
from llmlab.widgets.kernel_choices import DTYPE, Choices, Place, place_words
from llmlab.widgets.view import ModelView, clip, module

_FUSED = "It is fused into attention here. Choose eager attention first"
_NONE_HAS = {WEIGHTS: "a matrix to pack", CACHE: "a KV cache"}
_NOT_ROUNDED = "int8 rounds its input only for weights in one of GGUF's formats, such as q8_0"
Rows = dict[str, list[Cell]]  # by name, with a cell for each unit


class KernelGrid(ModelView):
    """Each unit's dtype and formats, and the backend that runs each op. Select cells to change."""

    _esm = module("kernels")
    _by_arguments = {"choose": ("row", "first", "last")}
    _selection: tuple[str, int, int] | None = None
    _known: tuple[object, dict[str, Any]] = None, {}

    def __init__(self, model: Model) -> None:
        super().__init__(model)

    @property
    def _spec(self) -> Spec:
        return engine_of(self._hub.model).spec

    def _state(self) -> dict[str, Any]:
        program, engine = self._hub.program, engine_of(self._hub.model)
        # A weight that has been set is no longer in the checkpoint's format.
        key = program, registry.revision(), self._selection, set(engine.store.overlay)
        if key != self._known[0]:
            choices, formats = Choices(self._spec, program.settings), FormatRows(engine, program)
            rows = self._rows(program, formats, choices.broken)
            offer = self._offer(program, choices, formats, rows)
            grid = self._grid(program, rows, choices.broken)
            self._known = key, grid | {"offer": offer, "warning": clip(formats.warning(), 600)}
        return self._known[1]

    def _rows(self, program: Program, formats: FormatRows, broken: Collection[Place]) -> Rows:
        settings, units = program.settings, program.units.values()
        has = {unit: ops_of_unit(self._spec, unit) for unit in program.units}
        rows = {DTYPE: [Cell(dtype, "chosen") for dtype in settings.dtypes.values()]}
        rows |= formats.cells()
        for op in KERNEL_OPS:
            if any(op in ops for ops in has.values()):
                rows[op] = [
                    _cell(settings, formats, u, op, op in has[u.unit], broken) for u in units
                ]
        return rows

    def _grid(self, program: Program, rows: Rows, broken: Mapping[Place, str]) -> dict[str, Any]:
        fills = colours.tints([*DTYPES, *registry.backends()])
        kinds = list(dict.fromkeys(cell for cells in rows.values() for cell in cells))
        reasons = "; ".join(dict.fromkeys(broken.values()))
        return {
            "units": list(map(str, program.units)),
            "kinds": [
                {
                    "text": clip(cell.text, 60),
                    "how": cell.how,
                    "note": cell.note,
                    "detail": clip(cell.detail, 600),
                    "fill": tint(cell.format) if cell.format else fills.get(cell.text),
                }
                for cell in kinds
            ],
            "rows": [{"name": n, "cells": list(map(kinds.index, c))} for n, c in rows.items()],
            "problem": clip(f"Cannot run {place_words(broken)}: {reasons}." * bool(broken), 600),
        }

    def _offer(
        self, program: Program, choices: Choices, formats: FormatRows, rows: Rows
    ) -> dict[str, Any] | None:
        if self._selection is None:
            return None
        row, first, last = self._selection
        units, settings = self._units(row, first, last), program.settings
        now = {DTYPE: settings.dtypes, **chosen_formats(settings), **settings.kernels}[row]
        fixed = {DTYPE: list(DTYPES), **FORMAT_CHOICES}
        names = fixed.get(row) or [registry.AUTO, *registry.backends(row)]
        bindings = [program.units[unit].bindings.get(row) for unit in units]
        passed_over = dict.fromkeys(why for b in bindings if b for why in b.passed_over)
        notes = [f"auto passed over: {'; '.join(passed_over)}."] * bool(passed_over)
        notes += _details(dict(zip(program.units, rows.get(row, ()), strict=False)), units)
        if others := choices.broken_elsewhere(row, units):
            notes.append(f"A choice here also sets {place_words(others)} to auto.")
        return {
            "selection": [row, first, last],
            "blocks": "all units" if len(units) == len(program.units) else selector_for(units),
            "choices": [
                {
                    "name": name,
                    "current": {now[unit] for unit in units} == {name},
                    "refusal": clip(
                        formats.refusal(row, units, name)
                        or self._refusal(program, choices, row, units, name),
                        400,
                    ),
                }
                for name in names * bool(units)
            ],
            "note": clip(" ".join(notes), 600),
            "absent": f"No unit in this selection has {_NONE_HAS.get(row, f'the op {row}')}.",
        }

    def _units(self, row: str, first: int, last: int) -> list[Unit]:
        units = list(self._hub.model.placement)[first : last + 1]
        if row in FORMAT_CHOICES:
            program = self._hub.program
            cells = FormatRows(engine_of(self._hub.model), program).cells().get(row, [])
            return [u for u, c in zip(units, cells[first:], strict=False) if c != ABSENT]
        return [unit for unit in units if row == DTYPE or row in ops_of_unit(self._spec, unit)]

    def _refusal(
        self, program: Program, choices: Choices, row: str, units: list[Unit], name: str
    ) -> str:
        runs = any(row in program.units[unit].bindings for unit in units)
        if row == "softmax" and name != registry.AUTO and not runs:
            return _FUSED
        try:
            Program(self._spec, choices.choose(row, units, name))
        except UnsupportedError as error:
            return (error.reason or str(error)).removeprefix(f"{name} ")
        except LlmlabError as error:
            return str(error)
        return ""

    def _on_select(self, row: str | None, first: int = 0, last: int = 0) -> None:
        self._selection = None if row is None else (row, first, last)

    def _on_choose(self, row: str, first: int, last: int, name: str) -> None:
        units = self._units(row, first, last)
        engine = engine_of(self._hub.model)
        if why := FormatRows(engine, self._hub.program).refusal(row, units, name):
            raise LlmlabError(f"{name} {why}.")
        engine.change(lambda now: Choices(self._spec, now).choose(row, units, name))

    def _on_mend(self) -> None:
        engine_of(self._hub.model).change(lambda now: Choices(self._spec, now).mend())

    def _still(self) -> str:
        return self._hub.model._repr_html_()


def _details(cells: Mapping[Unit, Cell], units: list[Unit]) -> list[str]:
    """What hovering over those units tells, for those who use the keyboard."""
    return [
        f"In {selector_for(u for u in units if cells[u].detail == detail)}, {detail}."
        for detail in dict.fromkeys(cells[unit].detail for unit in units)
        if detail
    ]


def _cell(
    settings: Settings,
    formats: FormatRows,
    unit: UnitProgram,
    op: str,
    has: bool,
    broken: Collection[Place],
) -> Cell:
    choice = settings.kernels[op][unit.unit]
    if (op, unit.unit) in broken:
        return Cell(choice, "broken", "cannot run")
    if op in unit.bindings:
        kernel = unit.bindings[op].kernel
        if choice == registry.AUTO:
            return Cell(kernel.backend, "auto", "auto")
        if kernel.rounds and not formats.rounds_input(unit, op):
            return Cell(kernel.backend, "chosen", "as numba", _NOT_ROUNDED)
        return Cell(kernel.backend, "chosen")
    if not has:
        return ABSENT
    why_idle = "fused into attention" if op == "softmax" else "no transfer"
    return (
        Cell(choice, "waiting", why_idle) if waiting(settings, unit, op) else Cell(why_idle, "idle")
    )
