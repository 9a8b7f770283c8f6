"""What a trace holds: plain data, with no reference to the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import at_least_float32, dtype_name
from llmlab.inspect.records import stats
from llmlab.inspect.records.routing import Route, routes_of
from llmlab.inspect.records.stats import Measurement
from llmlab.inspect.records.worst import Peaks, Worst, largest_value
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec
from llmlab.models.generation.history import History
from llmlab.models.program.events import Batch
from llmlab.models.program.settings import Settings, steps_changed
from llmlab.placement.units import Unit


class SiteRecord(NamedTuple):
    site: Site
    backend: str | None
    dtype: str
    seconds: float
    nbytes: int
    measurement: Measurement


@dataclass
class UnitTimes:
    """Seconds."""

    compute: float = 0.0
    transfer: float = 0.0  # activations, and weights streamed to an accelerator
    read: float = 0.0

    @property
    def total(self) -> float:
        return self.compute + self.transfer + self.read


class Stretch(NamedTuple):
    """The records of blocks that ran in one native call, as arrays until someone reads them."""

    sites: Sequence[Site]
    backends: Sequence[str | None]
    dtype: torch.dtype  # of the sites that are not wide
    measurements: Measurement  # with a leading axis of sites
    seconds: npt.NDArray[np.float64]

    def records(self) -> Iterator[SiteRecord]:
        rows = self.measurements.shape[2]
        narrow, wide = (
            (dtype_name(dtype), dtype.itemsize * rows)
            for dtype in (self.dtype, at_least_float32(self.dtype))
        )
        for site, backend, measurement, seconds in zip(
            self.sites, self.backends, self.measurements, self.seconds.tolist(), strict=True
        ):
            dtype, size = wide if site.wide else narrow
            n_bytes = size * site.heads * site.width
            yield SiteRecord(site, backend, dtype, seconds, n_bytes, measurement)


@dataclass
class StepRecord:
    settings: Settings
    ids: Tensor  # [batch, tokens]
    idle: Tensor | None
    kept: Mapping[str, Tensor] = field(default_factory=dict)
    routed: Mapping[str, Tensor] = field(default_factory=dict)  # the routing sites' values
    times: dict[Unit, UnitTimes] = field(default_factory=dict)
    unread: list[SiteRecord | Stretch] = field(default_factory=list)
    _sites: dict[str, SiteRecord] = field(default_factory=dict)

    @property
    def sites(self) -> dict[str, SiteRecord]:
        """In execution order."""
        for entry in self.unread:
            for record in entry.records() if isinstance(entry, Stretch) else [entry]:
                self._sites[record.site.name] = record
        self.unread = []
        return self._sites

    @property
    def entries(self) -> list[SiteRecord | Stretch]:
        """The same as `sites`, with those that nobody has read yet still in their arrays."""
        return [*self._sites.values(), *self.unread]

    @property
    def counted(self) -> npt.NDArray[np.bool_]:
        """`[batch, tokens]`: false at padding, and after a row's end."""
        return np.ones(self.ids.shape, bool) if self.idle is None else ~self.idle.numpy()

    @cached_property
    def routes(self) -> dict[int, Route]:
        """By block, for those that have experts. Read it only once the pass is over."""
        return routes_of((record.site for record in self.sites.values()), self.routed)

    @cached_property
    def worst(self) -> Worst:
        """Read it only once the pass is over."""
        return _worst_of(list(self.sites.values()), list(self.settings.dtypes), self.ids.shape)


def _worst_of(records: Sequence[SiteRecord], units: Sequence[Unit], shape: torch.Size) -> Worst:
    """Reduce one pass to each unit's worst site at each token. `shape` is `[batch, tokens]`."""
    # `table` has a row of record indices for each unit, padded with the index of an empty record.
    numbers: dict[Unit, list[int]] = {unit: [] for unit in units}
    for number, record in enumerate(records):
        numbers[record.site.unit].append(number)
    width = max(map(len, numbers.values())) + 1
    table = np.array([row + [len(records)] * (width - len(row)) for row in numbers.values()])
    m = np.array([*(r.measurement for r in records), np.zeros((6, *shape), np.float32)])
    names = np.array([*(r.site.name for r in records), ""], object)
    limits = np.array([*(largest_value(r.dtype) for r in records), 1.0], np.float32)

    def pick(values: npt.NDArray[Any], rank: npt.NDArray[Any]) -> Peaks:
        chosen = table[np.arange(len(units))[:, None, None], rank[table].argmax(1)]
        return Peaks(np.take_along_axis(values, chosen, 0), names[chosen])

    sized = np.array([*(r.site.has_own_magnitudes for r in records), False])[:, None, None]
    absmax = np.where(sized & (m[:, stats.FINITE] > 0), m[:, stats.ABSMAX], np.nan)
    used = absmax / limits[:, None, None]
    bad = m[:, stats.NAN :] > 0
    kinds = ((bad.argmax(1) + 1) * bad.any(1)).astype(np.int8)
    return Worst(
        pick(absmax, np.nan_to_num(absmax, nan=-1)),
        pick(used, np.nan_to_num(used, nan=-1)),
        pick(kinds, kinds > 0),
    )


def batch_of(steps: Sequence[StepRecord], index: int) -> Batch:
    """What went into a recorded pass."""
    step, padding, length = steps[index], steps[0].idle, steps[0].ids.shape[1]
    past = length + index - 1 if index else 0
    pads = step.ids.new_zeros((len(step.ids), 1)) if padding is None else padding.sum(1, True)
    positions = (past + torch.arange(step.ids.shape[1], device="cpu") - pads).clamp(min=0)
    padding = None if padding is None else functional.pad(padding, (0, index))
    return Batch(index, past, step.ids, positions, padding, step.idle)


def batches_of(steps: Sequence[StepRecord], spec: Spec) -> list[Batch]:
    """The passes that run these steps again in a model of this spec."""
    history = History(spec)
    return [history.extend(batch_of(steps, index)) for index in range(len(steps))]


def changed_at(steps: Sequence[StepRecord]) -> list[int]:
    return steps_changed(step.settings for step in steps)


class UnitBytes(NamedTuple):
    weights: int  # a shared tensor counts for the first unit that holds it
    cache: int  # or recurrent state
    experts: int = 0  # their share of `weights`


class Origin(NamedTuple):
    """What someone else needs to repeat a run."""

    prompt: str | list[Any]  # of strings, messages, conversations or rows of ids
    checkpoint: dict[str, str | None]
    versions: dict[str, str]
    # The length and the sampling, if they were recorded. There may also be "hooked", and the
    # length that was "planned" for a run which did not get there.
    options: dict[str, Any] | None
