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
from llmlab.widgets.kernel_choices import DTYPE, Choices, Place, place_words
from llmlab.widgets.view import ModelView, clip, module

_FUSED = "It is fused into attention here. Choose eager attention first"


class KernelGrid(ModelView):
    """The dtype of each unit and the backend that really runs each op. Select cells to change."""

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
        key = (program := self._hub.program), registry.revision(), self._selection
        if key != self._known[0]:
            choices = Choices(self._spec, program.settings)
            grid = self._grid(program, choices.broken)
            self._known = key, grid | {"offer": self._offer(program, choices)}
        return self._known[1]

    def _grid(self, program: Program, broken: Mapping[Place, str]) -> dict[str, Any]:
        settings, units = program.settings, program.units.values()
        has = {unit: ops_of_unit(self._spec, unit) for unit in program.units}
        rows = {DTYPE: [(dtype, "chosen", "") for dtype in settings.dtypes.values()]}
        for op in KERNEL_OPS:
            if any(op in ops for ops in has.values()):
                rows[op] = [_cell(settings, u, op, op in has[u.unit], broken) for u in units]
        fills = colours.tints([*DTYPES, *registry.backends()])
        kinds = list(dict.fromkeys(cell for cells in rows.values() for cell in cells))
        reasons = "; ".join(dict.fromkeys(broken.values()))
        return {
            "units": list(map(str, program.units)),
            "kinds": [
                {"text": clip(text, 60), "how": how, "note": note, "fill": fills.get(text)}
                for text, how, note in kinds
            ],
            "rows": [{"name": n, "cells": list(map(kinds.index, c))} for n, c in rows.items()],
            "problem": clip(f"Cannot run {place_words(broken)}: {reasons}." * bool(broken), 600),
        }

    def _offer(self, program: Program, choices: Choices) -> dict[str, Any] | None:
        if self._selection is None:
            return None
        row, first, last = self._selection
        units, settings = self._units(row, first, last), program.settings
        now = settings.dtypes if row == DTYPE else settings.kernels[row]
        names = list(DTYPES) if row == DTYPE else [registry.AUTO, *registry.backends(row)]
        bindings = [program.units[unit].bindings.get(row) for unit in units]
        passed_over = dict.fromkeys(why for b in bindings if b for why in b.passed_over)
        notes = [f"auto passed over: {'; '.join(passed_over)}."] * bool(passed_over)
        if others := choices.broken_elsewhere(row, units):
            notes.append(f"A choice here also sets {place_words(others)} to auto.")
        return {
            "selection": [row, first, last],
            "blocks": selector_for(units),
            "choices": [
                {
                    "name": name,
                    "current": {now[unit] for unit in units} == {name},
                    "refusal": clip(self._refusal(program, choices, row, units, name), 400),
                }
                for name in names * bool(units)
            ],
            "note": clip(" ".join(notes)),
        }

    def _units(self, row: str, first: int, last: int) -> list[Unit]:
        units = list(self._hub.model.placement)[first : last + 1]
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
        engine.change(lambda now: Choices(self._spec, now).choose(row, units, name))

    def _on_mend(self) -> None:
        engine_of(self._hub.model).change(lambda now: Choices(self._spec, now).mend())

    def _still(self) -> str:
        return self._hub.model._repr_html_()


def _cell(
    settings: Settings, unit: UnitProgram, op: str, has: bool, broken: Collection[Place]
) -> tuple[str, str, str]:
    """What to write in a cell, how it came about, and a note on that."""
    choice = settings.kernels[op][unit.unit]
    if (op, unit.unit) in broken:
        return choice, "broken", "cannot run"
    if op in unit.bindings:
        backend = unit.bindings[op].kernel.backend
        return (backend, "auto", "auto") if choice == registry.AUTO else (backend, "chosen", "")
    if not has:
        return "", "absent", ""
    why_idle = "fused into attention" if op == "softmax" else "no transfer"
    return (choice, "waiting", why_idle) if waiting(settings, unit, op) else (why_idle, "idle", "")
