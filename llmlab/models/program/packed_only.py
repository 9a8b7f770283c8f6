"""Kernels that gain something only on a packed weight. Dense units get one only by name."""

from llmlab.kernels import registry
from llmlab.kernels.registry import Kernel
from llmlab.kernels.triton import packed
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.quantising import Rules
from llmlab.placement.units import Unit

_READS = {("linear", "triton"): packed.FORMATS}  # by op and backend


def usual_ops(backend: str) -> list[str]:
    """The ops that `use_kernels(backend)` sets when it is given none."""
    return [op for op in registry.ops_of(backend) if (op, backend) not in _READS]


def gains_nothing(kernel: Kernel, spec: Spec, unit: Unit, rules: Rules) -> bool:
    """Whether it is such a kernel, and the unit has no format that it reads."""
    reads = _READS.get((kernel.op, kernel.backend))
    formats = {*spec.stored_formats.get(unit, ()), *(format for _, format in rules)}
    return reads is not None and formats.isdisjoint(reads)
