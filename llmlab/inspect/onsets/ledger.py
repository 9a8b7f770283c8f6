"""The onsets of one run, each with its place, its sentence and a copy of its call."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.judging.saved_calls import Case
from llmlab.inspect.onsets import recurrent
from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.onsets.onset import (
    Cell,
    Kind,
    Onset,
    first_cell,
    kind_of,
    with_remark,
    without_call,
)
from llmlab.inspect.onsets.places import other_experts, place_of
from llmlab.inspect.onsets.scores import fatal_scores, feeds_cap, feeds_softmax
from llmlab.inspect.records.stats import Cells
from llmlab.inspect.wording import spell, token_words
from llmlab.models.program.events import Batch, Call
from llmlab.models.program.program import Program

# The onsets, by index, that a site's non-finite values come from, and the cells that each reached.
Taint = dict[int, Tensor]
_MOST_CASES = 4  # onsets that keep a copy of their inputs, besides the verdict


class Ledger:
    def __init__(self, token_text: Callable[[int], str]) -> None:
        self.onsets: list[Onset] = []
        self.chosen: Tensor | None = None  # the experts of the block that is running
        self.spread: set[int] = set()  # the onsets that `spread_back` has remarked on
        self._token_text = token_text

    def begin(self, program: Program, batch: Batch) -> None:
        self._sites, self._batch = program.sites, batch

    def add(
        self,
        call: Call,
        cells: Cells,
        bad: Tensor,
        cell: Cell,
        finding: Finding,
        kind: Kind | None = None,
        within: Call | None = None,
    ) -> Taint:
        """The cells are those of the call's own site, or of the one that it wrote `within`."""
        made, batch, value = within or call, self._batch, float(cells.values[cell])
        site, place = made.site, place_of(made, cell, self.chosen)
        if site.axes == "state":  # its one value is that of the last token, unless it failed before
            last = batch.ids.shape[1] - 1
            by_op = within is None and finding.cause != "hook"
            cell = cell._replace(token=recurrent.failing_token(call, cell) if by_op else last)
        shown, device = self._sites[call.site.shown_as], call.unit.device_of(call.site)
        what = "Changed values" if kind else spell(value)
        where = self._where(cell) + place.words
        actor = "" if finding.cause == "hook" or not call.backend else f"{call.backend} "
        sentence = (
            f"{what} at {shown.name}, step {batch.step}, {where}, "
            f"{actor}on {device.label}: {finding.words}"
        ) + other_experts(site, bad, self.chosen, place.expert)
        if feeds_softmax(site) and (fatal := fatal_scores(call, cells) & bad).any():
            worst = first_cell(fatal)
            if worst[:3] != cell[:3]:
                absorber = "cap" if feeds_cap(call) else "softmax"
                sentence += (
                    f"; the {absorber} absorbs that one, but not the "
                    f"{spell(float(cells.values[worst]))} at {self._where(worst)}, "
                    f"head {worst.head}"
                )
        onset = Onset(
            step=batch.step,
            block=shown.block,
            site=shown.name,
            op=call.site.op,
            backend=call.backend,
            device=device.name,
            dtype=dtype_name(cells.values.dtype),
            kind=kind or kind_of(value),
            row=cell.row,
            token=batch.past + cell.token,
            head=place.head,
            channel=place.channel,
            expert=place.expert,
            count=int(bad.sum()),
            absorbed=True,  # until it is seen to leave its sublayer
            cause=finding.cause,
            value=finding.value,
            _sentence=sentence,
            _case=None if finding.cause == "hook" or site.holds == "choice" else self._case(call),
        )
        self.onsets.append(onset)
        return {len(self.onsets) - 1: bad}

    def escaped(self, index: int, remark: str = "") -> None:
        """The onset has an effect beyond its sublayer."""
        if self.onsets[index].absorbed:
            self.onsets[index] = with_remark(replace(self.onsets[index], absorbed=False), remark)

    def spread_back(self, index: int, call: Call, cells: Tensor) -> None:
        """Explain, once, why the onset shows at these cells of earlier tokens."""
        onset, token = self.onsets[index], self._batch.past + first_cell(cells).token
        if token < (onset.token or 0) and index not in self.spread:
            self.spread.add(index)
            remark = f"; the scan at {call.site.name} spreads it back to token {token}"
            self.onsets[index] = with_remark(onset, remark)

    def _case(self, call: Call) -> Case | None:
        """A copy of the call, if its onset is among the first or may yet be the verdict."""
        if len(self.onsets) >= _MOST_CASES and not all(onset.absorbed for onset in self.onsets):
            return None
        for index, onset in enumerate(self.onsets[_MOST_CASES:], _MOST_CASES):
            if (onset.step, onset.block) != (self._batch.step, call.site.block):
                self.onsets[index] = without_call(onset)
        return Case.of(call, self._batch)

    def _where(self, cell: Cell) -> str:
        return token_words(self._batch, cell.row, cell.token, self._token_text)
