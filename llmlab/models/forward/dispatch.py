"""Runs the decoder's steps: each through its kernel, then past the observer and the hooks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor

from llmlab.errors import UnsupportedError
from llmlab.kernels.ops import mismatch
from llmlab.models.architecture import positions
from llmlab.models.architecture.spec import Rotary, Spec
from llmlab.models.architecture.steps import STEPS
from llmlab.models.forward.calling import PassThrough, Stopwatch, call_kernel, kernel_error
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.hooks import HookFn, run_hooks
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.weights.feed import WeightFeed
from llmlab.placement.units import Unit

T = TypeVar("T")
_STAGES = ("qk", "scores", "pattern")


@dataclass
class Pass:
    """One pass over the model, under the settings and hooks that held when it began."""

    spec: Spec
    program: Program
    batch: Batch
    feed: WeightFeed
    hooks: Mapping[str, list[HookFn]]
    named: frozenset[str]  # sites that someone asked for by name, and so must occur
    observer: Observer | None
    tapes: dict[Unit, Any] | None = None  # the engine's, if this pass may replay blocks
    tables: dict[Any, Any] = field(default_factory=dict)  # made once for each device and dtype

    @cached_property
    def hooked_units(self) -> set[Unit]:
        return {self.program.sites[name].unit for name in self.hooks}

    def enter(self, unit: Unit) -> "UnitPass":
        self.feed.enter(self.program.units[unit])
        return UnitPass(self, self.program.units[unit])


class UnitPass:
    """What the decoder works with inside one unit. Sites go by their local names."""

    def __init__(self, whole: Pass, unit: UnitProgram) -> None:
        self.whole, self.unit = whole, unit
        self.spec, self.batch, self.memory = whole.spec, whole.batch, unit.device.compute
        self.own = self.memory.claim
        self._stopwatch = None if whole.observer is None else Stopwatch(self.memory)

    def weight(self, role: str) -> Tensor | None:
        return self.whole.feed.get(self.unit, role)

    def lookup(self, site: str, ids: Tensor) -> Tensor:
        rows = self.whole.feed.rows(self.unit, f"{self.unit.sites[site].module}.weight", ids)
        self._start_clock()
        return self._emit(site, rows, "eager", (ids,))

    def step(self, site: str, x: Tensor, value: float) -> Tensor:
        self._start_clock()
        out = self.own(STEPS[str(self.unit.sites[site].op)](x, value))
        return self._emit(site, out, "eager", (x, value))

    def show(self, site: str, x: Tensor) -> Tensor:
        """A site that no kernel computes."""
        if self._stopwatch:
            self._stopwatch.skip()
        return self._emit(site, x, None)

    def receive(self, x: Tensor) -> Tensor:
        """The one place where activations change device or dtype."""
        if "transfer" not in self.unit.sites:
            return x
        # Zeroed, so that what a faulty copy leaves unwritten is the same every time.
        return self.op("transfer", x, self.memory.empty(tuple(x.shape), self.unit.dtype).zero_())

    def op(self, site: str, *args: Any) -> Tensor:
        info = self.unit.sites[site]
        binding = self.unit.bindings[str(info.op)]
        out = call_kernel(
            binding.kernel,
            info.part_of or info.name,
            self.memory,
            args,
            binding.options,
            stopwatch=self._stopwatch,
        )
        return self._emit(site, info.shaped(out), binding.kernel.backend, args, binding.options)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None) -> Tensor:
        binding, name = self.unit.bindings["attention"], self.unit.sites["attn.z"].name
        kernel, args = binding.kernel, (q, k, v)
        if padding is not None and "padding" not in kernel.options:
            raise UnsupportedError(
                f"The attention kernel {kernel.backend!r} lacks the option padding, which prompts "
                "of different lengths need. Add it, or run the prompts one at a time.",
                "attention",
            )
        options = {**binding.options, "padding": padding, "slopes": self.slopes()}
        tap = _Tap(self, args, options)
        z = call_kernel(
            kernel, name, self.memory, args, {**options, "tap": tap}, stopwatch=self._stopwatch
        )
        for stage in () if kernel.fused else _STAGES:
            site = self.unit.sites[f"attn.{stage}"].name
            if stage not in tap.stages and site in self.whole.named:
                raise kernel_error(kernel, site, args, f"takes tap, but did not report {stage!r}")
        return self._emit("attn.z", z, kernel.backend, args, options, tap.stages)

    def rotary_tables(self, rotary: Rotary | None = None) -> tuple[Tensor, ...]:
        """By default this block's."""
        rotary, dtype = rotary or self.spec.rotary_of(int(self.unit.unit)), self.unit.dtype
        assert rotary is not None

        def make() -> tuple[Tensor, ...]:
            tables = positions.rotary_tables(rotary, self.batch.positions)
            return tuple(self._send(table.to(dtype)) for table in tables)

        return self._table((rotary, dtype), make)

    def padding(self) -> Tensor | None:
        padding = self.batch.padding
        if padding is None:
            return None
        return self._table("padding", lambda: self._send(padding.clone()))

    def slopes(self) -> Tensor | None:
        alibi = self.spec.alibi
        if alibi is None:
            return None
        scale = self.spec.attention_scale(int(self.unit.unit)) if alibi.before_scale else 1.0
        return self._table(
            ("slopes", scale),
            lambda: self._send(positions.alibi_slopes(self.spec.n_heads, alibi.bias_max) * scale),
        )

    def _send(self, table: Tensor) -> Tensor:
        """A table that was just made on the CPU, on this unit's device."""
        return self.own(self.memory.send(table))

    def _table(self, key: object, make: Callable[[], T]) -> T:
        tables = self.whole.tables
        if (self.memory, key) not in tables:
            tables[self.memory, key] = make()
        table: T = tables[self.memory, key]
        return table

    def _start_clock(self) -> None:
        if self._stopwatch:
            self._stopwatch.start()

    def _emit(
        self,
        local: str,
        value: Tensor,
        backend: str | None,
        args: tuple[Any, ...] = (),
        options: Mapping[str, Any] | None = None,
        stages: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        site, observer = self.unit.sites[local], self.whole.observer
        hooks = self.whole.hooks.get(site.name, ())
        if observer is None or self._stopwatch is None:
            return run_hooks(hooks, value, site.name, self.memory) if hooks else value
        span = self._stopwatch.stop()
        call = Call(site, self.unit, backend, value, span, args, options or {}, dict(stages or {}))
        observer.computed(call, bool(hooks))
        if hooks:
            value = run_hooks(hooks, value, site.name, self.memory)
            observer.replaced(call, value)
        if site.axes == "scores":  # the attention kernel goes on
            self._start_clock()
        return value


class _Tap:
    """The `tap` of one attention call."""

    def __init__(self, unit: UnitPass, args: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        self._p, self._args, self._options = unit, args, options
        self.stages: dict[str, Tensor] = {}

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        q, k, _ = self._args
        stage = stage.removeprefix("attn.")
        if stage not in _STAGES or any(s in self.stages for s in _STAGES[_STAGES.index(stage) :]):
            raise ValueError(
                f"tap takes {', '.join(_STAGES)}, once each and in order; got {stage!r}"
            )
        if problem := mismatch(value, (*q.shape[:3], k.shape[2]), None, q.device):
            raise ValueError(f"for {stage!r}, tap got {problem}")
        backend = self._p.unit.bindings["attention"].kernel.backend
        return self._report(
            stage,
            lambda: self._p._emit(
                f"attn.{stage}", self._p.own(value), backend, self._args, self._options, self.stages
            ),
        )

    def softmax(self, scores: Tensor) -> Tensor:
        p = self._p
        kernel, name = p.unit.bindings["softmax"].kernel, p.unit.sites["attn.pattern"].name
        if "scores" not in self.stages:
            scores = self("scores", scores)

        def run() -> Tensor:
            out = call_kernel(kernel, name, p.memory, (p.own(scores),), {}, stopwatch=p._stopwatch)
            backend, stages = kernel.backend, {**self.stages, "scores": scores}
            altered = p._stopwatch and scores is not self.stages["scores"]
            if altered and not scores.amax(-1).isfinite().all():
                # The attention kernel spoiled them after it reported them, so it answers for this.
                backend, stages = p.unit.bindings["attention"].kernel.backend, self.stages
            return p._emit("attn.pattern", out, backend, self._args, self._options, stages)

        return self._report("pattern", run)

    def _report(self, stage: str, run: Callable[[], Tensor]) -> Tensor:
        try:
            self.stages[stage] = run()
        except Exception as error:
            raise PassThrough(error) from None
        return self.stages[stage]
