"""A choice of kernels that would have no effect, or would get in the way later."""

import torch

from llmlab import gpus
from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError, UnsupportedError
from llmlab.kernels import registry
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.packed_only import usual_ops
from llmlab.models.program.program import Program, kernel_refusal, ops_of_unit
from llmlab.models.program.settings import Settings
from llmlab.placement.placement import nodes_of
from llmlab.placement.units import Selector, select, selector_for

_SOMETIMES = {"copy", "softmax"}  # they run only at a boundary, and only in unfused attention


def choose_kernels(
    settings: Settings, spec: Spec, backend: str, op: str | None, blocks: Selector
) -> Settings:
    """`with_kernels`, but a choice that could never take effect is an error."""
    chosen = settings.with_kernels(backend, op=op, blocks=blocks)
    ops = [op] if op else usual_ops(backend)
    has = set().union(*(ops_of_unit(spec, unit) for unit in select(blocks, spec.n_blocks)))
    if (has or op) and not has.intersection(ops):
        raise LlmlabError(
            f"The units {blocks!r} of this model have no {' or '.join(ops)} op, so {backend!r} "
            "would never run. model.kernels shows the ops of each unit."
        )
    if backend != registry.AUTO and _SOMETIMES.issuperset(ops):  # `Program` may not bind these
        for each in () if nodes_of(settings.placement) else ops:
            _check_machine(registry.find(each, backend))
    return chosen


def idle_words(program: Program, spec: Spec, backend: str, op: str | None, blocks: Selector) -> str:
    """A warning about a choice that `program` has, for an op that does not run now."""
    if backend == registry.AUTO:
        return ""
    ops, units = [op] if op else usual_ops(backend), select(blocks, spec.n_blocks)
    if ops == ["softmax"] and not any("softmax" in program.units[u].bindings for u in units):
        return (
            "This softmax kernel will not run while attention is fused. Call "
            'model.use_kernels("eager", op="attention").'
        )
    if ops != ["copy"]:
        return ""
    refusals = {u: kernel_refusal(spec, program.settings, u, "copy") for u in units if u != "embed"}
    if refused := [unit for unit, why in refusals.items() if why]:
        return (
            f"As they are now, a split or a cast that starts in {selector_for(refused)} would be "
            f"refused: the copy kernel {refusals[refused[0]]}."
        )
    return ""


def _check_machine(kernel: registry.Kernel) -> None:
    """Raises if no device here can run the kernel in any dtype."""
    names = [*gpus.usable(), "cpu"]
    places = [(torch.device(name), dtype) for name in names for dtype in DTYPES.values()]
    if all(kernel.refusal(*place, ()) for place in places):
        reason = f"{kernel.backend} {kernel.refusal(*places[0], ())}"
        raise UnsupportedError(
            f"No device here can run this {kernel.op} kernel: {reason}. Choose another.",
            kernel.op,
            reason,
        )
