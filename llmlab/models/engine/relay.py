"""Runs a pass whose units are in several processes. Neighbouring nodes hand on to each other."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from llmlab.errors import KernelError
from llmlab.models.forward.state import State
from llmlab.models.program.events import Batch, Observer
from llmlab.models.program.program import Program
from llmlab.nodes.link import Link, relay
from llmlab.nodes.travel import recall
from llmlab.placement.units import Unit

# It runs on a node, and takes a leg's units, input, states, observer, and what starts the observer.
Remote = Callable[..., Tensor]
_Handed = tuple[Tensor | None, Any]  # the residual stream, and the observer's baton


class Leg(NamedTuple):
    """Consecutive units in one process."""

    node: str  # "" is the notebook
    units: list[Unit]


class _Result(NamedTuple):
    state_bytes: dict[Unit, int]
    report: Any = None
    baton: Any = None


class Relay(NamedTuple):
    program: Program
    batch: Batch
    states: Mapping[Unit, State]
    observer: Observer | None  # it has begun the pass
    run_here: Callable[[Sequence[Unit], Tensor | None], Tensor]
    prepare: Callable[[Leg], tuple[Link, Remote]]

    def run(self, places: Mapping[Unit, str], x: Tensor | None = None) -> Tensor:
        """`places` has the node of each unit to run, in order."""
        alone = self.observer is not None and self.observer.unit_by_unit
        legs = [Leg(node, list(units)) for node, units in groupby(places, places.__getitem__)]
        if alone:
            legs = [Leg(node, [unit]) for unit, node in places.items()]
        for is_remote, group in groupby(legs, lambda leg: bool(leg.node)):
            stretch = list(group)
            for chain in [stretch] if is_remote and not alone else [[leg] for leg in stretch]:
                x = self._on_nodes(chain, x) if is_remote else self._here(chain[0].units, x)
        assert x is not None
        return x

    def _here(self, units: Sequence[Unit], x: Tensor | None) -> Tensor:
        for state in self._states_of(units).values():
            recall(state)
        return self.run_here(units, x)

    def _on_nodes(self, legs: Sequence[Leg], x: Tensor | None) -> Tensor | None:
        observer, errands = self.observer, []
        for leg in legs:
            link, remote = self.prepare(leg)
            deputy = observer and observer.deputy(leg.units)
            about = remote, self.program, self.batch, leg.units, self._states_of(leg.units), deputy
            errands.append((link, _run_leg, about))
        handed: _Handed = x, observer and observer.baton()
        travelling = 0.0
        try:
            results, since = relay(errands, handed), time.perf_counter()
            for (result, handed), seconds in results:  # noqa: B007 (the last is the output)
                travelling += time.perf_counter() - since - seconds
                self._absorb(result)
                since = time.perf_counter()
        except KernelError as error:
            if result := vars(error).pop("_result", None):
                self._absorb(result)
            raise
        self._time_hops(legs, max(travelling, 0.0))
        return handed[0]

    def _absorb(self, result: _Result) -> None:
        for unit, n_bytes in result.state_bytes.items():
            self.states[unit].bytes_away = n_bytes
        if self.observer is not None:
            self.observer.resume(result.baton)
            self.observer.absorb(result.report)

    def _time_hops(self, legs: Sequence[Leg], seconds: float) -> None:
        """Nodes share no clock, so each hop of a round trip gets an equal share of its time.

        It counts for the unit that receives, or for the head if that sends its logits back.
        """
        order = list(self.program.units)
        after = order[min(order.index(legs[-1].units[-1]) + 1, len(order) - 1)]
        for unit in [*(leg.units[0] for leg in legs), after] if self.observer else ():
            assert self.observer is not None
            self.observer.crossed(unit, seconds / (len(legs) + 1))

    def _states_of(self, units: Iterable[Unit]) -> dict[Unit, State]:
        return {unit: self.states[unit] for unit in units if unit in self.states}


def _run_leg(
    handed: _Handed,
    remote: Remote,
    program: Program,
    batch: Batch,
    units: Sequence[Unit],
    states: Mapping[Unit, State],
    deputy: Observer | None,
) -> tuple[_Result, _Handed]:
    """On a node."""
    x, baton = handed

    def start() -> None:
        if deputy is not None:
            deputy.begin(program, batch)
            deputy.resume(baton)

    def result() -> _Result:
        sizes = {unit: state.nbytes for unit, state in states.items()}
        return _Result(sizes) if deputy is None else _Result(sizes, deputy.report(), deputy.baton())

    try:
        x = remote(units, x, states, deputy, start)
    except KernelError as error:  # a trace keeps all that came before the failing call
        vars(error)["_result"] = result()
        raise
    found = result()
    return found, (x, found.baton)


def arrived(x: Tensor | None, program: Program, unit: Unit) -> Tensor | None:
    """On a node: a unit's input, which came in RAM, on the device of the unit before."""
    if x is None:
        return None
    order = list(program.units)
    before = program.units[order[order.index(unit) - 1]].device
    return before.compute.send(x) if before.is_here else x
