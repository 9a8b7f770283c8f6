"""The observer behind `headroom`: the largest magnitude at each site, and in masked cells."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from llmlab.inspect.reruns import Reached, unheeded
from llmlab.kernels import masks
from llmlab.kernels.ops.attention import grouped_product
from llmlab.models.engine.chunking import Scores, query_chunks
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program
from llmlab.placement.units import Unit

_Report = tuple[dict[str, float], dict[str, float], str | None]


class Meter(Observer):
    """Both tables are by site. NaN counts as infinite."""

    def __init__(self, reached: Reached) -> None:
        self._reached = reached
        self.absmax: dict[str, float] = {}
        self.masked: dict[str, float] = {}  # of `attn.qk`, where a query does not see the key
        self.not_finite: str | None = None  # the first such site, masked cells apart

    def begin(self, program: Program, batch: Batch) -> None:
        self.program, self._batch = program, batch

    def computed(self, call: Call, hooked: bool) -> None:
        if call.opens_unit:
            self._reached(call.site.unit, self._batch)
        self.replaced(call, call.output)
        if call.site.holds == "z":
            self._measure_masked(call)

    def replaced(self, call: Call, value: Tensor) -> None:
        if call.site.axes == "scores":
            padding, window = call.options["padding"], call.options["window"]
            self.measure_scores(Scores(call.site, value, slice(None), padding, window))
        elif call.site.has_own_magnitudes:
            by_token = _largest(value, (1, 3) if value.ndim == 4 else (2,))
            tokens = slice(-1, None) if call.site.axes == "state" else slice(None)
            self._note(self.absmax, call.site.shown_as, by_token, tokens)

    def deputy(self, units: Sequence[Unit]) -> "Meter":
        for unit in units:
            self._reached(unit, self._batch)
        return Meter(unheeded)

    def report(self) -> _Report:
        return self.absmax, self.masked, self.not_finite

    def absorb(self, report: _Report) -> None:
        for table, found in zip((self.absmax, self.masked), report[:2], strict=True):
            table |= {name: max(largest, table.get(name, 0.0)) for name, largest in found.items()}
        self.not_finite = self.not_finite or report[2]

    def measure_scores(self, scores: Scores) -> None:
        site, value, queries, padding, window = scores
        distance = masks.distances(value.shape[2], value.shape[3], value.device)
        seen = masks.visible(distance, padding, window)[:, 0]
        by_token = _largest(value, (1,)).masked_fill_(~seen, 0).amax(-1)
        self._note(self.absmax, site.shown_as, by_token, queries)

    def _measure_masked(self, call: Call) -> None:
        """From q and k, since a chunk of scores ends at its last query's key.

        The keys of padding are zero, so only the causal mask and the window can hide an overflow.
        """
        (q, k, _), window = call.args, call.options["window"]
        past, name = k.shape[2] - q.shape[2], call.unit.site_holding("qk").name
        for queries in query_chunks(q, k):
            first_key = 0 if window else past + queries.start
            qk = grouped_product(q[:, :, queries], k[:, :, first_key:].mT)
            positions = torch.arange(k.shape[2], device=q.device)
            distance = positions[past:][queries, None] - positions[first_key:]
            seen = masks.visible(distance, None, window)[:, 0]
            self._note(
                self.masked, name, _largest(qk, (1,)).masked_fill_(seen, 0).amax(-1), queries
            )

    def _note(self, table: dict[str, float], name: str, by_token: Tensor, tokens: slice) -> None:
        """`by_token` is `[batch, tokens]`. Padding, and rows that have ended, do not count."""
        if (idle := self._batch.idle) is not None:
            by_token = by_token.masked_fill(idle[:, tokens], 0)
        largest = float(by_token.max())
        table[name] = max(table.get(name, 0.0), math.inf if math.isnan(largest) else largest)
        if table is self.absmax and not math.isfinite(largest):
            self.not_finite = self.not_finite or name


def _largest(value: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The largest magnitude, without a copy of `value`. NaN wins."""
    return torch.maximum(value.detach().amax(axes), -value.detach().amin(axes))
