"""Gives the reference the run's choice of experts, and keeps count of what was chosen.

Near a tie, rounding decides which expert a token goes to, and from there on two right runs have
little in common. So a choice is first judged on the run's own router logits. If it is right, the
reference takes it too. If it is wrong, or comes after a fault, the reference chooses for itself,
so that the KL shows the harm.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from llmlab.inspect.comparing.window import Window
from llmlab.inspect.judging.errors import other_experts
from llmlab.models.architecture.sites import Site
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch
from llmlab.models.program.hooks import Hook
from llmlab.models.program.program import Program, UnitProgram
from llmlab.nodes.link import Link
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit


@dataclass(frozen=True)
class Choices:
    """Those of one block, over a window of passes."""

    past: int  # tokens before the window
    chosen: Tensor  # [batch, tokens, k]
    trusted: Tensor  # [batch, tokens]: the choice is right, and no fault led up to it

    def imposed_on(self, own: Tensor, batch: Batch) -> Tensor:
        """Another run's choices for one pass, with the trusted ones of this run in their place."""
        tokens = slice(batch.past - self.past, batch.past - self.past + own.shape[1])
        chosen = self.chosen[:, tokens]
        if chosen.shape != own.shape:  # the configs differ in k
            return own
        # The same experts are put in the same order, so that the routed sites line up.
        taken = self.trusted[:, tokens] | (other_experts(chosen, own) == 0)
        return chosen.where(taken[..., None], own)


class Routing:
    """Every choice of a run. Padding is left out of the counts."""

    def __init__(self) -> None:
        self.choices = 0  # one for each token and block
        self.flips = 0  # trusted ones that the reference would have made otherwise
        self.unused: dict[Unit, set[int]] = {}  # the experts that no token went to
        self.n_experts = 0  # in all the blocks
        self._by_step: dict[Unit, dict[int, Choices]] = defaultdict(dict)

    def add(self, unit: UnitProgram, window: Window, choices: Choices) -> None:
        self._by_step[unit.unit] |= {batch.step: choices for batch in window.batches}
        if unit.unit not in self.unused:
            n_experts = unit.site_holding("router logits").width
            self.unused[unit.unit] = set(range(n_experts))
            self.n_experts += n_experts
        used = counted(choices.chosen, window.merged())
        self.unused[unit.unit].difference_update(used.unique().long().tolist())
        self.choices += len(used)

    def absorb(self, later: "Routing") -> None:
        """Take in a window of one unit that was judged on another machine."""
        self.choices, self.flips = self.choices + later.choices, self.flips + later.flips
        for unit, unused in later.unused.items():
            self.n_experts += later.n_experts * (unit not in self.unused)
            self.unused[unit] = self.unused.get(unit, unused) & unused
            self._by_step[unit] |= later._by_step[unit]

    def within(self, units: Sequence[Unit]) -> "Routing":
        """Enough to impose the choices of these units."""
        part = Routing()
        part._by_step |= {unit: self._by_step[unit] for unit in units if unit in self._by_step}
        return part

    def count_flips(self, window: Window, choices: Choices, theirs: Tensor) -> Tensor:
        """`theirs` are the reference's own choices. Gives the tokens at which the two runs part."""
        differ = other_experts(choices.chosen, theirs) > 0
        self.flips += int(counted(differ & choices.trusted, window.merged()).sum())
        return differ & ~choices.trusted

    def imposed_on(self, own: Tensor, unit: Unit, batch: Batch) -> Tensor:
        return self._by_step[unit][batch.step].imposed_on(own, batch)

    def experts_at(self, unit: Unit, row: int, token: int) -> list[int]:
        """In the order of the routed sites' second axis. `token` counts from the row's start."""
        choices = next(c for c in reversed(self._by_step[unit].values()) if c.past <= token)
        return [int(expert) for expert in choices.chosen[row, token - choices.past]]


class Steered(Snapshot):
    """A snapshot whose runs take the trusted choices of another run, on the same tokens."""

    def __init__(self, source: Snapshot, routing: Routing) -> None:
        vars(self).update(vars(source))
        self._routing = routing

    def sent(self, link: Link, program: Program, units: Sequence[Unit]) -> Self:
        own = super().sent(link, program, units)
        own._routing = self._routing.within(units)
        return own

    def run_here(self, program: Program, units: Sequence[Unit], batch: Batch, *args: Any) -> Tensor:
        def impose(own: Tensor, site: str) -> Tensor:
            unit = program.units[program.sites[site].unit]
            chosen = self._routing.imposed_on(HOST.take(own), unit.unit, batch)
            return unit.device.compute.take(chosen)

        hooks = self.hooks
        if names := [site.name for unit in units if (site := choice_site(program.units[unit]))]:
            self.hooks = [*hooks, Hook(names, impose, program, [])]
        try:
            return super().run_here(program, units, batch, *args)
        finally:
            self.hooks = hooks


def choice_site(unit: UnitProgram) -> Site | None:
    return next((site for site in unit.sites.values() if site.holds == "choice"), None)


def counted(x: Tensor, batch: Batch) -> Tensor:
    """The part of `[batch, tokens, ...]` for the tokens that count, with one axis for them all."""
    idle = torch.zeros_like(batch.ids, dtype=torch.bool) if batch.idle is None else batch.idle
    return batch.fresh(x)[~batch.fresh(idle)]
