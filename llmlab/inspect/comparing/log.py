"""Copies every site of a run to the CPU, so that its ops can be judged later.

An op is judged on the values that its inputs had when they were made, and attention on the keys
and values that went into the cache, rounded to its format. If anything else changes those in
between, the log notes who did.
A recurrent op is judged on the state that it was given, which must be what the pass before left.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.judging.errors import relative_error
from llmlab.kernels.contract.call import same_bits
from llmlab.kernels.contract.recurrence import as_site
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.zero_padding import zero_padding
from llmlab.kernels.registry import is_ours
from llmlab.models.architecture.sites import Site
from llmlab.models.forward.cache_formats import rounded
from llmlab.models.forward.state import KVCache
from llmlab.models.program.events import Batch, Call, Observer, Summary
from llmlab.models.program.program import Program, UnitProgram
from llmlab.nodes.travel import Roaming, recall
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit

Culprit = Literal["kernel", "hook", "cache", "state", "transfer"]


class Entry(NamedTuple):
    """One site in one pass."""

    value: Tensor  # that the pass went on with
    backend: str | None
    before_hooks: Tensor | None = None  # None if it had none
    strides: Sequence[tuple[int, ...] | None] = ()  # of the kernel's arguments
    altered: Mapping[str, Tensor] = {}  # sites that no longer held what they were made with
    given: Tensor | None = None  # a recurrent op's state before the pass


class Change(NamedTuple):
    """A value that was changed after it was made, and before it was last read."""

    by: Culprit
    site: Site  # at which that happened
    victim: str  # what was changed, in words
    in_pass: int  # counted within the log
    size: Tensor  # [batch, tokens]: relative, and zero where nothing changed
    values: tuple[Tensor, Tensor]  # of those tokens, after and before


@dataclass
class UnitLog(Roaming):
    passes: list[dict[str, Entry]] = field(default_factory=list)  # by the site's full name
    changes: list[Change] = field(default_factory=list)
    cached: tuple[Tensor, Tensor] | None = None  # the keys and values of every token so far


@dataclass
class _Remembered(Roaming):
    """Our own copy of what a unit's state should be."""

    cache: KVCache | None = None  # without a window
    left: dict[str, Tensor] = field(default_factory=dict)  # each recurrent state, by site


