"""Hooks on the fused path. The native code stops at each hooked site, and Python runs its hooks.

A tape writes over its buffers at every token, and a hook may keep what it is given. So the hook
gets a copy, which from then on stands for the site's value: for as long as a later step reads the
buffer, the copy is written back at every stop. A change to a tensor that an earlier hook has kept
thus has the effect that it has op by op.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from llmlab.kernels.contract.recurrence import as_site
from llmlab.models.architecture.sites import Site
from llmlab.models.forward.dispatch import Pass
from llmlab.models.forward.recording import Apart, Recording
from llmlab.models.program.hooks import check_choice, run_hooks
from llmlab.placement.memory import HOST


class Stop(NamedTuple):
    """Where a site's hooks would run."""

    site: Site
    position: int  # the number of steps before it
    buffer: Tensor | None  # a recurrent state has none, since it belongs to the run
    needed_until: int  # the last step that reads the buffer
    state: int  # the number of recurrent states before it


class Lent(NamedTuple):
    buffer: Tensor
    value: Tensor  # what hooks have in its place
    needed_until: int


def last_reads_in(recording: Recording, output: Tensor) -> dict[int, int]:
    """By a buffer's address, the last step that reads it. The output is read after them all."""
    return dict(_reads(recording)) | {output.data_ptr(): len(recording.steps)}


def stops_of(recording: Recording, last_reads: Mapping[int, int]) -> list[Stop]:
    """One for each site, in the order in which hooks run."""
    stops, position, states = [], 0, 0
    for site, _, value, step in recording.sites:
        position = position if step is None else step + 1
        buffer = None if site.axes == "state" else value
        stops.append(Stop(site, position, buffer, last_reads.get(value.data_ptr(), -1), states))
        states += buffer is None
    return stops


def _reads(recording: Recording) -> Iterator[tuple[int, int]]:
    """The address of each buffer that a step reads, with the step's number."""
    for index, step in enumerate(recording.steps):
        inputs = step.args if isinstance(step, Apart) else [x for x, *_ in step.operands[1:]]
        yield from (
            (x.untyped_storage().data_ptr(), index) for x in inputs if isinstance(x, Tensor)
        )


class HookedReplay:
    """The hooks of one replay. `states` are the recurrent states that it fills."""

    def __init__(self, whole: Pass, given: Lent, states: Sequence[Tensor]) -> None:
        """`given` is the tape's input, which a hook in an earlier unit may have kept."""
        self._whole, self._states = whole, states
        self._lent = {given.buffer.data_ptr(): given}

    def stop(self, stops: Iterable[Stop], position: int) -> None:
        """Run the hooks of the sites that lie between two steps."""
        for stop in stops:
            if stop.buffer is None:
                state = self._states[stop.state]
                state.copy_(self._hooked(stop.site, as_site(state.clone())).reshape(state.shape))
                continue
            lent = self._lent.get(stop.buffer.data_ptr())  # as `resid_pre` follows `resid_post`
            value = self._hooked(stop.site, lent.value if lent else stop.buffer.clone())
            if stop.site.holds == "choice":  # checked once, so a later write must not count
                check_choice(value, stop.site, self._whole.program)
                stop.buffer.copy_(value)
            else:
                self._lent[stop.buffer.data_ptr()] = Lent(stop.buffer, value, stop.needed_until)
        for address, (buffer, value, needed_until) in list(self._lent.items()):
            if needed_until < position:
                del self._lent[address]
            else:
                buffer.copy_(value)

    def value_of(self, buffer: Tensor) -> Tensor:
        """A tensor that outlives the replay: the one that hooks have seen, if there is one."""
        lent = self._lent.get(buffer.data_ptr())
        return lent.value if lent else buffer.clone()

    def _hooked(self, site: Site, value: Tensor) -> Tensor:
        return run_hooks(self._whole.hooks[site.name], value, site.name, HOST)
