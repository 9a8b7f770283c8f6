"""What a recorder on a Ray node is told of the run so far, and what it sends back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from llmlab.inspect.records import stats
from llmlab.inspect.records.record import SiteRecord, StepRecord, UnitTimes
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program
from llmlab.placement.units import Unit


class Dispatch(NamedTuple):
    """Some units' share of a step. Its records are in columns, which pickle far smaller."""

    names: list[str]
    columns: list[tuple[str | None, str, float, int]]  # backend, dtype, seconds and bytes
    measurements: stats.Measurement  # with a leading axis of sites
    kept: dict[str, Tensor]
    routed: dict[str, Tensor]
    times: dict[Unit, tuple[float, float, float]]

    @staticmethod
    def of(step: StepRecord) -> "Dispatch":
        records = step.sites.values()
        return Dispatch(
            list(step.sites),
            [(r.backend, r.dtype, r.seconds, r.nbytes) for r in records],
            np.array([record.measurement for record in records], np.float32),
            dict(step.kept),
            dict(step.routed),
            {u: (t.compute, t.transfer, t.read) for u, t in step.times.items() if t.total},
        )

    def add_to(self, step: StepRecord, program: Program) -> None:
        """All but the values, which the recorder holds."""
        for name, row, measurement in zip(self.names, self.columns, self.measurements, strict=True):
            step.unread.append(SiteRecord(program.sites[name], *row, measurement))
        step.times |= {unit: UnitTimes(*times) for unit, times in self.times.items()}


class Largest:
    """A site's largest magnitude, in all steps but the one that is running."""

    def __init__(self, steps: Sequence[StepRecord]) -> None:
        self._steps = steps
        self._known: dict[str, tuple[int, float]] = {}  # by site: over so many steps

    def __call__(self, site: str) -> float:
        n_steps, largest = self._known.get(site, (0, 0.0))
        for step in self._steps[n_steps:-1]:
            largest = max(largest, float(step.sites[site].measurement[stats.ABSMAX].max()))
        self._known[site] = len(self._steps) - 1, largest
        return largest

    def within(self, program: Program, units: Iterable[Unit]) -> Callable[[str], float]:
        """The same for these units, as a function that can be sent."""
        sites = (site for unit in units for site in program.units[unit].sites.values())
        return {site.shown_as: self(site.shown_as) for site in sites if site.cached}.__getitem__


def texts_of(batches: Iterable[Batch], token_text: Callable[[int], str]) -> Callable[[int], str]:
    """`token_text` for the tokens of these passes, without the tokenizer."""
    ids = {token for batch in batches for token in batch.ids.flatten().tolist()}
    texts: Mapping[int, str] = {token: token_text(token) for token in ids}
    return texts.__getitem__
