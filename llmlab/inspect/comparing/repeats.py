"""The figures of a comparison that take further runs on its tokens: `blame` and `free_kl`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.checkpoints import Checkpoints
from llmlab.inspect.comparing.comparison_record import Blamed
from llmlab.inspect.comparing.lending import Borrowing
from llmlab.inspect.comparing.references import LiveReference
from llmlab.inspect.comparing.routing import Routing, Steered
from llmlab.inspect.reruns import Trials
from llmlab.kernels.formats.packed import Format
from llmlab.kernels.registry import Known
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.program.settings import Settings
from llmlab.models.weights.store import WeightStore
from llmlab.placement.placement import devices_of, experts_of
from llmlab.placement.units import Selector, Unit, UnitMap, describe_unit, select
from llmlab.progress import progress_line


@dataclass(frozen=True)
class Repeats:
    source: Snapshot
    settings: Settings
    other: LiveReference
    batches: Sequence[Batch]
    known: Known  # the kernels that the comparison had
    changed: bool  # whether the model's settings or weights changed during the run

    def blame(self, wanted: Sequence[Tensor], routing: Routing) -> tuple[float, dict[Unit, float]]:
        """The KL as it is, and with each unit in turn taken from the reference.

        Every run is given the choices of experts that the reference was given for `wanted`.
        """
        self._require_unchanged("blame")
        settings, theirs = self.settings, self.other.settings
        trials = Trials(Steered(self.source, routing), self.batches, wanted, self.known)
        lender = Steered(self.other.source, routing)
        with progress_line("blame", " runs", total=1 + len(settings.dtypes)) as tick:
            tick("as it is")
            before, after = trials.kl(settings), {}
            for unit in settings.dtypes:
                tick(describe_unit(unit))
                mixed = settings.with_dtype(theirs.dtypes[unit], unit)
                mixed = mixed.with_placement({unit: devices_of(theirs.placement)[unit]})
                if isinstance(unit, int) and self.source.spec.blocks[unit].experts:
                    device = experts_of(theirs.placement).get(unit)
                    mixed = mixed.with_placement({f"{unit}.experts": device})
                for op, choices in theirs.kernels.items():
                    mixed = mixed.with_kernels(choices[unit], op=op, blocks=unit)
                formats = UnitMap({**mixed.formats, unit: theirs.formats[unit]}.values())
                caches = UnitMap({**mixed.caches, unit: theirs.caches[unit]}.values())
                mixed = replace(mixed, formats=formats, caches=caches)
                after[unit] = trials.kl(mixed, {unit: lender})
        return before, after

    def blame_by_tensor(
        self, wanted: Sequence[Tensor], routing: Routing, blocks: Selector
    ) -> tuple[float, dict[Blamed, float]]:
        """As `blame`, with one tensor or one cache's format at a time."""
        self._require_unchanged("blame")
        settings, other, source = self.settings, self.other, Steered(self.source, routing)
        program = Program(source.spec, settings, self.known)
        trials, after = Trials(source, self.batches, wanted, self.known), {}
        with progress_line("blame", " runs") as tick:
            tick("as it is")
            before = trials.kl(settings)
            for unit in select(blocks, source.spec.n_blocks):
                ours, theirs = program.units[unit], other.program.units[unit]
                for blamed, roles in self._differing(program, unit).items():
                    tick(blamed.tensor)
                    borrowing = Borrowing(source, other.source, theirs, roles)
                    after[blamed] = trials.kl(settings, {unit: borrowing})
                if ours.outline.cache and ours.cache_format != theirs.cache_format:
                    format = ours.cache_format or settings.dtypes[unit]
                    tick((blamed := Blamed(f"KV cache of block {unit}", unit, format)).tensor)
                    after[blamed] = trials.kl(settings.with_cache(theirs.cache_format, unit))
        return before, after

    def _differing(self, program: Program, unit: Unit) -> dict[Blamed, list[str]]:
        """The unit's tensors whose format or values are not the reference's, with their roles."""
        store, found = self.other.source.store, defaultdict(list)
        if node := program.units[unit].device.node:
            store.checkpoint.prove(self.source.link_to(node), [unit])
        formats = {role: p.format for role, p in store.held(self.other.program.units[unit]).items()}
        held = self.source.store.held(program.units[unit])
        for role in self.source.at(program, unit, _roles_that_differ, store, formats):
            format = each.name if (each := held[role].format) else self.settings.dtypes[unit]
            found[Blamed(held[role].name, unit, format)].append(role)
        return found

    def free_kl(self) -> float:
        self._require_unchanged("free_kl")
        program, values = self.other.program, list[Tensor]()
        with progress_line("free_kl", " units", total=len(program.units)) as tick:
            for unit in program.units:
                tick(describe_unit(unit))
                values = self.other.source.run_steps(program, unit, self.batches, values)
            wanted = [logits.cpu() for logits in values]
            return Trials(self.source, self.batches, wanted, self.known).kl(self.settings)

    def _require_unchanged(self, figure: str) -> None:
        if self.changed:
            raise LlmlabError(
                f"The model's settings or weights changed during this run, so {figure} cannot "
                "repeat it. Compare again with the model as it is now."
            )


def _roles_that_differ(
    source: Snapshot, unit: UnitProgram, theirs: WeightStore, formats: Mapping[str, Format | None]
) -> list[str]:
    """`formats` are those in which the reference holds the unit's weights."""
    checkpoints = Checkpoints(source.store, theirs)
    return [
        role
        for role, param in source.store.held(unit).items()
        if role in formats
        and (param.format != formats[role] or checkpoints.differ_at(unit.unit, role))
    ]
