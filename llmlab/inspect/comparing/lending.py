"""A model with one tensor of its reference's, for `blame_by("tensor")`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from llmlab.inspect.comparing.routing import Steered
from llmlab.models.architecture.param import Param
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.weights.residency import Key
from llmlab.models.weights.store import WeightStore
from llmlab.nodes.link import Link
from llmlab.placement.units import Unit


class Borrowing(Steered):
    """It runs one unit, whose `lent` parameters, by role, are as the lender's `unit` has them."""

    def __init__(
        self, source: Steered, lender: Snapshot, unit: UnitProgram, roles: Iterable[str]
    ) -> None:
        vars(self).update(vars(source))
        self._lender, self._lending_unit = lender, unit
        self._lent = {role: lender.store.held(unit)[role] for role in roles}
        self.store = _Store(source.store, self._lent)

    def sent(self, link: Link, program: Program, units: Sequence[Unit]) -> Self:
        own = super().sent(link, program, units)
        own._lender = self._lender.sent(link, program, units)
        return own

    def weight(self, key: Key) -> Tensor:
        is_lent = key.param in self._lent.values()
        return self._lender.weight(key) if is_lent else super().weight(key)

    def experts(self, key: Key, numbers: Iterable[int]) -> Tensor:
        is_lent = key.param in self._lent.values()
        return self._lender.experts(key, numbers) if is_lent else super().experts(key, numbers)

    def rows(self, role: str, ids: Tensor, unit: UnitProgram | None = None) -> Tensor:
        if role in self._lent:
            return self._lender.rows(role, ids, self._lending_unit)
        return super().rows(role, ids, unit)


class _Store(WeightStore):
    def __init__(self, store: WeightStore, lent: Mapping[str, Param]) -> None:
        vars(self).update(vars(store))
        self._store, self._lent = store, lent

    def _portable_(self) -> tuple[Any, ...]:
        return _Store, (self._store, self._lent)

    def held(self, unit: UnitProgram) -> Mapping[str, Param]:
        return {**super().held(unit), **self._lent}
