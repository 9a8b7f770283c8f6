"""The model that users hold."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from llmlab import colours, markup
from llmlab.errors import LlmlabError
from llmlab.kernels.formats import packable
from llmlab.kernels.timing.workloads import Workload
from llmlab.models.architecture.outline import outline_of
from llmlab.models.architecture.spec import (
    Attention,
    DeltaRule,
    LatentAttention,
    Mamba,
    ShortConv,
    Spec,
)
from llmlab.models.engine.engine import Engine, Move
from llmlab.models.engine.weight_map import Weights
from llmlab.models.generation.prompts import PromptLike
from llmlab.models.generation.run import Generation, Run, Token
from llmlab.models.generation.sampling import Sampling
from llmlab.models.generation.stream import Stream
from llmlab.models.generation.suggested import Suggested
from llmlab.models.planning.needs import outgrows_a_plan
from llmlab.models.planning.plan import place
from llmlab.models.program.choices import choose_kernels, idle_words
from llmlab.models.program.hooks import Hook, HookFn
from llmlab.models.program.settings import Settings
from llmlab.models.program.tables import kernel_table, running
from llmlab.models.program.workloads import workload_of
from llmlab.models.tokenizer import Tokenizer
from llmlab.models.weights.packing import after_edits, check_choice
from llmlab.nodes.cluster import version_notes
from llmlab.placement.parts import experts_runs
from llmlab.placement.placement import Placement, experts_of, preferring, simulated_of
from llmlab.placement.plan import Plan
from llmlab.placement.simulated import simulated_home
from llmlab.placement.units import Selector, Unit, select, selector_for, spans
from llmlab.sizes import format_size

if TYPE_CHECKING:
    import pandas as pd

_RECURRENT = {DeltaRule: "delta rule", Mamba: "Mamba-2", ShortConv: "short convolution"}


@dataclass(frozen=True)
class Internals:
    engine: Engine
    eos_ids: frozenset[int]
    modules: Mapping[Unit, list[str]]  # each unit's modules in transformers' model
    weights_file: Path | None = None  # set if a file was loaded rather than a folder
    suggested: Suggested = field(default_factory=lambda: Suggested({}))
    made_from: dict[str, str | None] = field(default_factory=dict)  # a tiny model's family and seed


class Model:
    """A decoder whose devices, dtypes, kernels and weights can change while it is loaded.

    `llmlab.load` and `llmlab.tiny` make one. `name` is what it was loaded as, `path` is the
    checkpoint's folder, and `tokenizer` (with `encode` and `decode`) is `None` if it has none.
    """

    def __init__(
        self,
        name: str,
        path: Path,
        engine: Engine,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        modules: Mapping[Unit, list[str]],
        weights_file: Path | None = None,
        generation_config: Mapping[str, object] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.name, self.path, self.tokenizer = name, path, tokenizer
        suggested = Suggested(generation_config or {})
        self._engine, self._notes = engine, tuple(notes)
        self._internals = Internals(engine, eos_ids, modules, weights_file, suggested)

    def __call__(self, prompt: PromptLike) -> Tensor:
        """Logits `[batch, tokens, vocab]`. Strings are left-padded; logits there mean nothing."""
        run = start_run(self, prompt, 0, Sampling())
        logits = run.forward(run.next_batch())
        return logits.clone() if simulated_home(logits) else logits

    def generate(
        self,
        prompt: PromptLike,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool = True,
        repetition_penalty: float | None = None,
    ) -> Generation | list[Generation]:
        """Continue a prompt: `model.generate("Once upon").text`. A batch gives a list.

        A temperature of 0 is greedy. `repetition_penalty` is transformers' option, and also applies
        when greedy. Non-finite logits raise `NonFiniteError`.
        """
        sampling = Sampling(temperature, top_k, top_p, seed, stop_at_eos, repetition_penalty)
        run = start_run(self, prompt, max_new_tokens, sampling)
        for _ in run.tokens():
            pass
        generations = run.generations()
        return generations if len(generations) > 1 else generations[0]

    def stream(
        self,
        prompt: PromptLike,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool = True,
        repetition_penalty: float | None = None,
    ) -> Iterator[Token]:
        """`generate`, a token at a time. Settings may change between two; the cache is kept.

        After a `NodeError`, place that node's blocks elsewhere and iterate on.

        for token in model.stream("Once upon"):
            print(token.text, end="")
        """
        sampling = Sampling(temperature, top_k, top_p, seed, stop_at_eos, repetition_penalty)
        return Stream(start_run(self, prompt, max_new_tokens, sampling))

    def hook(self, sites: str | Sequence[str], fn: HookFn) -> AbstractContextManager[None]:
        """Call `fn(tensor, site)` at each matching site. It may return a replacement.

        with model.hook("blocks.*.resid_post", lambda x, site: print(site, x.abs().max())):
            model("Hello")
        """
        return Hook(sites, fn, self._engine.program, self._engine.hooks)

    @property
    def sites(self) -> list[str]:
        """The names that `hook` and `keep` take under the current settings, in execution order."""
        return [site.name for site in self._engine.program.sites.values() if site.exposed]

    @property
    def weights(self) -> Weights:
        """Gets and sets tensors by checkpoint name."""
        return Weights(self._engine)

    @property
    def settings(self) -> Settings:
        """Placement, dtypes, formats and kernel choices, as one immutable value."""
        return self._engine.settings

    @property
    def placement(self) -> Placement:
        """The device of each unit, and of each block's experts: `placement["5.experts"]`."""
        return self.settings.placement

    @property
    def kernels(self) -> "pd.DataFrame":
        """The backend that runs each op in each unit. It is blank where the op does not run."""
        return kernel_table(self._engine.program)

    def apply(self, settings: Settings) -> None:
        """Set placement, dtypes, formats and kernels at once. If it fails, nothing has changed."""
        if not isinstance(settings, Settings):
            raise LlmlabError(
                f"apply takes Settings, not {settings!r:.80}. Get them from model.settings or "
                "llmlab.Settings.from_json."
            )
        wanted = settings.placement
        self._engine.change(
            lambda now: replace(settings, placement=preferring(wanted, simulated_of(now.placement)))
        )

    def place(self, spec: object) -> Move:
        """Move units: `model.place({"0-5": "cuda:0", "6-": "disk"})`. Units not named stay put.

        `spec` is a device, `"auto"`, a plan, or a mapping of selector to device. Experts follow
        their block until they are placed themselves, as by `{"4-7.experts": "disk"}`, and again
        after `{"*.experts": None}`.
        """
        engine = self._engine

        def placed(now: Settings) -> Settings:
            params = {
                unit: {role: after_edits(p, engine.store.overlay) for role, p in own.items()}
                for unit, own in engine.store.params.items()
            }
            if isinstance(spec, Plan) and outgrows_a_plan(engine.spec, params, now, spec.dtype):
                raise LlmlabError(
                    "This plan was made for the checkpoint's formats, and what quantize or "
                    "cast_cache has set takes more room. Undo that first, or pass plan.placement "
                    "to place it regardless."
                )
            return place(now, spec, engine.spec, params, engine.held())

        return engine.change(placed)

    def cast(self, dtype: str | torch.dtype, blocks: Selector = "*") -> None:
        """Set the dtype of units' weights, cache and activations: `model.cast("float32", "6-")`.

        Weights are read again from the checkpoint, so going back up loses nothing.
        """
        self._engine.change(lambda now: now.with_dtype(dtype, blocks))

    def quantize(self, format: str | None, blocks: Selector = "*", *, tensors: str = "*") -> None:
        """Pack matrices in a format: `model.quantize("q4_0", "4-", tensors="*.down_proj.*")`.

        `tensors` is a glob of names in `model.weights`. Each is rounded from the checkpoint's
        values, and `None` goes back to the checkpoint's own format. Norms, biases and routers stay.
        """
        engine = self._engine
        self.settings.with_format(format, blocks, tensors=tensors)  # it checks the arguments
        name = format and packable(format).name
        warning = check_choice(engine.spec, engine.store.params, name, blocks, tensors.strip())
        engine.change(lambda now: now.with_format(format, blocks, tensors=tensors))
        if warning:
            warnings.warn(warning, stacklevel=2)

    def cast_cache(self, format: str | torch.dtype | None, blocks: Selector = "*") -> None:
        """Set what blocks' KV caches hold: `model.cast_cache("q8_0")`.

        It is a dtype, `"fp8"`, `"q8_0"` or `"q4_0"`, and `None` follows the block's dtype.
        Attention sees the rounded keys and values in a prompt too. A cache in use is converted.
        """
        spec = self._engine.spec
        self.settings.with_cache(format, blocks)  # it checks the arguments
        cached = [block for block in range(spec.n_blocks) if outline_of(spec, block).cache]
        named = [unit for unit in select(blocks, spec.n_blocks) if unit in cached]
        if format is not None and not named:
            advice = f'Those that do are "{selector_for(cached)}".' if cached else "No block does."
            raise LlmlabError(
                f"No unit of blocks={blocks!r} has a KV cache. {advice} Recurrent state is always "
                "float32."
            )
        chosen = blocks if format is None else selector_for(named)
        self._engine.change(lambda now: now.with_cache(format, chosen))

    def use_kernels(self, backend: str, *, op: str | None = None, blocks: Selector = "*") -> None:
        """Choose kernels: `model.use_kernels("sdpa", op="attention", blocks="5-")`.

        Without `op`, it is every op that the backend has. `"auto"` restores the automatic choice.
        """
        spec = self._engine.spec
        self._engine.change(lambda now: choose_kernels(now, spec, backend, op, blocks))
        if words := idle_words(self._engine.program, spec, backend, op, blocks):
            warnings.warn(words, stacklevel=2)

    def close(self) -> None:
        """Free the weights, and end the actors on Ray nodes that no other model uses.

        The model cannot run after this. It also happens once nothing refers to the model.
        """
        self._engine.close()

    def _workload_(self, op: str) -> Workload:
        """The protocol through which `llmlab.kernels.bench` learns this model's shapes."""
        engine = self._engine
        return workload_of(self.name, engine.spec, engine.last_program, engine.store.held, op)

    def __repr__(self) -> str:
        spec, dtypes = self._engine.spec, ", ".join(dict.fromkeys(self.settings.dtypes.values()))
        packed = "".join(f", {name} {words}" for name, words in formats_of(self._engine).items())
        blocks = f"{spec.family}, {spec.n_blocks} blocks, {dtypes}{packed}"
        return "\n".join([f"<{self.name}: {blocks}, {self.placement}>", *self._all_notes()])

    def _repr_html_(self) -> str:
        spec, engine = self._engine.spec, self._engine
        params = {param for unit in engine.store.params.values() for param in unit.values()}
        size = f"{sum(param.numel for param in params) / 1e6:,.1f}M parameters"
        shape = ", ".join([f"{spec.n_blocks} blocks", f"width {spec.d_model:,}", *_parts(spec)])
        rows = running(engine.program)
        words = {name: spans(row) for name, row in rows.items()}
        held = format_size(sum(engine.weight_bytes(engine.program.units.values()).values()))
        words |= formats_of(engine, by_unit=True) | {"weights take": held}
        for selector, device in experts_runs(experts_of(self.placement)):
            words["device"] += f"; {device.label} for {selector}"
        return (
            markup.verdict(self.name, colours.GREY, f"{spec.family}: {shape}, {size}")
            + markup.device_strip(list(rows["device"].values()))
            + markup.table([], [*words.items(), *(("note", note) for note in self._all_notes())])
        )

    def _all_notes(self) -> list[str]:
        return [*self._notes, *version_notes(self._engine.last_program.nodes)]


