"""Rebuilds the calls of one unit from its log, with the weights and options of either side."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.inspect.comparing.log import Entry, UnitLog
from llmlab.inspect.comparing.window import Window
from llmlab.inspect.judging.errors import judge
from llmlab.inspect.tracing.keeping import join
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.op import Op
from llmlab.kernels.formats.packed import Weight
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.zero_padding import zero_padding
from llmlab.kernels.positions import rotary_tables
from llmlab.models.architecture.outline import Node
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch
from llmlab.models.program.program import UnitProgram
from llmlab.models.weights.experts import numbers_in

_STATE_CELLS = 2**20  # of the recurrent states that are judged at a time


class Side(NamedTuple):
    """A unit as the model has it, or as the reference does."""

    source: Snapshot
    unit: UnitProgram
    dtype: torch.dtype  # of its weights and tables
    weight: Callable[[Param], Weight]
    # If it is set, a call has only its chosen experts' weights from this, and zeros for the rest.
    experts: Callable[[Param, list[int]], Weight] | None = None
    # Allows for the model's formats in a complete call. See `quantised.py`.
    adjust: Callable[[OpCall, Site, Batch], OpCall] | None = None
    damage: Mapping[str, str] = {}  # a clause on each tensor that its format does not explain

    def node(self, site: Site) -> Node | None:
        """A transfer has none."""
        return self.unit.outline.nodes.get(site.local)

    def params(self, site: Site) -> dict[str, Param]:
        """The weights that the site's op takes, by argument, in the formats that it holds."""
        node, params = self.node(site), self.source.store.held(self.unit)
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

    def pieces(self, site: Site, passes: slice) -> Iterator[slice]:
        """A stretch in the parts in which one site is judged. See `recurrence.errors_of`."""
        first, given = passes.start, self.log.passes[passes.start][site.name].given
        if given is None:
            yield passes
            return
        if not self.window.batches[first].past:
            yield slice(first, first := first + 1)
        size = max(1, _STATE_CELLS // given.numel())
        for start in range(first, passes.stop, size):
            yield slice(start, min(start + size, passes.stop))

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
        if node is None or site.axes != "heads" or len(node.op.output_shape(node.shapes)) == 4:
            return value
        return value.transpose(1, 2).flatten(2)

    def beside(self, logged: Logged, wanted: Mapping[str, Tensor]) -> Tensor | None:
        """The reference's values for the same tokens, out of those for the window by local name."""
        site, right = logged.site, wanted.get(logged.site.local)
        if right is None:
            return None
        if site.axes == "state":  # a reference that took the window in one pass has only the last
            unknown = len(self.window.batches) - right.shape[2]
            if logged.passes.stop <= unknown:
                return None
            start = logged.passes.start - unknown
            right = right[:, :, max(start, 0) : logged.passes.stop - unknown]
            return functional.pad(right, (0, 0, max(-start, 0), 0), value=torch.nan)
        right = self.unsplit(site, right)[..., self.window.tokens(logged.passes), :]
        if site.axes == "scores":
            return right[..., : logged.value.shape[-1]]
        # With another k in its config, the reference has nothing that lines up with a routed site.
        return right if right.shape == logged.value.shape or site.holds == "choice" else None

    def completed(self, logged: Logged, side: Side) -> OpCall:
        """The call with that side's weights, numbers, tables and options."""
        site, call, node = logged.site, logged.call, side.node(logged.site)
        if node is None or call.op != node.op.name:  # a softmax on its own has none of those
            return call
        batch = self.window.merged(logged.passes)
        args: dict[str, Any] = dict(zip(node.op.arguments, call.args, strict=True))
        args |= node.numbers
        options = dict(side.unit.options[site.local])
        if node.index:
            rows = side.source.rows(node.weights["weight"], getattr(batch, node.index), side.unit)
            args["rows"] = rows if side.dtype == torch.float32 else rows.to(side.dtype)
        else:
            for name, param in side.params(site).items():
                if param.routed and side.experts:
                    args[name] = side.experts(param, numbers_in(args["chosen"]))
                else:  # attention's sinks are an option
                    (args if name in args else options)[name] = side.weight(param)
        if node.rotary:  # scaling that depends on the length gives each pass its own tables
            batches = self.window.batches[logged.passes] if node.rotary.threshold else [batch]
            tables = zip(*(rotary_tables(node.rotary, b.positions) for b in batches), strict=True)
            args["cos"], args["sin"] = (torch.cat(each, 1).to(side.dtype) for each in tables)
        if call.op == "attention":
            options |= {"padding": batch.padding, "slopes": node.slopes()}
        call = replace(call, args=tuple(args.values()), options=options)
        return side.adjust(call, site, batch) if side.adjust and node.weights else call

    def as_given(self, logged: Logged, model: Side) -> OpCall:
        """The call to hand to the model's kernel, which may round its input itself."""
        return self.completed(logged, model._replace(adjust=None))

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
        for index in op.places("carried"):
            states = [entry.given for entry in entries if entry.given is not None]
            args[index] = torch.cat(states) if states[1:] else states[0]
            args = _without_padding(op, args, self.window.batches[passes.start])
        result = "state" if site.axes == "state" else "z"
        return OpCall(op.name, tuple(args), {}, self.unit.dtype, result)

    def _attention(
        self, site: Site, passes: slice, computed: Tensor, backend: str | None
    ) -> tuple[OpCall, str | None]:
        unit, names = self.unit, list(self.log.passes[passes.start])
        before = [self.window.program.sites[name] for name in names[: names.index(site.name)]]
        inner = {str(each.holds): each.name for each in before if each.axes == "scores"}
        has_sinks = "sinks" in unit.outline.nodes[site.local].weights
        if site.op == "softmax" and "scores" in inner and not has_sinks:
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


def _without_padding(op: Op, args: list[Any], batch: Batch) -> list[Any]:
    """A recurrent op gets zeros at padding, which leave its state empty."""
    if batch.past or batch.padding is None:
        return args
    masks = {3: batch.padding[..., None], 4: batch.padding[:, None, :, None]}
    places = op.places("activation")
    return [zero_padding(x, masks[x.ndim]) if i in places else x for i, x in enumerate(args)]


def _kind(entries: dict[str, Entry]) -> list[tuple[str, str | None]]:
    return [(name, entry.backend) for name, entry in entries.items()]
