"""The ops that another engine's run should have been, with one unit's weights at a time."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.replaying.operation import Operation, Tokens
from llmlab.inspect.verifying.precision import coarsest
from llmlab.inspect.verifying.weights import WrongWeight, wrong_weight
from llmlab.kernels import eager
from llmlab.models.architecture.layout import Param
from llmlab.models.architecture.positions import alibi_slopes
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.steps import STEPS
from llmlab.models.engine.private import Snapshot, reference_settings
from llmlab.models.program.program import Program
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit


class UnitOps(NamedTuple):
    right: list[Operation]  # as the checkpoint has them
    theirs: list[Operation]  # with the engine's roundings, and those of its weights that are sound


class Reference:
    """`wrong_weights` and `unread` fill as units are read."""

    def __init__(self, source: Snapshot, dump: Dump, dtype: torch.dtype) -> None:
        self.spec, self._source, self._dump, self.dtype = source.spec, source, dump, dtype
        self.program = Program(source.spec, reference_settings(source.spec.n_blocks))
        self.sites = self.program.sites
        mask = dump.attention_mask
        real = torch.ones_like(dump.token_ids, dtype=torch.bool) if mask is None else mask
        positions = (real.cumsum(1) - 1).clamp(min=0)
        self.tokens = Tokens(positions, None if real.all() else ~real, dump.prompt_length)
        self.wrong_weights: dict[str, WrongWeight] = {}  # by site
        self.unread: set[str] = set()  # sites whose weights in the engine are not known
        self._sound: set[tuple[str, str]] = set()  # sites, and which of their parameters
        self._held: dict[Unit, UnitOps] = {}

    def unit(self, unit: Unit) -> UnitOps:
        if unit not in self._held:
            self.release()
            sites = self.program.units[unit].sites.values()
            recorded = self._dump.sites
            right, theirs = [], []
            for site in sites:
                if site.axes != "scores" or site.name in recorded:
                    right.append(self._right(site))
                    theirs.append(self._theirs(right[-1]))
            self._held = {unit: UnitOps(right, theirs)}
        return self._held[unit]

    def release(self) -> None:
        """Drop the weights of the unit that was read last."""
        self._held = {}

    def between(self, name: str) -> list[Site]:
        """The unrecorded sites from which this one is recomputed, in order."""
        found: set[str] = set()
        waiting = list(self.sites[name].reads)
        while waiting:
            if (read := waiting.pop()) not in found and read not in self._dump.sites:
                found.add(read)
                waiting += self.sites[read].reads
        return [site for site in self.sites.values() if site.name in found]

    def needed(self, targets: Collection[str]) -> dict[Unit, set[str]]:
        """By unit and in order, the sites that must be recomputed to judge these."""
        wanted = set(targets)
        for name in reversed(self.sites):
            if name in wanted:
                wanted.update(set(self._reads(self.sites[name])) - self._dump.sites.keys())
        by_unit: dict[Unit, set[str]] = {}
        for name, site in self.sites.items():
            if name in wanted:
                by_unit.setdefault(site.unit, set()).add(name)
        return by_unit

    def logits_from(self, start: int, final: Tensor) -> Tensor:
        """Those of the ids from `start` on, which an engine with a cut vocabulary lacks."""
        site, store = self.sites["logits"], self._source.store
        weight, bias = (self._param(site, kind) for kind in ("weight", "bias"))
        rest = [
            None if p is None else store.load(p, HOST, torch.float32)[start:]
            for p in (weight, bias)
        ]
        assert rest[0] is not None
        logits, step = eager.linear(final, rest[0], rest[1]), self.spec.logit_step
        return STEPS[step.op](logits, step.value) if step else logits

    def weights_in(self, units: Iterable[Unit]) -> int:
        return sum(p.numel for unit in units for p in self._source.store.params[unit].values())

    def tensor_name(self, site: Site, kind: str) -> str:
        return self._source.store.params[site.unit][f"{site.module}.{kind}"].name

    def _reads(self, site: Site) -> tuple[str, ...]:
        """Attention is one op, which goes on from those of its inner results that were recorded."""
        if site.op not in ("attention", "softmax"):
            return site.reads
        local = self.program.units[site.unit].sites
        stages = [each.name for each in local.values() if each.axes == "scores"]
        before = stages[: stages.index(site.name)] if site.name in stages else stages
        given = [name for name in before if name in self._dump.sites]
        return (*local["attn.qk"].reads, local["attn.z"].reads[1], *given)

    def _right(self, site: Site) -> Operation:
        spec, bindings = self.spec, self.program.units[site.unit].bindings
        op = "attention" if site.op == "softmax" else site.op or ""
        options = dict(bindings[op].options) if op in bindings else {}
        operation = Operation(
            site=site, op=op, reads=self._reads(site), tokens=self.tokens, dtype=self.dtype
        )
        if op == "attention":
            if spec.alibi:
                scale = options["scale"] if spec.alibi.before_scale else 1.0
                options["slopes"] = alibi_slopes(spec.n_heads, spec.alibi.bias_max) * scale
        elif op == "rope":
            operation = replace(operation, rotary=spec.rotary_of(int(site.unit)))
        elif site.local.endswith("_clipped"):
            operation = replace(operation, op="clip", number=spec.clip_qkv or 0.0)
        elif site.local == "embed" and spec.embed_scale is not None:
            operation = replace(operation, number=spec.embed_scale)
        elif site.local == "logits" and spec.logit_step:
            operation = replace(operation, number=spec.logit_step.value)
        elif op in ("embedding", "linear", "rms_norm", "layer_norm"):
            weight, bias = (self._load(site, kind) for kind in ("weight", "bias"))
            operation = replace(operation, weight=weight, bias=bias, number=spec.eps)
            if site.module == "logits" and "logits" in self._dump.sites:
                skipped = self._dump.token_ids.shape[1] - self._dump.sites["logits"].shape[1]
                operation = replace(operation, skipped=skipped)
        return replace(operation, options=options)

    def _param(self, site: Site, kind: str) -> Param | None:
        return self._source.store.params[site.unit].get(f"{site.module}.{kind}")

    def _load(self, site: Site, kind: str) -> Tensor | None:
        if (param := self._param(site, kind)) is None:
            return None
        if site.module == "embed":
            return self._source.rows("embed.weight", self._dump.token_ids).float()
        return self._used(site, self._source.store.load(param, HOST, torch.float32))

    def _used(self, site: Site, tensor: Tensor) -> Tensor:
        """The part of a whole parameter that the run uses."""
        if site.module == "embed":
            return tensor[self._dump.token_ids]
        if site.module == "logits" and "logits" in self._dump.sites:
            return tensor[: min(self._dump.sites["logits"].shape[-1], self.spec.vocab_size)]
        return tensor

    def _theirs(self, right: Operation) -> Operation:
        arithmetic, site = self._dump.arithmetic, right.site
        if right.op == "attention":
            inner = arithmetic.attention_dtype
            return replace(
                right,
                dtype=coarsest([self.dtype, DTYPES[inner or "float32"]]),
                narrow_sums=inner is not None and site.axes == "heads",
                roundings=(arithmetic.queries, arithmetic.keys, arithmetic.values),
            )
        if right.op == "activation":
            is_gelu = right.options["kind"].startswith("gelu")
            return replace(right, gelu_table=arithmetic.gelu_table and is_gelu)
        if right.weight is None:
            return right
        weight, bias = self._stored(right, "weight"), self._stored(right, "bias")
        is_matrix = right.op in ("linear", "embedding") and weight is None
        return replace(
            right,
            weight=right.weight if weight is None else weight,
            bias=right.bias if bias is None else bias,
            weight_format=arithmetic.weights.get(site.shown_as) if is_matrix else None,
            roundings=(arithmetic.inputs.get(site.shown_as),) if right.op == "linear" else (),
        )

    def _stored(self, right: Operation, kind: str) -> Tensor | None:
        """The engine's own tensor, if it differs from the reference's only as its format must."""
        site, parameters = right.site, self._dump.parameters
        if (param := self._param(site, kind)) is None or site.shown_as in self.wrong_weights:
            return None
        stored = None if parameters is None else parameters.get(site.unit, f"{site.module}.{kind}")
        if stored is None:
            self.unread.add(site.shown_as)
            return None
        if (site.name, kind) not in self._sound:
            ours = getattr(right, kind)
            if site.module == "embed":
                ours = self._source.store.load(param, HOST, torch.float32)
            if wrong := wrong_weight(site, stored, ours):
                self.wrong_weights[site.shown_as] = wrong
                return None
            self._sound.add((site.name, kind))
        return self._used(site, stored.tensor)
