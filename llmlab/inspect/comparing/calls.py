"""Rebuilds the calls of one unit from its log, with the weights and options of either side."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.comparing.log import Entry, UnitLog
from llmlab.inspect.comparing.window import Window
from llmlab.inspect.judging.errors import judge
from llmlab.inspect.tracing.keeping import join
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops import OPS
from llmlab.kernels.positions import rotary_tables
from llmlab.models.architecture.outline import Node
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.program import UnitProgram


class Side(NamedTuple):
    """A unit as the model has it, or as the reference does."""

    source: Snapshot
    unit: UnitProgram
    dtype: torch.dtype  # of its weights and tables
    weight: Callable[[Param], Tensor]

    def node(self, site: Site) -> Node | None:
        """A transfer has none."""
        return self.unit.outline.nodes.get(site.local)

    def params(self, site: Site) -> dict[str, Param]:
        """The weights that the site's op takes, by argument."""
        node, params = self.node(site), self.source.store.params[site.unit]
        roles = node.weights.items() if node else ()
        return {name: params[role] for name, role in roles if role in params}


class Logged(NamedTuple):
    """A site over some passes. The call has its activations, and `None` for its other arguments."""

    site: Site
    passes: slice
    call: OpCall
    backend: str | None
    value: Tensor  # as its kernel returns it: a projection is not split into heads
    before_hooks: Tensor


