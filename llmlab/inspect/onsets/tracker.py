"""Finds onsets, and follows each through the graph of sites to see whether it is absorbed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.inspect.onsets import caching, recurrent, spreading
from llmlab.inspect.onsets.bad_weights import blame_weight
from llmlab.inspect.onsets.causes import by_cause, explain, is_definition
from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.onsets.ledger import Ledger, Taint
from llmlab.inspect.onsets.onset import (
    Onset,
    first_cell,
)
from llmlab.inspect.onsets.scores import fatal_scores, feeds_cap, feeds_softmax
from llmlab.inspect.records.stats import Cells, cells_of
from llmlab.inspect.wording import spell
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import is_ours
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Batch, Call
from llmlab.models.program.program import Program
from llmlab.models.weights.store import WeightStore


class Baton(NamedTuple):
    """All that a tracker knows between two units."""

    onsets: list[Onset]
    spread: set[int]
    spoiled: bool
    taints: tuple[dict[str, Taint], dict[str, Taint], dict[str, Taint]]
    reported: tuple[set[str], set[str]]


class Tracker:
    """A non-finite cell is a new onset unless one among the op's inputs can have reached it."""

    def __init__(
        self,
        store: WeightStore,
        token_text: Callable[[int], str],
        largest_so_far: Callable[[str], float],
    ) -> None:
        self._ledger = Ledger(token_text)
        self.onsets = self._ledger.onsets
        self.spoiled = False  # a non-finite value has left its sublayer
        self._store, self._largest_so_far = store, largest_so_far
        self._sites: dict[str, Site] = {}
        self._taints: dict[str, Taint] = {}  # only of the sites that have one
        self._cached: dict[str, Taint] = {}  # of earlier passes: [batch, KV heads, tokens, 1]
        self._carried: dict[str, Taint] = {}  # of each recurrent state, by its site
        self._in_scan = Taint()  # of the latest scan's output before any hook, by head
        self._bad_biases: set[str] = set()  # the sites whose selection bias has an onset already
        self._clipped: set[str] = set()  # and those that the cache has clipped
        self._batch: Batch
        self._spared: Tensor | None = None  # scores of -inf that the softmax will turn into zeros
        self._live: dict[str, tuple[Call, Tensor]] = {}  # values that a user's code could reach
        self._nan_before_hooks: Tensor | None = None

    def begin(self, program: Program, batch: Batch) -> None:
        for name, taint in self._taints.items():
            for index, cells in taint.items() if self._sites[name].cached else ():
                cached = self._cached.setdefault(name, {})
                keys = functional.pad(cells.any(3, keepdim=True).cpu(), (0, 0, self._batch.past, 0))
                cached[index] = keys | _extended(cached.get(index, keys), keys.shape[2])
        self._sites, self._batch = program.sites, batch
        self._taints, self._live = {}, {}
        self._ledger.begin(program, batch)
        if not batch.past:  # the caches start afresh
            self._cached, self._carried = {}, {}

    def baton(self) -> Baton:
        carried = {name: taint for name, taint in self._carried.items() if taint}
        taints, reported = (self._taints, self._cached, carried), (self._bad_biases, self._clipped)
        return Baton(self.onsets, self._ledger.spread, self.spoiled, taints, reported)

    def resume(self, baton: Baton) -> None:
        self.onsets[:], self._ledger.spread, self.spoiled = (
            baton.onsets,
            baton.spread,
            baton.spoiled,
        )
        self._taints, self._cached, self._carried = baton.taints
        self._bad_biases, self._clipped = baton.reported

    def computed(self, call: Call, cells: Cells, finite: bool) -> None:
        """Judge what an op produced."""
        site, taint = call.site, Taint()
        if site.holds != "scores":
            self._spared = None
        if call.backend is not None and not is_ours(call.backend):
            self._check_live(call, Finding("kernel", f"the {site.op} kernel"))
        if not finite:
            taint = self._inherited(call, bad := ~cells.values.isfinite())
        if site.op == "copy":
            taint |= self._check_transfer(call, cells)
        elif not finite and (fresh := self._unexplained(bad, taint, cells)).any():
            if site.axes == "heads" and recurrent.is_scan(call) and not is_definition(call):
                taint = self._check_scan(call, cells, fresh, taint)
            else:
                taint |= self._add_all(call, cells, fresh)
        if site.holds == "router weights":
            self._check_logits(call)
        elif site.axes == "heads" and recurrent.is_scan(call):
            self._in_scan = {index: own.any((2, 3), keepdim=True) for index, own in taint.items()}
        self._nan_before_hooks = None if finite else cells.values.isnan()
        self._settle(call, cells, taint)

    def replaced(self, call: Call, cells: Cells, finite: bool) -> None:
        """Judge what the hooks made of it."""
        self._check_live(call, Finding("hook", "a hook"))
        taint, now, before = Taint(), cells.values, self._nan_before_hooks
        if not finite:
            taint = _within(self._taints.get(call.site.name, {}), ~now.isfinite())
            # A hook may spread a NaN that it is given over its token, as taking a mean does.
            if before is not None:
                tokens = {i: (own & before).any((1, 3), keepdim=True) for i, own in taint.items()}
                taint = {i: own | (tokens[i] & now.isnan()) for i, own in taint.items()}
            if (fresh := self._unexplained(~now.isfinite(), taint, cells)).any():
                finding = Finding("hook", "a hook put it there")
                taint |= self._ledger.add(call, cells, fresh, first_cell(fresh), finding)
        self._settle(call, cells, taint)

    def chose(self, call: Call) -> None:
        """Judge a router's selection bias. No site shows it, since any choice is finite."""
        bias, name = call.args[1], call.site.name
        if bias is None or name in self._bad_biases or (bias.numpy() < math.inf).all():
            return
        self._bad_biases.add(name)
        expert = int((~(bias < math.inf)).nonzero()[0])  # one of -inf only bars its expert
        finding = blame_weight(call, "bias", (expert,), float(bias[expert]), self._store)
        values = bias[expert].expand(*self._batch.ids.shape, call.site.width)
        cells = cells_of(values, call, self._batch)
        bad = ~cells.values.isfinite()
        (index,) = self._ledger.add(call, cells, bad, first_cell(bad), finding)
        self._ledger.escaped(
            index, "; the output can stay finite, but the wrong experts are chosen"
        )

    def passed_on(self, call: Call, value: Tensor) -> None:
        """The site's value is final."""
        site, unit = call.site, call.unit
        if site.cached and unit.cache_format:
            self._check_caching(call, cells_of(value, call, self._batch))
        taint = self._taints.get(site.name, {})
        if site.holds == "choice":
            self._ledger.chosen = value
        elif site.axes == "state":  # the next token will read it, whether or not the run goes on
            self._carried[site.name] = taint
        if taint and (site.axes == "state" or _is_in_residual(site)):
            for index in taint:
                self._ledger.escaped(index)
            self.spoiled |= site.axes != "state"
        if site is unit.last_site:  # the next unit reads no other, and the cache keeps its own
            self._live, self._ledger.chosen = {}, None
            for each in unit.sites.values() if self._taints else ():
                if each is not site and not each.cached:
                    self._taints.pop(each.name, None)
        elif site.axes != "scores":  # those are the attention kernel's own
            self._live[site.name] = call, value

    def _inherited(self, call: Call, bad: Tensor, *, chunked: bool = False) -> Taint:
        """The onsets among the call's inputs that reach the cells in `bad`."""
        reached, device = Taint(), bad.device
        for name, reach in spreading.inputs_of(call, chunked=chunked):
            found = list(self._taints.get(name, {}).items())
            for index, keys in self._cached.get(name, {}).items():
                found.append((index, _extended(keys, self._batch.past + bad.shape[2])))
            for index, source in found:
                reached = _joined(reached, {index: reach(source.to(device))})
        for index, source in self._carried.get(_state_of(call), {}).items():
            reached = _joined(reached, {index: spreading.carried_reach(call, source.to(device))})
        if call.site.axes == "state" and recurrent.is_scan(call):
            reached = _joined(reached, self._in_scan)
        return _within(reached, bad)

    def _check_scan(self, call: Call, cells: Cells, fresh: Tensor, taint: Taint) -> Taint:
        """The taint of a scan's output, in which the kernel may have spread values backwards."""
        output, spoiled = recurrent.Defined.of(call)
        wrong = ~output.isfinite() if cells.counted is None else ~output.isfinite() & cells.counted
        wrong = self._unexplained(wrong, self._inherited(call, wrong), cells)
        # A chunk's output can also stay finite for some tokens after its state has overflowed.
        wrong &= fresh | (spoiled & fresh.any((2, 3), keepdim=True))
        spread = self._inherited(call, fresh & ~wrong, chunked=True)
        if wrong.any():
            values = cells.values.where(fresh, output)
            added = self._add_all(call, Cells(values, cells.counted), wrong)
            taint = taint | _within(added, fresh)
            heads = {i: spoiled & own.any((2, 3), keepdim=True) for i, own in added.items()}
            spread |= _within(heads, fresh & ~wrong)
        for index, own in spread.items():
            self._ledger.spread_back(index, call, own)
        rest = self._unexplained(fresh, taint := _joined(taint, spread), cells)
        return taint | self._add_all(call, cells, rest) if rest.any() else taint

    def _check_logits(self, call: Call) -> None:
        """A NaN has no rank, so a choice that passes over one has not made it harmless."""
        for index, own in self._taints.get(call.site.reads[0], {}).items():
            hidden = call.args[0].isnan() & call.output.isfinite().all(2, keepdim=True)
            if (own & hidden[:, None]).any():
                self._ledger.escaped(index, "; the choice of experts hides it, and may be wrong")

    def _unexplained(self, bad: Tensor, taint: Taint, cells: Cells) -> Tensor:
        for owned in taint.values():
            bad = bad & ~owned
        return bad if self._spared is None else bad & ~(self._spared & cells.values.isneginf())

    def _settle(self, call: Call, cells: Cells, taint: Taint) -> None:
        if (
            feeds_softmax(call.site)
            and (taint or self._spared is not None)
            and cells.counted is not None
        ):
            fatal = fatal_scores(call, cells)
            self._spared = None if feeds_cap(call) else cells.values.isneginf() & ~fatal
            taint = _within(taint, fatal)
        self._taints.pop(call.site.name, None)
        if taint:
            self._taints[call.site.name] = taint

    def _check_live(self, call: Call, culprit: Finding) -> None:
        """A user's code has just run. It may have spoiled a value that a later op will read."""
        for name in call.unit.still_needed(call.site):
            made, value = self._live.get(name, (None, None))
            if made is None or value is None or value.sum(dtype=torch.float32).isfinite():
                continue
            cells, taint = cells_of(value, made, self._batch), self._taints.get(name, {})
            fresh = ~cells.values.isfinite()
            for owned in taint.values():
                fresh = fresh & ~owned
            if fresh.any():
                victim = self._sites[name].shown_as
                words = (
                    f"{culprit.words} here wrote it into {victim}, which a later op had yet to read"
                )
                finding = culprit._replace(words=words)
                added = self._ledger.add(
                    call, cells, fresh, first_cell(fresh), finding, within=made
                )
                self._taints[name] = taint | added

    def _check_transfer(self, call: Call, cells: Cells) -> Taint:
        """Compare with a cast done on the CPU, which no device's copy has touched."""
        source, got = call.args[0].cpu()[:, None], cells.values.cpu()
        expected = source.to(got.dtype)
        if cells.counted is not None:
            expected = expected.masked_fill(~cells.counted.cpu(), 0)
        changed = (got != expected) & ~(got.isnan() & expected.isnan()) & source.isfinite()
        overflowed, taint = source.isfinite() & ~expected.isfinite() & ~changed, Taint()
        if changed.any():
            cell = first_cell(changed)
            words = (
                f"the transfer changed {int(changed.sum()):,} of {changed.numel():,} values, the "
                f"first from {spell(float(source[cell]))} to {spell(float(got[cell]))}"
            )
            added = self._ledger.add(
                call, cells, changed, cell, Finding("transfer", words), "changed"
            )
            self._ledger.escaped(len(self.onsets) - 1)
            taint = _within(added, ~got.isfinite())
        if overflowed.any():
            finding = explain(call, overflowed)
            taint |= self._ledger.add(call, cells, overflowed, first_cell(overflowed), finding)
        return {index: mask.to(cells.values.device) for index, mask in taint.items()}

    def _check_caching(self, call: Call, cells: Cells) -> None:
        """Attention will read the site as its cache holds it, which no site shows."""
        name, lost = call.site.name, caching.lost_in_cache(call.unit, call.site, cells)
        if lost is None or (lost.clipped and name in self._clipped):
            return
        added = self._ledger.add(
            call, lost.cells, lost.bad, lost.cell, lost.finding, "changed" if lost.clipped else None
        )
        if lost.clipped:
            self._clipped.add(name)
            self._ledger.escaped(len(self.onsets) - 1)
        else:
            self._taints[name] = self._taints.get(name, {}) | added

    def _cache_overflow(self, call: Call) -> Finding | None:
        """A cast between two passes can overflow what is in the cache, and no site sees that."""
        if call.site.op != "attention":
            return None
        sources = (site for site in call.unit.sites.values() if site.cached)
        for source in sorted(sources, key=lambda site: site.holds != "keys"):
            cached = call.args[1 if source.holds == "keys" else 2]
            if not cached[:, :, : self._batch.past - call.dropped].isfinite().all():
                value = self._largest_so_far(source.shown_as)
                if math.isfinite(value) and (
                    found := caching.cast_overflow(call.unit, source, value)
                ):
                    return found
        return None

    def _add_all(self, call: Call, cells: Cells, bad: Tensor) -> Taint:
        """An onset for each cause of these cells."""
        taint, finding = Taint(), self._cache_overflow(call)
        parts = [(bad, finding)] if finding else by_cause(call, self._batch, bad, self._store)
        for part, finding in parts:
            taint |= self._ledger.add(call, cells, part, first_cell(part), finding)
        return taint


def _is_in_residual(site: Site) -> bool:
    """A transfer or a `stream` also carries values that a later block's sublayer may absorb."""
    return not site.in_sublayer and site.holds != "stream" and site.op != "copy"


def _state_of(call: Call) -> str:
    """The name of a recurrent op's state, which is the site after its output, or else nothing."""
    if not OPS[call.site.op or ""].state_shape:
        return ""
    sites = list(call.unit.sites.values())
    return next(site.name for site in sites[sites.index(call.site) :] if site.axes == "state")


def _extended(keys: Tensor, n_tokens: int) -> Tensor:
    """A mask of cached keys or values, with the later tokens unmarked."""
    return functional.pad(keys, (0, 0, 0, n_tokens - keys.shape[2]))


def _joined(one: Taint, other: Taint) -> Taint:
    return one | {i: cells | one[i] if i in one else cells for i, cells in other.items()}


def _within(taint: Taint, cells: Tensor) -> Taint:
    """The onsets that reach some of these cells, each with those that it reaches."""
    narrowed = {index: reached & cells for index, reached in taint.items()}
    return {index: reached for index, reached in narrowed.items() if reached.any()}
