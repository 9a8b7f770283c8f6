"""Runs the decoder on tensors: each op through its kernel, then past the observer and the hooks."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from llmlab.errors import UnsupportedError
from llmlab.kernels import positions
from llmlab.kernels.contract.call import mismatch
from llmlab.kernels.contract.plain import not_plain, resolved
from llmlab.kernels.contract.recurrence import as_site
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import INNER_RESULTS
from llmlab.kernels.ops.softmax import pattern_of
from llmlab.kernels.ops.zero_padding import zero_padding
from llmlab.kernels.positions import Alibi, Rotary
from llmlab.models.architecture.machine import At, Index
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec
from llmlab.models.forward.cache_formats import rounded
from llmlab.models.forward.calling import (
    InputGuard,
    PassThrough,
    Stopwatch,
    call_kernel,
    kernel_error,
)
from llmlab.models.forward.crossing import Crossing
from llmlab.models.forward.state import KVCache, RecurrentState, State
from llmlab.models.program.events import Batch, Call, Observer, with_dropped_keys
from llmlab.models.program.hooks import HookFn, check_choice, no_expert, run_hooks
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.weights.experts import numbers_in
from llmlab.models.weights.feed import WeightFeed
from llmlab.nodes import here
from llmlab.placement.memory import Memory
from llmlab.placement.units import Unit

T = TypeVar("T")


@dataclass
class Pass:
    """One pass over the model, under the settings and hooks that held when it began."""

    spec: Spec
    program: Program
    batch: Batch
    feed: WeightFeed
    states: Mapping[Unit, State]
    hooks: Mapping[str, list[HookFn]]
    named: frozenset[str]  # sites that someone asked for by name, and so must occur
    observer: Observer | None
    tapes: dict[Unit, Any] | None = None  # the engine's, if this pass may take the fused path
    tables: dict[Any, Any] = field(default_factory=dict)  # made once for each device and dtype

    @cached_property
    def hooked_units(self) -> set[Unit]:
        return {self.program.sites[name].unit for name in self.hooks}

    def enter(self, unit: Unit) -> "UnitPass":
        here.beat()
        self.feed.enter(self.program.units[unit])
        return UnitPass(self, self.program.units[unit])


class UnitPass:
    """The `Machine` that computes, for one unit in one pass.

    The options that the decoder gives with an op are already in the unit's program, resolved for
    its dtype, so they are taken from there.
    """

    def __init__(self, whole: Pass, program: UnitProgram, memory: Memory | None = None) -> None:
        """`memory` is given for the one that runs the unit's experts on another device."""
        self.whole, self.program = whole, program
        self.batch, self.memory = whole.batch, memory or program.device.compute
        self.stopwatch = None if whole.observer is None else Stopwatch(self.memory)
        self._numbers: list[int] | None = None  # of the chosen experts
        self._apart: tuple[Crossing, UnitPass] | None = None
        if (there := program.experts_device.compute) != self.memory:
            self._apart = Crossing(program, whole.observer), UnitPass(whole, program, there)

    def receive(self, x: Tensor) -> Tensor:
        """Where the residual stream changes device or dtype."""
        if "transfer" not in self.program.sites:
            return x
        # Zeroed, so that what a faulty copy leaves unwritten is the same every time.
        room = self.memory.empty(tuple(x.shape), self.program.dtype).zero_()
        return self.run(At("transfer"), "copy", x, room)

    def run(self, at: At, op: str, *args: Tensor | float | None, **_: Any) -> Tensor:
        site, options = self.program.sites[at.name], self.program.options[at.name]
        if self._apart is not None:
            crossing, experts = self._apart
            args = crossing.inputs(site, args)
            if site.routed:
                return experts.run(at, op, *args)
        kernel = self.program.kernel_at(site)
        out = call_kernel(kernel, site.shown_as, self.memory, args, options, self.stopwatch)
        if site.holds != "choice":
            return self.emit(site, site.shaped(out), kernel.backend, args, options)
        # Later kernels index the weights by these numbers, so a bad one must not reach them.
        n_experts = self.program.site_holding("router logits").width
        if not kernel.ours and (problem := no_expert(out, n_experts)):
            raise kernel_error(kernel, site.name, args, f"returned {problem}")
        out = self.emit(site, out, kernel.backend, args, options)
        if site.name not in self.whole.hooks:
            return out
        check_choice(out, site, self.whole.program)
        return self.memory.take(out)  # the hook may have kept its tensor, to write to it later

    def carry(self, at: At, state: At, op: str, *args: Tensor | None, **_: Any) -> Tensor:
        program, batch, given = self.program, self.batch, list(args)
        if not batch.past and (padding := self.padding()) is not None:
            for index in OPS[op].places("activation"):
                given[index] = self._zeroed(cast(Tensor, given[index]), padding)
        kept = cast(RecurrentState, self.whole.states.get(program.unit) or RecurrentState())
        shape = (len(batch.ids), *program.outline.carried[state.name])
        before, after = kept.pair(state.name, shape, self.memory, batch.past)
        if not program.kernel(op).ours:  # what it fails to write is then the same every time
            after.zero_()
        out = self.run(at, op, *given, before, after)

        site = program.sites[state.name]
        hooked = site.name in self.whole.hooks
        if self.stopwatch:
            self.stopwatch.skip()
        # A hook may keep what it is given, and a later pass writes over this tensor.
        shown = self.memory.claim(as_site(after.clone() if hooked else after))
        how = program.kernel(op).backend, (*given, before, after), program.options[at.name]
        shown = self.emit(site, shown, *how)
        if hooked:
            after.copy_(shown.reshape(shape))
        return out

    def attend(
        self, at: At, inner: tuple[At, ...], q: Tensor, k: Tensor, v: Tensor, **given: Any
    ) -> Tensor:
        kernel, site = self.program.kernel("attention"), self.program.sites[at.name]
        if self.batch.padding is not None and "padding" not in kernel.options:
            raise UnsupportedError(
                f"The attention kernel {kernel.backend!r} lacks the option padding, which prompts "
                "of different lengths need. Add it, or run the prompts one at a time.",
                "attention",
            )
        # A window's cache has dropped the oldest keys. The score sites have a column for every
        # key, and users' kernels may count on that too, so only our fused kernels go without.
        dropped = self.batch.past + q.shape[2] - k.shape[2]
        if dropped and not (kernel.fused and kernel.ours):
            k, v = (self.memory.claim(with_dropped_keys(x, dropped)) for x in (k, v))
            dropped = 0
        options = {
            **self.program.options[at.name],
            "padding": self.padding(dropped),
            "slopes": self.slopes(given.get("slopes"), q.shape[1]),
            "sinks": given.get("sinks"),
        }
        sites = {str(each.holds): self.program.sites[each.name] for each in inner}
        tap = _Tap(self, sites, args := (q, k, v), options)
        z = call_kernel(
            kernel, site.name, self.memory, args, options | {"tap": tap}, self.stopwatch, tap.guard
        )
        for result, each in () if kernel.fused else sites.items():
            if result not in tap.reported and each.name in self.whole.named:
                problem = f"takes tap, but did not report {result!r}"
                raise kernel_error(kernel, each.name, args, problem)
        return self.emit(site, z, kernel.backend, args, options, tap.reported, dropped)

    def show(self, at: At, x: Tensor) -> Tensor:
        if self.stopwatch:
            self.stopwatch.skip()
        return self.emit(self.program.sites[at.name], x, None)

    def remember(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self.batch.past and (padding := self.padding()) is not None:
            k, v = self._zeroed(k, padding), self._zeroed(v, padding)
        cache = cast(KVCache | None, self.whole.states.get(self.program.unit))
        setting = self.program.cache_format
        if cache is not None:
            return cache.extend(k, v, self.memory, self.batch.past, setting)
        if setting is None:
            return k, v
        # A single pass keeps nothing, but must show what the cache's format costs.
        keys = self.memory.claim(rounded(k, setting))
        return keys, keys if v is k else self.memory.claim(rounded(v, setting))

    # A weight may be `Packed`, which the decoder only hands on to a product.

    def weight(self, role: str, *shape: int) -> Any:
        return self.whole.feed.get(self.program, role)

    def experts(self, role: str, chosen: Tensor, *shape: int) -> Any:
        def numbers() -> list[int]:
            self._numbers = self._numbers or numbers_in(chosen)
            return self._numbers

        return self.whole.feed.experts(self.program, role, numbers)

    def rows(self, role: str, index: Index, *shape: int) -> Tensor:
        return self.whole.feed.rows(self.program, role, getattr(self.batch, index))

    def rotary_tables(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        dtype = self.program.dtype

        def make() -> tuple[Tensor, Tensor]:
            cos, sin = positions.rotary_tables(rotary, self.batch.positions)
            return self._send(cos.to(dtype)), self._send(sin.to(dtype))

        return self._table((rotary, dtype), make)

    def rounded(self, number: float) -> float:
        return torch.tensor(number, dtype=self.program.dtype, device="cpu").item()

    def join_heads(self, x: Tensor) -> Tensor:
        return self.memory.claim(x.transpose(1, 2).flatten(2))

    def width(self, x: Tensor) -> int:
        return x.shape[-1]

    def padding(self, first_key: int = 0) -> Tensor | None:
        padding = self.batch.padding
        if padding is None:
            return None
        key = "padding", first_key
        return self._table(key, lambda: self._send(padding[:, first_key:].clone()))

    def slopes(self, alibi: Alibi | None, heads: int) -> Tensor | None:
        if alibi is None:
            return None
        return self._table((alibi, heads), lambda: self._send(positions.alibi_slopes(alibi, heads)))

    def emit(
        self,
        site: Site,
        value: Tensor,
        backend: str | None,
        args: tuple[Any, ...] = (),
        options: Mapping[str, Any] | None = None,
        reported: Mapping[str, Tensor] | None = None,
        dropped: int = 0,
    ) -> Tensor:
        """Show a site's value to the observer and the hooks, and give what the hooks make of it."""
        observer, hooks = self.whole.observer, self.whole.hooks.get(site.name, ())
        if observer is None or self.stopwatch is None:
            return run_hooks(hooks, value, site.name, self.memory) if hooks else value
        how = args, options or {}, dict(reported or {}), dropped
        call = Call(site, self.program, backend, value, self.stopwatch.stop(), *how)
        observer.computed(call, bool(hooks))
        if hooks:
            value = run_hooks(hooks, value, site.name, self.memory)
            observer.replaced(call, value)
        if site.axes == "scores":  # the attention kernel goes on
            self.stopwatch.start()
        return value

    def _zeroed(self, x: Tensor, padding: Tensor) -> Tensor:
        by_token = padding[:, None, :, None] if x.ndim == 4 else padding[..., None]
        return self.memory.claim(zero_padding(x, by_token))

    def _send(self, table: Tensor) -> Tensor:
        """A table that was just made on the CPU, on this unit's device."""
        return self.memory.claim(self.memory.send(table))

    def _table(self, key: object, make: Callable[[], T]) -> T:
        tables = self.whole.tables
        if (self.memory, key) not in tables:
            tables[self.memory, key] = make()
        table: T = tables[self.memory, key]
        return table


class _Tap:
    """The `tap` of one attention call: it makes a site of each result that the kernel reports."""

    def __init__(
        self,
        m: UnitPass,
        sites: Mapping[str, Site],
        args: tuple[Tensor, ...],
        options: dict[str, Any],
    ) -> None:
        self._m, self._sites, self._args, self._options = m, sites, args, options
        kernel = m.program.kernel("attention")
        self._backend = kernel.backend
        self.guard = InputGuard(kernel, args, traced=m.stopwatch is not None)
        self.reported: dict[str, Tensor] = {}

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        (q, k, _), m, order = self._args, self._m, list(self._sites)
        result = stage.removeprefix("attn.")
        if result not in order or any(r in self.reported for r in order[order.index(result) :]):
            raise ValueError(
                f"tap takes {', '.join(INNER_RESULTS)}, once each and in order; got {result!r}"
            )
        if problem := mismatch(value, (*q.shape[:3], k.shape[2]), None, q.device):
            raise ValueError(f"for {result!r}, tap got {problem}")
        value = resolved(value)
        how = self._backend, self._args, self._options, self.reported
        return self._report(
            result, lambda: m.emit(self._sites[result], m.memory.claim(value), *how)
        )

    def softmax(self, scores: Tensor, sinks: Tensor | None = None) -> Tensor:
        m, site, kernel = self._m, self._sites["pattern"], self._m.program.kernel("softmax")
        if "scores" not in self.reported:
            scores = self("scores", scores)
        elif isinstance(scores, Tensor) and not not_plain(scores):  # or `call_kernel` refuses it
            scores = resolved(scores)

        def chosen(x: Tensor) -> Tensor:
            return call_kernel(kernel, site.name, m.memory, (m.memory.claim(x),), {}, m.stopwatch)

        def run() -> Tensor:
            out = m.memory.claim(pattern_of(scores, sinks, chosen))
            backend, reported = kernel.backend, {**self.reported, "scores": scores}
            altered = m.stopwatch and scores is not self.reported["scores"]
            if altered and not scores.amax(-1).isfinite().all():
                # The attention kernel spoiled them after it reported them, so it answers for this.
                backend, reported = self._backend, self.reported
            return m.emit(site, out, backend, self._args, self._options, reported)

        return self._report("pattern", run)

    def _report(self, result: str, run: Callable[[], Tensor]) -> Tensor:
        # A hook may write to q, k or v, which another hook kept. That is not the kernel's doing.
        is_hooked = self._sites[result].name in self._m.whole.hooks
        try:
            with self.guard.paused() if is_hooked else nullcontext():
                self.reported[result] = run()
        except Exception as error:
            raise PassThrough(error) from None
        return self.reported[result]
