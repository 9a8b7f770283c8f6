"""The shapes and options with which a model calls an op, for `llmlab.kernels.bench`."""

from collections.abc import Callable, Iterator, Mapping

from llmlab.errors import LlmlabError
from llmlab.kernels.timing.workloads import Usage, Workload
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.program import Program, UnitProgram


def workload_of(
    name: str,
    spec: Spec,
    program: Program,
    held: Callable[[UnitProgram], Mapping[str, Param]],
    op: str,
) -> Workload:
    """`held` gives a unit's weights by role. The dtype and device are the first block's."""
    if op == "copy":  # it runs wherever the model is split
        usages = [Usage("transfer", ((1, 1, spec.d_model),) * 2)]
    else:
        units = program.units.values()
        usages = [usage for unit in units for usage in _usages(unit, held(unit), op)]
    block = program.units[0]
    if block.device.node:
        raise LlmlabError(
            f"bench times kernels on this machine, and the model's first block is on "
            f'{block.device.label}. Load the model with placement="disk" for its shapes, or run '
            "bench on that node."
        )
    return Workload(name, tuple(usages), block.dtype, block.device.compute.torch_device)


def _usages(unit: UnitProgram, roles: Mapping[str, Param], op: str) -> Iterator[Usage]:
    for local, node in unit.outline.nodes.items():
        inner = node.site.axes == "scores"  # qk and scores are part of attention's one call
        if node.site.op != op or (inner and op == "attention") or node.site.axes == "state":
            continue
        # The outline has every bias that a model could have, and this one may lack some.
        absent = {argument for argument, role in node.weights.items() if role not in roles}
        named = zip(node.op.arguments, node.shapes, strict=True)
        shapes = tuple(() if argument in absent else shape for argument, shape in named)
        source = unit.outline.nodes.get(node.site.reads[0])
        weight = roles.get(node.weights.get("weight", ""))
        yield Usage(
            *(local, shapes, {} if inner else node.options, unit.unit == "head"),
            wide=source is not None and source.site.wide,
            routed=source is not None and source.site.routed,
            format=weight.format if weight and node.op.packable else None,
            sink=bool(node.options.get("sinks")),
        )
