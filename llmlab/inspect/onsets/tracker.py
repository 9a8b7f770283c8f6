"""Finds onsets, and follows each through the graph of sites to see whether it is absorbed."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.judging.saved_calls import Case
from llmlab.inspect.onsets.causes import Finding, explain
from llmlab.inspect.onsets.onset import Cell, Kind, Onset, first_cell, kind_of
from llmlab.inspect.records.stats import Cells
from llmlab.inspect.wording import spell, token_words
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Batch, Call
from llmlab.models.program.program import Program
from llmlab.models.weights.store import WeightStore

Taint = frozenset[int]  # the onsets, by index, that a site's non-finite values come from
_CLEAN: Taint = frozenset()
_MOST_CASES = 4  # onsets that keep a copy of their inputs, besides the verdict


class Tracker:
    def __init__(
        self,
        store: WeightStore,
        token_text: Callable[[int], str],
        largest_so_far: Callable[[str], float],
    ) -> None:
        self.onsets: list[Onset] = []
        self.spoiled = False  # a non-finite value has left its sublayer
        self._store, self._token_text, self._largest_so_far = store, token_text, largest_so_far
        self._taints: dict[str, Taint] = {}
        self._earlier: dict[str, Taint] = {}  # from earlier passes, which live on in the cache
        self._spared: Tensor | None = None  # scores of -inf that the softmax will turn into zeros

    def begin(self, program: Program, batch: Batch) -> None:
        self._sites, self._batch = program.sites, batch
        for name, taint in self._taints.items():
            if taint:
                self._earlier[name] = self._earlier.get(name, _CLEAN) | taint
        self._taints = {}
        if not batch.past:  # the caches start afresh
            self._earlier = {}

    def computed(self, call: Call, cells: Cells, finite: bool) -> None:
        """Judge what an op produced."""
        site = call.site
        if site.holds != "scores":
            self._spared = None
        taint = _CLEAN if finite else self._inherited(site)
        if site.op == "copy" and not taint:
            taint = self._check_transfer(call, cells)
        elif not finite and not taint and (bad := self._fresh(cells)).any():
            cell = first_cell(bad)
            finding = self._cache_overflow(call) or explain(
                call, self._batch, cell, bad, self._store
            )
            taint = self._add(call, cells, bad, cell, finding)
        self._settle(call, cells, finite, taint)

    def replaced(self, call: Call, cells: Cells, finite: bool) -> None:
        """Judge what the hooks made of it."""
        taint = _CLEAN if finite else self._taints[call.site.name]
        if not finite and not taint and (bad := self._fresh(cells)).any():
            finding = Finding("hook", "a hook put it there")
            taint = self._add(call, cells, bad, first_cell(bad), finding)
        self._settle(call, cells, finite, taint)

    def all_finite(self, last: Site) -> None:
        """A whole unit, which ends at `last`, was finite."""
        self._taints[last.name] = _CLEAN

    def passed_on(self, site: Site) -> None:
        """The site's value is final."""
        for index in _CLEAN if site.in_sublayer else self._taints[site.name]:
            if self.onsets[index].absorbed:
                self.onsets[index] = replace(self.onsets[index], absorbed=False)
            self.spoiled = True

    def _inherited(self, site: Site) -> Taint:
        taint = _CLEAN
        for name in site.reads:
            source = self._sites[name]
            taint |= self._taints[name] if name in self._taints else self._inherited(source)
            if site.op == "attention" and source.cached:
                taint |= self._earlier.get(name, _CLEAN)
        return taint

    def _fresh(self, cells: Cells) -> Tensor:
        bad = ~cells.values.isfinite()
        return bad if self._spared is None else bad & ~(self._spared & cells.values.isneginf())

    def _settle(self, call: Call, cells: Cells, finite: bool, taint: Taint) -> None:
        if not finite and _feeds_softmax(call.site) and not _fatal_scores(call, cells).any():
            taint, self._spared = _CLEAN, None if _feeds_cap(call) else cells.values.isneginf()
        self._taints[call.site.name] = taint

    def _check_transfer(self, call: Call, cells: Cells) -> Taint:
        """Compare with a cast done on the CPU, which no device's copy has touched."""
        source, got = call.args[0].cpu()[:, None], cells.values.cpu()
        expected = source.to(got.dtype)
        if cells.counted is not None:
            expected = expected.masked_fill(~cells.counted.cpu(), 0)
        changed = (got != expected) & ~(got.isnan() & expected.isnan())
        overflowed, taint = ~expected.isfinite() & ~changed, _CLEAN
        if changed.any():
            cell = first_cell(changed)
            words = (
                f"the transfer changed {int(changed.sum()):,} of {changed.numel():,} values, the "
                f"first from {spell(float(source[cell]))} to {spell(float(got[cell]))}"
            )
            added = self._add(call, cells, changed, cell, Finding("transfer", words), "changed")
            self.onsets[-1] = replace(self.onsets[-1], absorbed=False)
            taint = _CLEAN if got[changed].isfinite().all() else added
        if overflowed.any():
            cell = first_cell(overflowed)
            finding = explain(call, self._batch, cell, overflowed, self._store)
            taint |= self._add(call, cells, overflowed, cell, finding)
        return taint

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
    ) -> Taint:
        site, batch, value = call.site, self._batch, float(cells.values[cell])
        shown = self._sites[site.shown_as]
        what = "Changed values" if kind else spell(value)
        where = self._where(site, cell)
        actor = "" if finding.cause == "hook" or not call.backend else f"{call.backend} "
        sentence = (
            f"{what} at {shown.name}, step {batch.step}, {where}, "
            f"{actor}on {call.unit.device.label}: {finding.words}"
        )
        if _feeds_softmax(site) and (fatal := _fatal_scores(call, cells)).any():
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
            op=site.op,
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
        return frozenset({len(self.onsets) - 1})

    def _case(self, call: Call) -> Case | None:
        """A copy of the call, if its onset is among the first or may yet be the verdict."""
        if len(self.onsets) >= _MOST_CASES and not all(onset.absorbed for onset in self.onsets):
            return None
        for index, onset in enumerate(self.onsets[_MOST_CASES:], _MOST_CASES):
            if onset._case and (onset.step, onset.block) != (self._batch.step, call.site.block):
                self.onsets[index] = replace(onset, _case=None)
        return Case.of(call, self._batch)

    def _where(self, site: Site, cell: Cell) -> str:
        part = f"channel {cell.column}" if site.axes == "channels" else f"head {cell.head}"
        return f"{token_words(self._batch, cell.row, cell.token, self._token_text)}, {part}"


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