def formats_of(engine: Engine, *, by_unit: bool = False) -> dict[str, str]:
    """Words for the formats of packed weights and of caches, if there are any."""
    units = engine.program.units
    weights = {
        name: {p.format.name for p in engine.store.held(unit).values() if p.format}
        for name, unit in units.items()
    }
    caches = {
        name: {unit.cache_format} if unit.cache_format and unit.outline.cache else set()
        for name, unit in units.items()
    }
    found = {}
    for what, row in (("weights in", weights), ("KV cache in", caches)):
        where = {
            format: selector_for(unit for unit in row if format in row[unit])
            for format in sorted(set().union(*row.values()))
        }
        if where and by_unit:
            found[what] = "; ".join(f"{format} for {units}" for format, units in where.items())
        elif where:
            found[what] = "/".join(where)
    return found


def _parts(spec: Spec) -> list[str]:
    """Its kinds of mixer and of mixture, in a few words each."""
    words = []
    for block in spec.blocks:
        match block.mixer:
            case Attention(n_heads=heads):
                words.append(f"{heads} heads")
            case LatentAttention(n_heads=heads):
                words.append(f"{heads} heads of latent attention")
            case DeltaRule() | Mamba() | ShortConv():
                words.append(_RECURRENT[type(block.mixer)])
        if block.experts:
            words.append(f"{block.experts.router.k} of {block.experts.router.n_experts} experts")
    return list(dict.fromkeys(words))


# What the tools need of a model, and users do not.


def internals_of(model: Model) -> Internals:
    return model._internals


def engine_of(model: Model) -> Engine:
    return model._internals.engine


def start_run(model: Model, prompt: PromptLike, max_new_tokens: int, sampling: Sampling) -> Run:
    inner = internals_of(model)
    inner.engine.require_open()
    run = Run(inner.engine, model.tokenizer, inner.eos_ids, prompt, max_new_tokens, sampling)
    if run.max_new_tokens:
        inner.suggested.warn_of_unapplied(model.name, run.sampling)
    return run


def token_text_of(model: Model) -> Callable[[int], str]:
    """A function from a token's id to its text, which is empty if there is no tokenizer."""
    return lambda token_id: model.tokenizer.token_text(token_id) if model.tokenizer else ""