class Log(Observer):
    """`limit` is the most tokens of the run, or 0 if it is a single pass."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._units: dict[Unit, UnitLog] = defaultdict(UnitLog)
        self._states: dict[Unit, _Remembered] = defaultdict(_Remembered)
        self._given: Tensor | None = None  # the state that the latest recurrent op read

    def take(self, unit: Unit) -> UnitLog:
        """What has been logged for a unit since the last time."""
        return self._units.pop(unit)

    def deputy(self, units: Sequence[Unit]) -> "Log":
        """What it logs stays on its node, where it is judged."""
        deputy = Log(self._limit)
        deputy._units |= {unit: self._units[unit] for unit in units}
        deputy._states |= {unit: self._states[unit] for unit in units}
        return deputy

    def begin(self, program: Program, batch: Batch) -> None:
        self._program, self._batch = program, batch
        self._unit: UnitProgram | None = None

    def computed(self, call: Call, hooked: bool) -> None:
        site = call.site
        self._enter(call.unit)
        if call.backend is not None and not is_ours(call.backend):
            self._check_live(site, "kernel")
        if site.op in ("attention", "softmax"):
            self._attended(call)
        if call.unit.experts_device.compute != call.unit.device.compute:
            self._check_crossing(call)
        strides = [arg.stride() if isinstance(arg, Tensor) else None for arg in call.args]
        self._entries[site.name] = Entry(
            HOST.take(call.output),
            call.backend,
            strides=() if call.dropped else strides,
            altered=dict(self._altered),
            given=self._state_given(site, call.args),
        )
        if not hooked:
            self._settle(site, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        entry = self._entries[call.site.name]
        self._entries[call.site.name] = entry._replace(
            value=HOST.take(value), before_hooks=entry.value
        )
        self._check_live(call.site, "hook")
        self._settle(call.site, value)

    def summarised(self, summary: Summary) -> None:
        """Blocks on the fused path. None has a hook or a user's kernel."""
        for site, backend, value in summary.computed:
            self._enter(self._program.units[site.unit])
            if site.holds == "z":
                self._check_cache(site, *summary.cached(int(site.unit)))
            entry = Entry(value.clone(), backend, given=self._state_given(site, ()))
            self._entries[site.name] = entry
            if site.axes == "state":
                self._state.left[site.name] = entry.value

    def _enter(self, unit: UnitProgram) -> None:
        if unit is not self._unit:
            self._unit, self._log = unit, self._units[unit.unit]
            self._state = self._states[unit.unit]
            recall(self._state)
            self._entries: dict[str, Entry] = {}
            self._live: dict[str, Tensor] = {}  # the pass's own tensors, not our copies
            self._altered: dict[str, Tensor] = {}
            self._remembered = False
            self._crossed: set[str] = set()  # sites that went to the experts' device, or came back
            self._log.passes.append(self._entries)

    def _settle(self, site: Site, value: Tensor) -> None:
        assert self._unit is not None
        if site.axes == "state":
            self._state.left[site.name] = self._entries[site.name].value
        elif site is self._unit.last_site:
            self._live, self._unit = {}, None
        elif site.axes != "scores":  # those are the attention kernel's own, to reuse as it likes
            self._live[site.name] = value

    def _current(self, name: str) -> Tensor:
        return self._altered[name] if name in self._altered else self._entries[name].value

    def _check_live(self, site: Site, by: Culprit) -> None:
        """A user's code has just run at `site`. It must have left the other values alone."""
        assert self._unit is not None
        for name in self._unit.still_needed(site):
            if name in self._live and not same_bits(self._live[name].cpu(), self._current(name)):
                now = HOST.take(self._live[name])
                victim = self._program.sites[name].shown_as
                before = self._current(name)
                self._note(by, site, victim, _size(now, before), (now, before))
                self._altered[name] = now

    def _check_crossing(self, call: Call) -> None:
        """The copies between a block and its experts are no sites, so their reader checks them."""
        site, places = call.site, OPS[call.site.op or ""].places("activation")
        given = [call.args[index] for index in places] if call.args else []
        for name, got in zip(site.reads, (x for x in given if x is not None), strict=False):
            if self._program.sites[name].routed == site.routed or name in self._crossed:
                continue
            self._crossed.add(name)
            if not same_bits(got.cpu(), before := self._current(name)):
                now = self._altered[name] = HOST.take(got)
                self._note("transfer", site, name, _size(now, before), (now, before))

    def _attended(self, call: Call) -> None:
        if not self._remembered:
            self._check_cache(call.site, *call.args[1:])
        if call.site.holds == "pattern" and "scores" in call.reported:
            # The attention kernel may have changed the scores since it reported them.
            name, given = call.unit.site_holding("scores").name, call.reported["scores"].cpu()
            logged = self._entries[name].value
            if given.dtype != logged.dtype or not same_bits(given, logged):
                self._altered[name] = HOST.take(given)

    def _check_cache(self, site: Site, keys: Tensor, values: Tensor) -> None:
        """Add this pass's keys and values to our own cache, and compare what attention got."""
        unit, batch, self._remembered = self._program.units[site.unit], self._batch, True
        k, v = (self._current(each.name) for each in unit.attended[1:])
        if not batch.past and batch.padding is not None:
            k, v = (zero_padding(x, batch.padding[:, None, :, None]) for x in (k, v))
        shape = unit.outline.cache
        assert shape is not None
        if self._limit:
            cache = self._state.cache or KVCache(shape._replace(window=None), self._limit)
            k, v = cache.extend(k, v, HOST, batch.past, unit.cache_format)
            cache.commit()
            self._state.cache = cache
        elif unit.cache_format:
            k, v = rounded(k, unit.cache_format), rounded(v, unit.cache_format)
        self._log.cached = k, v

        seen = slice(-shape.window if shape.window and batch.past else 0, None)
        for what, got, right in (("keys", keys, k), ("values", values, v)):
            got, right = got[:, :, seen].cpu(), right[:, :, seen]
            if not same_bits(got, right):
                size, got = _size(got, right), got.clone()  # by key
                if batch.past:  # the one query sees them all, and is shown with the worst
                    size, worst = size.max(1, keepdim=True)
                    got, right = (
                        x.take_along_dim(worst[:, None, :, None], 2) for x in (got, right)
                    )
                self._note("cache", site, what, size, (got, right))

    def _state_given(self, site: Site, args: Sequence[Any]) -> Tensor | None:
        """For either site of a recurrent op. The fused path gives no `args` to check it against."""
        op, batch = OPS[site.op or ""], self._batch
        if op.state_shape is None:
            return None
        if site.axes == "state":
            return self._given
        assert self._unit is not None
        sites = list(self._unit.sites.values())
        state = sites[sites.index(site) + 1]
        shape = (len(batch.ids), *self._unit.outline.carried[state.local])
        if batch.past:
            self._given = self._state.left[state.name].reshape(shape)
        else:
            self._given = torch.zeros(shape, dtype=torch.float32, device="cpu")
        if args and not same_bits((got := args[op.places("carried")[0]]).cpu(), self._given):
            right, self._given = self._given, HOST.take(got)
            now, before = as_site(self._given), as_site(right)
            size = _size(now, before)
            what = "a state" if now[size[:, 0] > 0].any() else "an empty state"
            self._note("state", site, what, size, (now, before))
        return self._given

    def _note(
        self, by: Culprit, site: Site, victim: str, size: Tensor, values: tuple[Tensor, Tensor]
    ) -> None:
        self._log.changes.append(Change(by, site, victim, len(self._log.passes) - 1, size, values))


def _size(now: Tensor, before: Tensor) -> Tensor:
    """How far each token has changed. Values that were not finite, and still are not, have not."""
    same = (now == before) | (now.isnan() & before.isnan())
    before = before.double().nan_to_num(0.0, 0.0, 0.0)
    return relative_error(torch.where(same, before, now.double()), before)
