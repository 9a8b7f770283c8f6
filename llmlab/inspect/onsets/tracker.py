"""Finds onsets, and follows each through the graph of sites to see whether it is absorbed."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.dtypes import dtype_name
from llmlab.inspect.judging.saved_calls import Case
from llmlab.inspect.onsets import spreading
from llmlab.inspect.onsets.causes import Finding, by_cause, explain
from llmlab.inspect.onsets.onset import Cell, Kind, Onset, first_cell, kind_of, without_call
from llmlab.inspect.records.stats import Cells, cells_of
from llmlab.inspect.wording import spell, token_words
from llmlab.kernels.registry import OURS
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Batch, Call
from llmlab.models.program.program import Program
from llmlab.models.weights.store import WeightStore

# The onsets, by index, that a site's non-finite values come from, and the cells that each reached.
Taint = dict[int, Tensor]
_MOST_CASES = 4  # onsets that keep a copy of their inputs, besides the verdict


class Tracker:
    """A non-finite cell is a new onset unless one among the op's inputs can have reached it."""

    def __init__(
        self,
        store: WeightStore,
        token_text: Callable[[int], str],
        largest_so_far: Callable[[str], float],
    ) -> None:
        self.onsets: list[Onset] = []
        self.spoiled = False  # a non-finite value has left its sublayer
        self._store, self._token_text, self._largest_so_far = store, token_text, largest_so_far
        self._sites: dict[str, Site] = {}
        self._taints: dict[str, Taint] = {}  # only of the sites that have one
        self._cached: dict[str, Taint] = {}  # of earlier passes: [batch, KV heads, tokens, 1]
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
        if not batch.past:  # the caches start afresh
            self._cached = {}

    def computed(self, call: Call, cells: Cells, finite: bool) -> None:
        """Judge what an op produced."""
        site, taint = call.site, Taint()
        if site.holds != "scores":
            self._spared = None
        if call.backend is not None and call.backend not in OURS:
            self._check_live(call, Finding("kernel", f"the {site.op} kernel"))
        if not finite:
            taint = self._inherited(call, bad := ~cells.values.isfinite())
        if site.op == "copy":
            taint |= self._check_transfer(call, cells)
        elif not finite and (fresh := self._unexplained(bad, taint, cells)).any():
            finding = self._cache_overflow(call)
            parts = (
                [(fresh, finding)] if finding else by_cause(call, self._batch, fresh, self._store)
            )
            for part, finding in parts:
                taint |= self._add(call, cells, part, first_cell(part), finding)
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
                taint |= self._add(call, cells, fresh, first_cell(fresh), finding)
        self._settle(call, cells, taint)

    def passed_on(self, call: Call, value: Tensor) -> None:
        """The site's value is final."""
        site, unit = call.site, call.unit
        for index in () if site.in_sublayer else self._taints.get(site.name, ()):
            if self.onsets[index].absorbed:
                self.onsets[index] = replace(self.onsets[index], absorbed=False)
            self.spoiled = True
        if site is unit.last_site:  # the next unit reads no other, and the cache keeps its own
            self._live = {}
            for each in unit.sites.values() if self._taints else ():
                if each is not site and not each.cached:
                    self._taints.pop(each.name, None)
        elif site.axes != "scores":  # those are the attention kernel's own
            self._live[site.name] = call, value

    def _inherited(self, call: Call, bad: Tensor) -> Taint:
        reached = Taint()
        for name, reach in spreading.inputs_of(call):
            found = list(self._taints.get(name, {}).items())
            for index, keys in self._cached.get(name, {}).items():
                found.append((index, _extended(keys, self._batch.past + bad.shape[2])))
            for index, source in found:
                cells = reach(source.to(bad.device))
                reached[index] = cells | reached[index] if index in reached else cells
        return _within(reached, bad)

    def _unexplained(self, bad: Tensor, taint: Taint, cells: Cells) -> Tensor:
        for owned in taint.values():
            bad = bad & ~owned
        return bad if self._spared is None else bad & ~(self._spared & cells.values.isneginf())

    def _settle(self, call: Call, cells: Cells, taint: Taint) -> None:
        if (
            _feeds_softmax(call.site)
            and (taint or self._spared is not None)
            and cells.counted is not None
        ):
            fatal = _fatal_scores(call, cells)
            self._spared = None if _feeds_cap(call) else cells.values.isneginf() & ~fatal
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
                added = self._add(call, cells, fresh, first_cell(fresh), finding, within=made.site)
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
            added = self._add(call, cells, changed, cell, Finding("transfer", words), "changed")
            self.onsets[-1] = replace(self.onsets[-1], absorbed=False)
            taint = _within(added, ~got.isfinite())
        if overflowed.any():
            finding = explain(call, overflowed)
            taint |= self._add(call, cells, overflowed, first_cell(overflowed), finding)
        return {index: mask.to(cells.values.device) for index, mask in taint.items()}

    def _cache_overflow(self, call: Call) -> Finding | None:
        """A cast between two passes can overflow what is in the cache, and no site sees that."""
        if call.site.op != "attention":
            return None
        sources = (site for site in call.unit.sites.values() if site.cached)
        for source in sorted(sources, key=lambda site: site.holds != "keys"):
            cached = call.args[1 if source.holds == "keys" else 2]
            if not cached[:, :, : self._batch.past - call.dropped].isfinite().all():
                value = self._largest_so_far(source.shown_as)
                if value > torch.finfo(cached.dtype).max:
                    where = f"when the cached {source.holds} were cast, "
                    return Finding.overflow(value, cached.dtype, where)
        return None

    def _add(
        self,
        call: Call,
        cells: Cells,
        bad: Tensor,
        cell: Cell,
        finding: Finding,
        kind: Kind | None = None,
        within: Site | None = None,
    ) -> Taint:
        """The cells are those of the call's own site, or of the one that it wrote `within`."""
        site, batch, value = within or call.site, self._batch, float(cells.values[cell])
        shown = self._sites[call.site.shown_as]
        what = "Changed values" if kind else spell(value)
        where = self._where(site, cell)
        actor = "" if finding.cause == "hook" or not call.backend else f"{call.backend} "
        sentence = (
            f"{what} at {shown.name}, step {batch.step}, {where}, "
            f"{actor}on {call.unit.device.label}: {finding.words}"
        )
        if _feeds_softmax(site) and (fatal := _fatal_scores(call, cells) & bad).any():
            worst = first_cell(fatal)
            if worst[:3] != cell[:3]:
                absorber = "cap" if _feeds_cap(call) else "softmax"
                sentence += (
                    f"; the {absorber} absorbs that one, but not the "
                    f"{spell(float(cells.values[worst]))} at {self._where(site, worst)}"
                )
        onset = Onset(
            step=batch.step,
            block=shown.block,
            site=shown.name,
            op=call.site.op,
            backend=call.backend,
            device=call.unit.device.name,
            dtype=dtype_name(cells.values.dtype),
            kind=kind or kind_of(value),
            row=cell.row,
            token=batch.past + cell.token,
            head=None if site.axes == "channels" else cell.head,
            channel=cell.column if site.axes == "channels" else None,
            count=int(bad.sum()),
            absorbed=True,  # until it is seen to leave its sublayer
            cause=finding.cause,
            value=finding.value,
            _sentence=sentence,
            _case=None if finding.cause == "hook" else self._case(call),
        )
        self.onsets.append(onset)
        return {len(self.onsets) - 1: bad}

    def _case(self, call: Call) -> Case | None:
        """A copy of the call, if its onset is among the first or may yet be the verdict."""
        if len(self.onsets) >= _MOST_CASES and not all(onset.absorbed for onset in self.onsets):
            return None
        for index, onset in enumerate(self.onsets[_MOST_CASES:], _MOST_CASES):
            if (onset.step, onset.block) != (self._batch.step, call.site.block):
                self.onsets[index] = without_call(onset)
        return Case.of(call, self._batch)

    def _where(self, site: Site, cell: Cell) -> str:
        part = f"channel {cell.column}" if site.axes == "channels" else f"head {cell.head}"
        return f"{token_words(self._batch, cell.row, cell.token, self._token_text)}, {part}"


def _within(taint: Taint, cells: Tensor) -> Taint:
    """The onsets that reach some of these cells, each with those that it reaches."""
    narrowed = {index: reached & cells for index, reached in taint.items()}
    return {index: reached for index, reached in narrowed.items() if reached.any()}


def _extended(keys: Tensor, n_tokens: int) -> Tensor:
    """A mask of cached keys or values, with the later tokens unmarked."""
    return functional.pad(keys, (0, 0, 0, n_tokens - keys.shape[2]))


def _feeds_softmax(site: Site) -> bool:
    return site.holds in ("qk", "scores")


def _feeds_cap(call: Call) -> bool:
    return call.site.holds == "qk" and call.options["softcap"] is not None


def _fatal_scores(call: Call, cells: Cells) -> Tensor:
    """The non-finite scores that a softmax cannot absorb: all but -inf beside a finite score."""
    if _feeds_cap(call):  # which makes either infinity finite
        return cells.values.isnan()
    assert cells.counted is not None
    finite = cells.values.isfinite()
    row_has_finite = (finite & cells.counted).any(-1, keepdim=True)
    return ~finite & ~(cells.values.isneginf() & row_has_finite)
