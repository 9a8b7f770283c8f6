"""`llmlab.widgets.KernelGrid`."""

from collections.abc import Collection, Mapping
from typing import Any

from llmlab import colours
from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError, UnsupportedError
from llmlab.kernels import registry
from llmlab.kernels.ops import OPS
from llmlab.models.choices import choose_kernels
from llmlab.models.model import Model
from llmlab.models.program import Program, UnitProgram, kernel_refusal, ops_of_unit, unrunnable
from llmlab.models.settings import Settings
from llmlab.models.spec import Spec
from llmlab.models.tables import waiting
from llmlab.placement.units import Unit, selector_for
from llmlab.widgets.view import ModelView, clip, module

_DTYPE = "dtype"
_FUSED = "It is fused into attention here. Choose eager attention first"

Place = tuple[str, Unit]  # an op in a unit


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
        return self._hub.model._engine.spec

    def _state(self) -> dict[str, Any]:
        key = (program := self._hub.program), registry.revision(), self._selection
        if key != self._known[0]:
            # A kernel in use can be registered again, as one that cannot run where it is.
            broken = unrunnable(self._spec, program.settings)
            self._known = key, self._grid(program, broken) | {"offer": self._offer(program, broken)}
        return self._known[1]

    def _grid(self, program: Program, broken: Mapping[Place, str]) -> dict[str, Any]:
        settings, units = program.settings, program.units.values()
        has = {unit: ops_of_unit(self._spec, unit) for unit in program.units}
        rows = {_DTYPE: [(dtype, "chosen", "") for dtype in settings.dtypes.values()]}
        for op in OPS:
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
            "problem": clip(f"Cannot run {_places(broken)}: {reasons}." * bool(broken), 600),
        }

    def _offer(self, program: Program, broken: Collection[Place]) -> dict[str, Any] | None:
        if self._selection is None:
            return None
        row, first, last = self._selection
        units, settings = self._units(row, first, last), program.settings
        now = settings.dtypes if row == _DTYPE else settings.kernels[row]
        names = list(DTYPES) if row == _DTYPE else [registry.AUTO, *registry.backends(row)]
        bindings = [program.units[unit].bindings.get(row) for unit in units]
        passed_over = dict.fromkeys(why for b in bindings if b for why in b.passed_over)
        notes = [f"auto passed over: {'; '.join(passed_over)}."] * bool(passed_over)
        if others := _elsewhere(broken, row, units):
            notes.append(f"A choice here also gives {_places(others)} to auto, if it cannot run.")
        return {
            "selection": [row, first, last],
            "blocks": selector_for(units),
            "choices": [
                {
                    "name": name,
                    "current": {now[unit] for unit in units} == {name},
                    "refusal": clip(self._refusal(program, broken, row, units, name), 400),
                }
                for name in names * bool(units)
            ],
            "note": clip(" ".join(notes)),
        }

    def _units(self, row: str, first: int, last: int) -> list[Unit]:
        units = list(self._hub.model.placement)[first : last + 1]
        return [unit for unit in units if row == _DTYPE or row in ops_of_unit(self._spec, unit)]

    def _changed(
        self, now: Settings, broken: Collection[Place], row: str, units: list[Unit], name: str
    ) -> Settings:
        """Settings change all or nothing, so what is `broken` elsewhere has to go as well."""
        if row == _DTYPE:
            changed = now.with_dtype(name, selector_for(units))
        else:
            changed = choose_kernels(now, self._spec, name, row, selector_for(units))
            for unit in units:  # also where the op does not run yet, as a copy with no boundary
                if why := kernel_refusal(self._spec, changed, unit, row):
                    raise UnsupportedError(f"Cannot run {row} in {unit}: {why}.", row, why)
        others = _elsewhere(broken, row, units)
        still = unrunnable(self._spec, changed) if others else {}
        return _automatic(changed, [place for place in others if place in still])

    def _refusal(
        self, program: Program, broken: Collection[Place], row: str, units: list[Unit], name: str
    ) -> str:
        runs = any(row in program.units[unit].bindings for unit in units)
        if row == "softmax" and name != registry.AUTO and not runs:
            return _FUSED
        try:
            Program(self._spec, self._changed(program.settings, broken, row, units, name))
        except UnsupportedError as error:
            return (error.reason or str(error)).removeprefix(f"{name} ")
        except LlmlabError as error:
            return str(error)
        return ""

    def _on_select(self, row: str | None, first: int = 0, last: int = 0) -> None:
        self._selection = None if row is None else (row, first, last)

    def _on_choose(self, row: str, first: int, last: int, name: str) -> None:
        units = self._units(row, first, last)
        self._hub.model._engine.change(
            lambda now: self._changed(now, unrunnable(self._spec, now), row, units, name)
        )

    def _on_mend(self) -> None:
        self._hub.model._engine.change(lambda now: _automatic(now, unrunnable(self._spec, now)))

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


def _elsewhere(places: Collection[Place], row: str, units: list[Unit]) -> list[Place]:
    """Those that a choice in this selection does not settle."""
    return [(op, unit) for op, unit in places if unit not in units or row not in (op, _DTYPE)]


def _automatic(settings: Settings, places: Collection[Place]) -> Settings:
    for op, units in _by_op(places).items():
        settings = settings.with_kernels(registry.AUTO, op=op, blocks=selector_for(units))
    return settings


def _places(places: Collection[Place]) -> str:
    """`add in 0-3 and rope in 2`."""
    return " and ".join(f"{op} in {selector_for(units)}" for op, units in _by_op(places).items())


def _by_op(places: Collection[Place]) -> dict[str, list[Unit]]:
    return {op: [unit for each, unit in places if each == op] for op in dict(iter(places))}
