"""Measures each submodule's own error, and the most that rounding explains."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.diffing.jitter import Jitter, coarsest, step_of, tf32_ops
from llmlab.inspect.diffing.measuring import Layout, gap, is_discrete, is_spoilt, share
from llmlab.inspect.diffing.pairing import Twins
from llmlab.inspect.diffing.recording import CallId, Recording, float_dtypes
from llmlab.inspect.diffing.replaying import Point, Replay, fits
from llmlab.inspect.diffing.running import Runner, StandIn
from llmlab.kernels.contract.rounding import Precision
from llmlab.progress import Tick

_MARGIN = 1.5  # on the largest change that the disturbed runs showed
# Disturbed runs: always, while a tensor is wrong at most tokens, and while one is wrong at a few.
# A near tie flips in only some runs, so the last takes many.
_ALWAYS, _IF_WIDESPREAD, _IF_RARE = 2, 4, 16


@dataclass
class Check:
    """One tensor against the reference's. The measures are `[2, rows]`, as in `Gap`."""

    theirs: Tensor
    reference: Tensor
    layout: Layout
    error: Tensor
    size: Tensor
    spread: Tensor  # the largest change in a disturbed run
    dtype: torch.dtype = torch.float32  # the coarsest that its owner handles
    is_unstable: bool = False  # rounding decides its shape, as it may an expert's tokens

    @property
    def fits(self) -> bool:
        return fits(self.theirs, self.reference)

    @property
    def allowed(self) -> Tensor:
        if not self.fits:
            return self.spread
        if is_discrete(self.reference):  # a label that rounding changes may take any value
            return torch.where(self.spread > 0, self.size, 0)
        width = self.theirs.numel() / self.size.shape[1]
        underflow = Precision.of(self.dtype).tiny * math.sqrt(width)
        return _MARGIN * self.spread + step_of(self.dtype) * self.size + 2 * underflow

    @property
    def excess(self) -> Tensor:
        """For each row. Above 1 is wrong. The largest cell is noisier, so it gets more room."""
        ratios = share(self.error, self.allowed)
        return torch.maximum(ratios[0], ratios[1] / 2)

    @property
    def is_wrong(self) -> bool:
        return bool((self.excess > 1).any())

    @property
    def largest(self) -> tuple[float, float]:
        """The largest error and the largest limit of any row, as shares of that row's size."""
        error, limit = (share(x[0], self.size[0]).max() for x in (self.error, self.allowed))
        return float(error), float(limit)

    @property
    def typical_limit(self) -> float:
        return float(share(self.allowed[0], self.size[0]).nan_to_num(posinf=0).median())

    def at(self, row: int) -> tuple[float, float]:
        """The error and its limit, as shares of the row's size."""
        error, allowed, size = (x[:, row] for x in (self.error, self.allowed, self.size))
        if not error.any() and not size.any():  # zeros, or values that were already not finite
            return (math.nan if is_spoilt(self.theirs) else 0.0), math.nan
        which = int(error[0] <= allowed[0] and error[1] > 2 * allowed[1])
        size = torch.maximum(size[which], allowed[which])
        return float(share(error[which], size)), float(share(allowed[which] * (1 + which), size))


class _Enough(BaseException):
    """Ends a run early. A module's own `except Exception` must not catch it."""


@dataclass
class Judged:
    """The checks of one replay, in the reference's order."""

    checks: dict[Point, Check]
    replay: Replay
    whole: Collection[CallId]
    stopped: str = ""  # why the reference did not get to the end


