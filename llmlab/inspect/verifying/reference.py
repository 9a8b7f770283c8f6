"""The ops that another engine's run should have been, with one unit's weights at a time."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.replaying.allowance import PRODUCTS
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.replaying.replay import Replay
from llmlab.inspect.verifying import riders
from llmlab.inspect.verifying.precision import coarsest
from llmlab.inspect.verifying.weights import WrongWeight, wrong_weight
from llmlab.kernels.contract.misreading import Tokens
from llmlab.models.architecture.outline import Node
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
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
        self._sources = riders.sources(self.program, dump.sites)
        # A site that is cut out of a stream reads the site that made its values.
        self.sites = self.program.sites | {
            name: replace(self.program.sites[name], reads=(source.site,))
            for name, source in self._sources.items()
        }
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
                if site.axes not in ("scores", "state") or site.name in recorded:
                    right.append(self._right(site))
                    theirs.append(self._theirs(right[-1]))
            self._held = {unit: UnitOps(right, theirs)}
        return self._held[unit]

    def replay(
        self, recorded: Mapping[str, Tensor], copies: int, *, every_choice: bool = False
    ) -> Replay:
        entering = (next(iter(unit.sites.values())).name for unit in self.program.units.values())
        passed_on = {
            site.reads[0]: site.name
            for site in map(self.sites.__getitem__, entering)
            if site.holds == "residual" and self.sites[site.reads[0]].holds != "stream"
        }
        read = (self.sites[source.site] for source in self._sources.values())
        lasting = {site.name for site in read if site.name not in passed_on or site.block is None}
        return Replay(recorded, copies, passed_on, lasting, every_choice=every_choice)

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
        x = final
        for site in self.program.units["head"].sites.values():
            if site.holds in ("raw logits", "logits"):
                rest = {name: self._load(site, name)[start:] for name in self._params(site)}
                x = self._bare(site).with_constants(**rest).run([x])
        return x

    def weights_in(self, units: Iterable[Unit]) -> int:
        return sum(p.numel for unit in units for p in self._source.store.params[unit].values())

    def tensor_name(self, site: Site, argument: str, expert: int | None = None) -> str:
        param = self._params(site)[argument]
        return param.names[expert] if param.scattered and expert is not None else param.name

    def node(self, site: Site) -> Node:
        return self.program.units[site.unit].outline.nodes[site.local]

    def _params(self, site: Site) -> dict[str, Param]:
        """The weights that the site's op takes in this model, by argument."""
        params, roles = self._source.store.params[site.unit], self.node(site).weights
        if site.holds in ("qk", "scores"):  # attention's sinks come in after these
            return {}
        return {name: params[role] for name, role in roles.items() if role in params}

    def _reads(self, site: Site) -> tuple[str, ...]:
        """Attention is one op, which goes on from those of its inner results that were recorded."""
        if self.node(site).op.name != "attention":
            return site.reads
        unit = self.program.units[site.unit]
        inner = [each.name for each in unit.sites.values() if each.axes == "scores"]
        before = inner[: inner.index(site.name)] if site.name in inner else inner
        given = [name for name in before if name in self._dump.sites]
        return (*(each.name for each in unit.attended), *given)

    def _bare(self, site: Site) -> Operation:
        """The site's op, without its weights."""
        node, reads = self.node(site), self._reads(site)
        options = dict(self.program.units[site.unit].options[site.local])
        if options.get("slopes"):
            options["slopes"] = node.slopes()
        if options.get("sinks"):  # a weight, which comes later if the site needs it
            options["sinks"] = None
        is_attention = node.op.name == "attention"
        taken = [
            shape for shape in map(node.shapes.__getitem__, node.op.places("activation")) if shape
        ]
        return Operation(
            site=site,
            op=node.op.name,
            reads=reads,
            reported=tuple(str(self.sites[name].holds) for name in reads[3:] if is_attention),
            joins=tuple(
                slot
                for slot, (name, shape) in enumerate(zip(reads, taken, strict=False))
                if self.sites[name].axes == "heads" and len(shape) == 3
            ),
            n_inputs=len(reads),
            width=site.width,
            tokens=self.tokens,
            dtype=self.dtype,
            constants=node.numbers,
            options=options,
            rotary=node.rotary,
        )

    def _right(self, site: Site) -> Operation:
        operation, node = self._bare(site), self.node(site)
        if node.index == "ids":  # the other rows are never read
            rows = self._source.rows(node.weights["weight"], self._dump.token_ids)
            return operation.with_constants(weight=rows.float())
        weights = {name: self._used(site, self._load(site, name)) for name in self._params(site)}
        if weights and (logits := self._their_logits(site)) is not None:
            operation = replace(operation, skipped=self._dump.token_ids.shape[1] - logits.shape[1])
        return _with_weights(operation, weights)

    def _load(self, site: Site, argument: str) -> Tensor:
        return self._source.store.load(self._params(site)[argument], HOST, torch.float32)

    def _their_logits(self, site: Site) -> Tensor | None:
        """The recorded logits, if the site is on the way from the last norm to those."""
        is_last = site.holds in ("raw logits", "logits")
        return self._dump.sites.get(site.shown_as) if is_last else None

    def _used(self, site: Site, tensor: Tensor) -> Tensor:
        """The part of a whole parameter that the run uses."""
        if self.node(site).index == "ids":
            return tensor[self._dump.token_ids]
        if (logits := self._their_logits(site)) is not None:
            return tensor[: min(logits.shape[-1], self.spec.vocab_size)]
        return tensor

    def _theirs(self, right: Operation) -> Operation:
        arithmetic, site = self._dump.arithmetic, right.site
        if source := self._sources.get(site.name):
            return replace(
                right.with_constants(start=source.start),
                site=self.sites[site.name],
                reads=(source.site,),
                joins=(0,) * (self.sites[source.site].axes == "heads"),
            )
        stored = {name: self._stored(right, name) for name in self._params(site)}
        own = _with_weights(right, {name: x for name, x in stored.items() if x is not None})
        if right.op == "attention":
            inner = arithmetic.attention_dtype
            return replace(
                own,
                dtype=coarsest([self.dtype, DTYPES[inner or "float32"]]),
                narrow_sums=inner is not None and site.axes == "heads",
                roundings=(arithmetic.queries, arithmetic.keys, arithmetic.values),
            )
        if right.op == "activation":
            is_gelu = right.options["kind"].startswith("gelu")
            return replace(right, gelu_table=arithmetic.gelu_table and is_gelu)
        if not stored:
            return right
        is_matrix = right.op in (*PRODUCTS, "embedding") and stored["weight"] is None
        return replace(
            own,
            weight_format=arithmetic.weights.get(site.shown_as) if is_matrix else None,
            roundings=(arithmetic.inputs.get(site.shown_as),) if right.op in PRODUCTS else (),
        )

    def _stored(self, right: Operation, argument: str) -> Tensor | None:
        """The engine's own tensor, if it differs from the reference's only as its format must."""
        site, parameters, node = right.site, self._dump.parameters, self.node(right.site)
        if site.shown_as in self.wrong_weights:
            return None
        stored = None if parameters is None else parameters.get(site.unit, node.weights[argument])
        if stored is None:
            self.unread.add(site.shown_as)
            return None
        if (site.name, argument) not in self._sound:
            held = {**right.options, **right.constants}[argument]
            ours = self._load(site, argument) if node.index == "ids" else held
            if wrong := wrong_weight(site, stored, ours):
                self.wrong_weights[site.shown_as] = wrong
                return None
            self._sound.add((site.name, argument))
        return self._used(site, stored.tensor)


def _with_weights(operation: Operation, weights: Mapping[str, Tensor]) -> Operation:
    """Attention takes its weights, the sinks, as an option."""
    if operation.op == "attention":
        return operation.with_options(**weights)
    return operation.with_constants(**weights)
