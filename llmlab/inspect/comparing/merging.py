"""Presents several decoding passes to an observer as one pass over all their tokens.

Judging an op costs about as much for one token as for fifty, since most of the work is widening
its weights. The kernels still run a token at a time, with the shapes that they had in the run.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from llmlab.inspect.tracing.keeping import join
from llmlab.models.architecture.sites import Holds
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.placement.memory import HOST


def can_merge(batch: Batch, spec: Spec) -> bool:
    """Whether it is a decoding pass whose rotary tables do not depend on the tokens after it."""
    thresholds = [rotary.threshold for rotary in spec.rotaries if rotary.threshold]
    return batch.past > 0 and all(batch.positions.max() < limit for limit in thresholds)


def merged_batch(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    idle = torch.cat(
        [torch.zeros_like(b.ids) > 0 if b.idle is None else b.idle for b in batches], 1
    )
    return replace(
        batches[0],
        ids=torch.cat([batch.ids for batch in batches], 1),
        positions=torch.cat([batch.positions for batch in batches], 1),
        padding=batches[-1].padding,
        idle=idle if idle.any() else None,
    )


class _Entry(NamedTuple):
    call: Call
    after_hooks: Tensor | None = None


class CallLog(Observer):
    """Copies one unit's calls to the CPU, pass after pass, and then plays them back merged."""

    def __init__(self) -> None:
        self._entries: dict[str, list[_Entry]] = {}  # by site, in execution order

    def computed(self, call: Call, hooked: bool) -> None:
        entries, call = self._entries.setdefault(call.site.name, []), call.with_all_keys()
        args = list(call.args)
        for index in _by_token(call):
            # After the first pass, only the newest of the cached tokens is new.
            args[index] = HOST.take(args[index][..., -1:, :] if entries else args[index])
        reported = {name: HOST.take(value) for name, value in call.reported.items()}
        copy = replace(call, output=HOST.take(call.output), args=tuple(args), reported=reported)
        entries.append(_Entry(copy))

    def replaced(self, call: Call, value: Tensor) -> None:
        entries = self._entries[call.site.name]
        entries[-1] = entries[-1]._replace(after_hooks=HOST.take(value))

    def play(self, observer: Observer) -> None:
        # An attention kernel that reports its inner results in only some passes counts as fused.
        fused = len({len(entries) for entries in self._entries.values()}) > 1
        for entries in self._entries.values():
            site = entries[0].call.site
            if fused and site.axes == "scores":
                continue
            call = _merged_call([entry.call for entry in entries], fused)
            hooked = [entry.after_hooks for entry in entries if entry.after_hooks is not None]
            observer.computed(call, bool(hooked))
            if hooked:
                observer.replaced(call, join(site, hooked))


def _by_token(call: Call) -> list[int]:
    """The arguments that have a token axis. The others are weights, numbers or absent."""
    return [i for i, arg in enumerate(call.args) if isinstance(arg, Tensor) and arg.ndim > 2]


def _merged_call(calls: Sequence[Call], fused: bool) -> Call:
    last = calls[-1]
    args: list[Any] = list(last.args)
    for index in _by_token(last):
        args[index] = torch.cat([call.args[index] for call in calls], -2)
    sites = {site.holds: site for site in last.unit.sites.values()}
    reported = {
        name: join(sites[cast(Holds, name)], [call.reported[name] for call in calls])
        for name in last.reported
        if not fused and all(name in call.reported for call in calls)
    }
    output = join(last.site, [call.output for call in calls])
    return replace(last, output=output, args=tuple(args), reported=reported)
