"""What a trace holds: plain data, with no reference to the model."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from llmlab.inspect.stats import Measurement
from llmlab.models.settings import Settings
from llmlab.models.sites import Site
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


@dataclass
class StepRecord:
    settings: Settings
    ids: Tensor  # [batch, tokens]
    idle: Tensor | None
    sites: dict[str, SiteRecord] = field(default_factory=dict)  # in execution order
    kept: dict[str, Tensor] = field(default_factory=dict)
    times: dict[Unit, UnitTimes] = field(default_factory=dict)


class UnitBytes(NamedTuple):
    weights: int  # a shared tensor counts for the first unit that holds it
    cache: int


class Origin(NamedTuple):
    """What someone else needs to repeat a run."""

    prompt: str | list[str] | list[list[int]]
    checkpoint: dict[str, str | None]
    versions: dict[str, str]
