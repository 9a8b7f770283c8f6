"""The figures of a comparison that take further runs on its tokens: `blame` and `free_kl`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.references import LiveReference
from llmlab.inspect.comparing.routing import Routing, Steered
from llmlab.inspect.reruns import Trials
from llmlab.kernels.registry import Known
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch
from llmlab.models.program.settings import Settings
from llmlab.placement.placement import devices_of, experts_of
from llmlab.placement.units import Unit, describe_unit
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
                after[unit] = trials.kl(mixed, {unit: lender})
        return before, after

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