class UnitCalls:
    def __init__(self, window: Window, unit: UnitProgram, log: UnitLog, x: Tensor | None) -> None:
        """`x` is the unit's input at all of the window's tokens."""
        self.window, self.unit, self.log, self._input = window, unit, log, x
        self._joined: dict[tuple[str, int, int], Tensor] = {}

    @property
    def output(self) -> Tensor:
        return self._value(self.unit.last_site.name, slice(0, len(self.log.passes)))

    def stretches(self) -> Iterator[slice]:
        """Runs of passes that can be judged as one.

        An attention kernel may report its inner results in some passes only. And from a key that is
        not finite on, a row's attention cannot be judged, which must not affect the passes before.
        """
        window, first = self.window, 0
        spoiled = [0] * len(window.batches)
        if self.log.cached is not None and window.batches[1:]:
            k, v = (x[:, :, window.batches[0].past :] for x in self.log.cached)
            bad = ~(k.isfinite() & v.isfinite()).all(3).all(1)
            rows = (bad.cumsum(1) > 0).sum(0).tolist()
            spoiled = [rows[end - 1] for end in window.starts[1:]]
        kinds = zip(map(_kind, self.log.passes), spoiled, strict=True)
        for _, group in groupby(kinds):
            yield slice(first, first := first + len(list(group)))

    def sites(self, passes: slice) -> list[Site]:
        return [self.window.program.sites[name] for name in self.log.passes[passes.start]]

    def logged(self, site: Site, passes: slice) -> Logged:
        entries = [each[site.name] for each in self.log.passes[passes]]
        value = computed = self._value(site.name, passes)
        if any(entry.before_hooks is not None for entry in entries):
            parts = [e.value if e.before_hooks is None else e.before_hooks for e in entries]
            computed = join(site, parts)
        backend = entries[0].backend
        if site.op in ("attention", "softmax"):
            call, backend = self._attention(site, passes, computed, backend)
        else:
            call = self._call(site, passes, entries)
        return Logged(
            site, passes, call, backend, *(self.unsplit(site, x) for x in (value, computed))
        )

    def unsplit(self, site: Site, value: Tensor) -> Tensor:
        node = self.unit.outline.nodes.get(site.local)
        is_split = node is not None and len(node.shapes[0]) == 3 and value.ndim == 4
        return value.transpose(1, 2).flatten(2) if is_split else value

    def completed(self, logged: Logged, side: Side) -> OpCall:
        """The call with that side's weights, numbers, tables and options."""
        site, call, node = logged.site, logged.call, side.node(logged.site)
        if node is None or call.op != node.op.name:  # a softmax on its own has none of those
            return call
        batch = self.window.merged(logged.passes)
        args: dict[str, Any] = dict(zip(node.op.arguments, call.args, strict=True))
        args |= node.numbers
        if node.index:
            args["rows"] = side.source.rows(node.weights["weight"], getattr(batch, node.index))
            args["rows"] = (
                args["rows"] if side.dtype == torch.float32 else args["rows"].to(side.dtype)
            )
        else:
            args |= {name: side.weight(param) for name, param in side.params(site).items()}
        if node.rotary:  # scaling that depends on the length gives each pass its own tables
            batches = self.window.batches[logged.passes] if node.rotary.threshold else [batch]
            tables = zip(*(rotary_tables(node.rotary, b.positions) for b in batches), strict=True)
            args["cos"], args["sin"] = (torch.cat(each, 1).to(side.dtype) for each in tables)
        options = dict(side.unit.options[site.local])
        if call.op == "attention":
            options |= {"padding": batch.padding, "slopes": node.slopes()}
        return replace(call, args=tuple(args.values()), options=options)

    def _value(self, name: str, passes: slice) -> Tensor:
        if name not in self.log.passes[passes.start]:
            assert self._input is not None
            return self._input[:, self.window.tokens(passes)]
        key = name, passes.start, passes.stop
        if key not in self._joined:
            parts = [each[name].value for each in self.log.passes[passes]]
            site = self.window.program.sites[name]
            self._joined[key] = join(site, parts) if parts[1:] else parts[0]
        return self._joined[key]

    def _read(self, reader: Site, name: str, passes: slice) -> Tensor:
        """A value as an op got it."""
        logs = self.log.passes[passes]
        if not any(name in each[reader.name].altered for each in logs):
            return self._value(name, passes)
        parts = [each[reader.name].altered.get(name, each[name].value) for each in logs]
        return join(self.window.program.sites[name], parts)

    def _call(self, site: Site, passes: slice, entries: list[Entry]) -> OpCall:
        op, node = OPS[site.op or ""], self.unit.outline.nodes.get(site.local)
        args: list[Any] = [None] * len(op.arguments)
        for index, name in zip(op.places("activation"), site.reads, strict=False):
            x = self._read(site, name, passes)
            is_joined = node is not None and x.ndim > len(node.shapes[index])
            args[index] = x.transpose(1, 2).flatten(2) if is_joined else x
        if op.output_index is not None:
            args[op.output_index] = torch.zeros_like(args[0], dtype=self.unit.dtype)
        return OpCall(op.name, tuple(args), {}, self.unit.dtype)

    def _attention(
        self, site: Site, passes: slice, computed: Tensor, backend: str | None
    ) -> tuple[OpCall, str | None]:
        unit, names = self.unit, list(self.log.passes[passes.start])
        before = [self.window.program.sites[name] for name in names[: names.index(site.name)]]
        inner = {str(each.holds): each.name for each in before if each.axes == "scores"}
        if site.op == "softmax" and "scores" in inner:
            given = self._read(site, inner["scores"], passes)
            softmax = OpCall("softmax", (given,), {}, unit.dtype)
            chosen = backend == unit.kernel("softmax").backend
            # An attention kernel answers for what it does to the scores after it reports them.
            intact = given is self._value(inner["scores"], passes)
            if chosen and (intact or judge(softmax, computed).excess.max() > 1):
                return softmax, backend
        assert self.log.cached is not None
        last = self.window.batches[passes.stop - 1]
        k, v = (x[:, :, : last.past + last.ids.shape[1]] for x in self.log.cached)
        q = self._read(site, unit.attended[0].name, passes)
        reported = {result: self._value(name, passes) for result, name in inner.items()}
        call = OpCall("attention", (q, k, v), {}, unit.dtype, str(site.holds), reported)
        return call, unit.kernel("attention").backend


def _kind(entries: dict[str, Entry]) -> list[tuple[str, str | None]]:
    return [(name, entry.backend) for name, entry in entries.items()]
