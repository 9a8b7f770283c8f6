"""`llmlab.widgets.KernelGrid`."""

from typing import Any

from llmlab import colours
from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError, UnsupportedError
from llmlab.kernels import registry
from llmlab.kernels.ops import OPS
from llmlab.models.model import Model, choose_kernels
from llmlab.models.program import Program, UnitProgram, ops_of_unit
from llmlab.models.settings import Settings
from llmlab.placement.units import Unit, selector_for
from llmlab.widgets.view import ModelView, clip, module

_DTYPE = "dtype"
_FUSED = "It is fused into attention here. Choose eager attention first"


class KernelGrid(ModelView):
    """The dtype of each unit and the backend that really runs each op. Select cells to change."""

    _esm = module("kernels")
    _by_arguments = {"choose": ("row", "first", "last")}
    _selection: tuple[str, int, int] | None = None
    _known: tuple[object, dict[str, Any]] = None, {}

    def __init__(self, model: Model) -> None:
        super().__init__(model)

    def _state(self) -> dict[str, Any]:
        key = self._hub.program, registry.revision(), self._selection
        if key != self._known[0]:
            self._known = key, self._grid(key[0]) | {"offer": self._offer(key[0])}
        return self._known[1]

    def _grid(self, program: Program) -> dict[str, Any]:
        spec, settings = self._hub.model._engine.spec, program.settings
        has = {unit: ops_of_unit(spec, unit) for unit in program.units}
        rows = {_DTYPE: [(dtype, "chosen") for dtype in settings.dtypes.values()]}
        for op in OPS:
            if any(op in ops for ops in has.values()):
                rows[op] = [_cell(settings, u, op, op in has[n]) for n, u in program.units.items()]
        fills = colours.tints(DTYPES) | colours.tints(registry.backends())
        kinds = list(dict.fromkeys(cell for cells in rows.values() for cell in cells))
        return {
            "units": list(map(str, program.units)),
            "kinds": [{"text": clip(t, 60), "how": how, "fill": fills.get(t)} for t, how in kinds],
            "rows": [{"name": n, "cells": list(map(kinds.index, c))} for n, c in rows.items()],
        }

    def _offer(self, program: Program) -> dict[str, Any] | None:
        if self._selection is None:
            return None
        row, first, last = self._selection
        units, settings = self._units(row, first, last), program.settings
        now = settings.dtypes if row == _DTYPE else settings.kernels[row]
        names = list(DTYPES) if row == _DTYPE else [registry.AUTO, *registry.backends(row)]
        bindings = [program.units[unit].bindings.get(row) for unit in units]
        passed_over = dict.fromkeys(why for b in bindings if b for why in b.passed_over)
        return {
            "selection": [row, first, last],
            "blocks": selector_for(units),
            "choices": [
                {
                    "name": name,
                    "current": {now[unit] for unit in units} == {name},
                    "refusal": clip(self._refusal(program, row, units, name), 400),
                }
                for name in names * bool(units)
            ],
            "note": clip(f"auto passed over: {'; '.join(passed_over)}" * bool(passed_over)),
        }

    def _units(self, row: str, first: int, last: int) -> list[Unit]:
        spec, units = self._hub.model._engine.spec, list(self._hub.model.placement)
        return [u for u in units[first : last + 1] if row == _DTYPE or row in ops_of_unit(spec, u)]

    def _changed(self, now: Settings, row: str, units: list[Unit], name: str) -> Settings:
        if row == _DTYPE:
            return now.with_dtype(name, selector_for(units))
        return choose_kernels(now, self._hub.model._engine.spec, name, row, selector_for(units))

    def _refusal(self, program: Program, row: str, units: list[Unit], name: str) -> str:
        runs = any(row in program.units[unit].bindings for unit in units)
        if row == "softmax" and name != registry.AUTO and not runs:
            return _FUSED
        try:
            Program(self._hub.model._engine.spec, self._changed(program.settings, row, units, name))
        except UnsupportedError as error:
            return (error.reason or str(error)).removeprefix(f"{name} ")
        except LlmlabError as error:
            return str(error)
        return ""

    def _on_select(self, row: str | None, first: int = 0, last: int = 0) -> None:
        self._selection = None if row is None else (row, first, last)

    def _on_choose(self, row: str, first: int, last: int, name: str) -> None:
        units = self._units(row, first, last)
        self._hub.model._engine.change(lambda now: self._changed(now, row, units, name))

    def _still(self) -> str:
        return self._hub.model._repr_html_()


def _cell(settings: Settings, unit: UnitProgram, op: str, has: bool) -> tuple[str, str]:
    """What to write in a cell, and how it came about."""
    if op in unit.bindings:
        automatic = settings.kernels[op][unit.unit] == registry.AUTO
        return unit.bindings[op].kernel.backend, "auto" if automatic else "chosen"
    if not has:
        return "", "absent"
    return "fused into attention" if op == "softmax" else "no transfer", "idle"
