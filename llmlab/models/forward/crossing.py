"""Carries activations between a block and its experts, when those compute on another device."""

import time
from typing import Any

from torch import Tensor

from llmlab.kernels.ops import OPS
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Observer
from llmlab.models.program.program import UnitProgram


class Crossing:
    """For one block's pass. The input and the choice go over once, and the outputs come back."""

    def __init__(self, unit: UnitProgram, observer: Observer | None) -> None:
        self._unit, self._observer = unit, observer
        self._routed = {site.name for site in unit.sites.values() if site.routed}
        self._copies: dict[str, Tensor] = {}  # by the site that they are copies of

    def inputs(self, site: Site, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments of a site's op, with those from the other device copied to its own."""
        if all((name in self._routed) == site.routed for name in site.reads):
            return args
        moved = list(args)
        given = [i for i in OPS[site.op or ""].places("activation") if args[i] is not None]
        for index, name in zip(given, site.reads, strict=True):
            if (name in self._routed) != site.routed:
                if name not in self._copies:
                    self._copies[name] = self._copied(args[index], to_experts=site.routed)
                moved[index] = self._copies[name]
        return tuple(moved)

    def _copied(self, x: Tensor, *, to_experts: bool) -> Tensor:
        ends = self._unit.device.compute, self._unit.experts_device.compute
        origin, target = ends if to_experts else ends[::-1]
        if self._observer is None:
            return target.take(x)
        origin.synchronize()  # or the copy's time would include that of the work before it
        start = time.perf_counter()
        copy = target.take(x)
        self._observer.fetched(self._unit.unit, 0.0, time.perf_counter() - start)
        return copy
