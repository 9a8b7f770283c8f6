"""Runs one prompt under many settings, and never runs the same first units twice."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from llmlab.inspect.records.divergence import counted, mean_kl
from llmlab.kernels.registry import Known
from llmlab.models.architecture.spec import Spec
from llmlab.models.engine.private import Snapshot
from llmlab.models.generation.run import Run, Step
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit, describe_unit
from llmlab.progress import progress_line

Reached = Callable[[Unit, Batch], None]


def unheeded(unit: Unit, batch: Batch) -> None:
    """A deputy's `Reached`: the progress line is in the notebook."""


def passes_of(run: Run, forward: Callable[[Batch], Tensor]) -> Iterator[Step]:
    """Each pass of `run`, with the logits that `forward` gives. It ends at one not finite."""
    return run.steps(forward, lambda batch, logits: is_finite([logits], [batch]))


@contextmanager
def unit_progress(label: str, spec: Spec, run: Run) -> Iterator[Reached]:
    """A progress line that counts units. An observer tells what it gives of each."""
    total = (spec.n_blocks + 2) * max(run.max_new_tokens, 1)
    with progress_line(label, " units", total=total) as tick:
        yield lambda unit, batch: tick(f"step {batch.step}, {describe_unit(unit)}")


def is_finite(values: Sequence[Tensor], batches: Sequence[Batch]) -> bool:
    return all(counted(x.isfinite().all(-1), b).all() for x, b in zip(values, batches, strict=True))


class Trials:
    def __init__(
        self,
        source: Snapshot,
        batches: Sequence[Batch],
        reference: Sequence[Tensor] | None,
        known: Known | None = None,
    ) -> None:
        """With no `reference`, a run need only be finite, and its KL is then zero."""
        self._source, self._batches, self._reference = source, batches, reference
        self._known = known
        # A unit's outputs, by how it and all the units before it ran. The oldest go first.
        self._outputs: OrderedDict[Hashable, list[Tensor]] = OrderedDict()

    def kl(self, settings: Settings, others: Mapping[Unit, Snapshot] | None = None) -> float:
        """The mean KL, which is infinite if the run is not finite. `others` lend their units."""
        program = Program(self._source.spec, settings, self._known)
        values: list[Tensor] = []
        prefix: tuple[Hashable, ...] = ()
        memory = HOST
        for unit, bound in program.units.items():
            source = (others or {}).get(unit, self._source)
            backends = tuple(binding.kernel.backend for binding in bound.bindings.values())
            formats = tuple(param.format for param in source.store.held(bound).values())
            devices = bound.device, bound.experts_device
            prefix += ((source, devices, bound.dtype, backends, formats, bound.cache_format),)
            if prefix in self._outputs:
                self._outputs.move_to_end(prefix)
                values = self._outputs[prefix]
            else:
                values = [memory.take(x) for x in values]  # where the unit before left them
                own = (
                    program
                    if source is self._source
                    else Program(source.spec, settings, self._known)
                )
                outputs = source.run_steps(own, unit, self._batches, values)
                values = [HOST.take(x) for x in outputs]
                if unit != "head":
                    self._remember(prefix, values, 2 * len(program.units))
            if not is_finite(values, self._batches):
                return math.inf
            memory = bound.device.compute
        return 0.0 if self._reference is None else mean_kl(values, self._reference, self._batches)

    def _remember(self, prefix: Hashable, values: list[Tensor], most: int) -> None:
        self._outputs[prefix] = values
        while len(self._outputs) > most:
            self._outputs.popitem(last=False)
