"""What a pass tells whoever listens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor
from torch.nn import functional

from llmlab.models.architecture.sites import Site
from llmlab.models.program.program import Program, UnitProgram
from llmlab.placement.memory import Memory, Moment, seconds_between
from llmlab.placement.units import Unit

CHUNK = 2**20  # an observer works on this many values at a time; plans leave room for that


@dataclass(frozen=True)
class Batch:
    """The input of one pass, on the CPU."""

    step: int
    past: int  # tokens before this pass
    ids: Tensor  # [batch, tokens]
    positions: Tensor  # [batch, tokens]
    padding: Tensor | None  # [batch, past + tokens], True before a row's first token
    idle: Tensor | None  # [batch, tokens], True at padding and after a row's last token
    repeated: int = 0  # leading tokens that earlier steps have run already; see `history.py`

    def fresh(self, x: Tensor, axis: int = 1) -> Tensor:
        """The part of `x` that is for this step's own tokens."""
        return x.narrow(axis, self.repeated, x.shape[axis] - self.repeated) if self.repeated else x


@dataclass(frozen=True)
class Call:
    """How a site got its value. Its tensors are valid until a hook runs or its unit ends."""

    site: Site
    unit: UnitProgram
    backend: str | None
    output: Tensor
    span: tuple[Moment, Moment]
    args: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    reported: Mapping[str, Tensor] = field(default_factory=dict)  # attention's inner results so far
    dropped: int = 0  # the oldest keys, which a window's cache no longer had for this attention

    @property
    def seconds(self) -> float:
        return seconds_between(*self.span)

    @property
    def opens_unit(self) -> bool:
        return self.site is next(iter(self.unit.sites.values()))

    @property
    def memory(self) -> Memory:
        """That holds its tensors. Experts may compute on another device than their block."""
        return self.unit.device_of(self.site).compute

    def with_all_keys(self) -> "Call":
        """The same call with a key for every token so far, as an unfused kernel gets it."""
        if not self.dropped:
            return self
        q, k, v = self.args
        args = q, with_dropped_keys(k, self.dropped), with_dropped_keys(v, self.dropped)
        options, padding = dict(self.options), self.options["padding"]
        if padding is not None:
            options["padding"] = functional.pad(padding, (self.dropped, 0))
        return replace(self, args=args, options=options, dropped=0)


def with_dropped_keys(x: Tensor, dropped: int) -> Tensor:
    """Keys or values, after zeros in place of those that a window's cache has dropped."""
    return functional.pad(x, (0, 0, dropped, 0))


class Summary(NamedTuple):
    """Blocks that ran in one native call, which measured their sites as it went."""

    sites: Sequence[Site]
    backends: Sequence[str | None]
    values: Sequence[Tensor]  # the next step writes over them
    measurements: npt.NDArray[np.float32]  # [sites, 6, batch, 1]
    seconds: npt.NDArray[np.float64]  # by site
    unit_seconds: Sequence[float]  # by block, with the steps that are no sites
    computed: Sequence[tuple[Site, str | None, Tensor]]  # those too, each with backend and value
    cached: Callable[[int], tuple[Tensor, Tensor]]  # the keys and values that a block read
    given: Mapping[str, Tensor] = MappingProxyType({})  # what each state site's op started from


class RunAgain(Exception):
    """An observer that did not look closely has met something that needs a close look."""


class Observer:
    """Listens to passes. A subclass overrides what it cares about.

    Units on a Ray node are heard by a `deputy`. It is sent there, told to `begin` and to `resume`,
    and after those units its `report` is given to the original's `absorb`.
    """

    unit_by_unit = False  # whether it must absorb each unit's report before the next unit runs

    def begin(self, program: Program, batch: Batch) -> None:
        """A pass starts."""

    def fetched(self, unit: Unit, read_seconds: float, copy_seconds: float) -> None:
        """Streamed weights were read from disk, and copied to the device that computes."""

    def crossed(self, unit: Unit, seconds: float) -> None:
        """The unit's input came from another machine. It may be told before the unit or after."""

    def computed(self, call: Call, hooked: bool) -> None:
        """A site has its value. If `hooked`, hooks run next, and then `replaced` is called."""

    def replaced(self, call: Call, value: Tensor) -> None:
        """The hooks are done, and the pass goes on with `value`."""

    def deputy(self, units: Sequence[Unit]) -> "Observer":
        """A new observer for some units of the pass that has begun. It must be small."""
        raise NotImplementedError(f"{type(self).__name__} cannot listen on another machine.")

    def report(self) -> Any:
        """What a deputy has found."""

    def absorb(self, report: Any) -> None:
        """Reports come in the order of their units."""

    def baton(self) -> Any:
        """What whoever hears the next unit must know. It travels with the activations."""

    def resume(self, baton: Any) -> None:
        """Take over from whoever heard the unit before."""


class Summariser(Observer):
    """An observer that does not need to see every call."""

    def summarised(self, summary: Summary) -> bool:
        """False has the blocks run again, op by op."""
        raise NotImplementedError

    def allow_repeat(self) -> None:
        """The pass that has just begun has no hook, which would notice being run twice.

        Until `end` returns, the observer may raise `RunAgain`. The second run is not offered this.
        """

    def end(self) -> None:
        """All the work of the pass has been queued, or a kernel has failed."""