class Examination:
    """A recording of their module, and the runs of the reference that judge it."""

    def __init__(
        self,
        theirs: Runner,
        reference: Runner,
        pairs: Mapping[str, Twins],
        layout: Callable[[str], Layout],
        tick: Tick,
        as_it_is: bool = False,
    ) -> None:
        self.pairs, self.layout, self._reference, self._tick = pairs, layout, reference, tick
        tick("recording the module")
        self.recording = Recording(theirs, {s: t.theirs for s, t in pairs.items()}, as_it_is)
        self._parts = {site: twins.reference for site, twins in pairs.items()}

        tick("running the reference")
        self.totals: dict[CallId, float] = {}  # against the reference when that runs by itself
        self.reference_spoilt: CallId | None = None
        free = Replay(self.recording.calls, self._note_total, forced=False)
        self.reference_output = free.run(reference, self._parts)
        # Calls are matched by their number, which means nothing if one side makes more of them.
        self.uneven = {
            s: free.counts[s] for s in pairs if free.counts[s] != self.recording.counts[s]
        }
        self.calls = {c: x for c, x in self.recording.calls.items() if c[0] not in self.uneven}
        self._jitter = Jitter(tf32_ops() if free.on_cuda or self.recording.on_cuda else frozenset())

    def _note_total(self, point: Point, theirs: Tensor, ours: Tensor) -> None:
        if point.is_output and fits(theirs, ours):
            rows = self.layout(point.call[0]).rows
            if self.reference_spoilt is None and is_spoilt(rows(ours)):
                self.reference_spoilt = point.call
            if not is_discrete(ours):
                error, size = gap(rows(theirs), rows(ours))
                self.totals.setdefault(point.call, float(share(error[0], size[0]).max()))

    def judge(self, whole: Collection[CallId] = ()) -> Judged:
        """Check every tensor. Or check only the calls in `whole`, each with all that is in it."""
        checks: dict[Point, Check] = {}
        spoilt = False  # from then on, their non-finite values are inherited

        def listen(point: Point, theirs: Tensor, ours: Tensor) -> None:
            nonlocal spoilt
            layout = self.layout(point.call[0])
            if not fits(theirs, ours):
                one = torch.ones(2, 1, dtype=torch.float64, device="cpu")
                checks[point] = Check(theirs, ours.clone(), layout, one * torch.inf, one, one * 0)
            elif point.is_output or not torch.equal(theirs.to(ours.dtype), ours):
                error, size = gap(layout.rows(theirs), layout.rows(ours), finite_only=spoilt)
                if self.reference_spoilt is None and is_spoilt(layout.rows(ours)) and not spoilt:
                    self.reference_spoilt = point.owner
                spoilt |= bool(error.isinf().any())
                if not whole or point.owner in whole:
                    kept = theirs if torch.equal(theirs.to(ours.dtype), ours) else ours.clone()
                    checks[point] = Check(theirs, kept, layout, error, size, torch.zeros_like(size))

        self._tick("running the reference on the module's values")
        judged = Judged(checks, Replay(self.calls, listen, whole=whole), whole)
        try:
            judged.replay.run(self._reference, self._parts)
        except Exception as error:  # a wrong value, such as an index, may be one it cannot take
            judged.stopped = f"{type(error).__name__}: {error}"
        dtypes = {call: self._dtypes(call, judged) for call in judged.replay.parents}
        for point, check in checks.items():
            check.dtype = dtypes[point.owner][0]

        waiting = dict(checks)
        for number in range(_IF_RARE):
            if number >= _ALWAYS and number % 2 == 0:
                waiting = {p: c for p, c in waiting.items() if _in_doubt(c, number)}
            if not waiting:
                break
            self._tick("measuring what rounding explains")
            self._jitter.begin(number)
            self._disturbed(waiting, {p.owner: step_of(dtypes[p.owner][1]) for p in waiting}, whole)
        return judged

    def errors_with(self, weights: Sequence[StandIn], judged: Judged) -> dict[Point, Tensor]:
        """Each check's `error` if the reference had these `weights`."""
        errors: dict[Point, Tensor] = {}

        def listen(point: Point, theirs: Tensor, ours: Tensor) -> None:
            if (check := judged.checks.get(point)) and fits(theirs, ours):
                a, b = check.layout.rows(theirs), check.layout.rows(ours)
                errors[point] = gap(a, b).error

        self._tick("running the reference with the module's weights")
        self._partly(Replay(self.calls, listen).run, self._reference, self._parts, weights)
        return errors

    def _dtypes(self, call: CallId, judged: Judged) -> tuple[torch.dtype, torch.dtype]:
        """The coarsest that a call handles, and the coarsest that it computes in."""
        ours, theirs = judged.replay.dtypes.get(call, set()), self.calls[call]
        twins = self.pairs[call[0]]
        if call in judged.whole or not self._has_parts[call[0]]:
            ours = ours | float_dtypes([*twins.theirs.parameters(), *twins.reference.parameters()])
        handled = coarsest(theirs.dtypes | ours)
        seen = coarsest(theirs.computed_in | ours) if theirs.computed_in else handled
        # Their ops may be finer than the dtypes promise. If they are coarser, that is a fault.
        finer = torch.finfo(seen).eps < torch.finfo(handled).eps
        return handled, seen if finer and not twins.theirs._modules else handled

    @cached_property
    def _has_parts(self) -> dict[str, bool]:
        """For each site, whether anything inside it is judged apart."""
        found = dict.fromkeys(self.pairs, False)
        for site, _ in self.calls:
            while site:
                found[site := site.rpartition(".")[0]] = True
        return found

    def _disturbed(
        self,
        checks: Mapping[Point, Check],
        steps: Mapping[CallId, float],
        whole: Collection[CallId],
    ) -> None:
        last, unseen = list(checks)[-1], dict(checks)

        def listen(point: Point, theirs: Tensor, ours: Tensor) -> None:
            if (check := checks.get(point)) and fits(ours, check.reference) and check.fits:
                rows = check.layout.rows
                moved = gap(rows(ours), rows(check.reference), finite_only=True).error
                check.spread = torch.maximum(check.spread, moved)
                del unseen[point]
            if point == last:
                raise _Enough

        replay = Replay(self.calls, listen, whole=whole)
        if self._partly(replay.run_disturbed, self._reference, self._parts, self._jitter, steps):
            for check in unseen.values():
                check.is_unstable = True

    @staticmethod
    def _partly(run: Callable[..., Any], *args: Any) -> bool:
        """A run that only gathers excuses. If it fails, the errors after that point stand."""
        try:
            with suppress(_Enough):
                run(*args)
        except Exception:
            return False
        return True


def _in_doubt(check: Check, runs: int) -> bool:
    wrong = check.excess > 1
    if not check.fits or not wrong.any() or check.error.isinf().any():
        return False
    return runs < _IF_WIDESPREAD or int(wrong.sum()) <= max(2, len(wrong) // 4)
