"""The stored tensors whose format `shrink` chooses, and the bytes that each choice takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from llmlab.dtypes import dtype_name
from llmlab.kernels.formats import PACKABLE
from llmlab.models.architecture.param import Param, Params
from llmlab.models.program.program import Program
from llmlab.models.weights.packing import fits, quantisable
from llmlab.models.weights.store import WeightStore
from llmlab.placement.units import Unit

FORMATS = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "mxfp4")  # that llama.cpp can make too
_NEVER_PACKED = ("pos_embed.weight", "layer_proj.weight")  # by llama.cpp, and so not here

Choice = Mapping[str, str | None]  # a format by tensor's name; None is the checkpoint's own


class Use(NamedTuple):
    unit: Unit
    role: str
    param: Param


@dataclass(frozen=True)
class Matrix:
    """One stored tensor, or one for each expert. A fused or tied one has several uses."""

    name: str
    uses: Sequence[Use]
    sizes: Mapping[str | None, int]  # for each format that it can take
    own: str  # the format or dtype that None stands for


def matrices_of(store: WeightStore, program: Program) -> tuple[list[Matrix], int]:
    """Also the bytes of all other weights. `program` has no formats of its own."""
    uses: dict[str, list[Use]] = {}
    others: dict[Param, int] = {}
    for name, unit in program.units.items():
        held = store.held(unit)
        open_to = quantisable(held, unit.outline)
        for role, param in held.items():
            if role in open_to:
                uses.setdefault(param.name, []).append(Use(name, role, param))
            else:
                others[param] = param.nbytes(unit.dtype)
    return [_matrix(name, own, program) for name, own in uses.items()], sum(others.values())


class Bundle(NamedTuple):
    """Matrices that get one format, because they are one tensor in GGUF. Most are alone."""

    names: Sequence[str]
    sizes: Mapping[str | None, int]  # of them all, for each format that they can all take


def bundles_of(matrices: Sequence[Matrix], in_gguf: Params) -> list[Bundle]:
    joined: dict[str, list[Matrix]] = {}
    for matrix in matrices:
        unit, role, _ = matrix.uses[0]
        joined.setdefault(in_gguf[unit][role].name, []).append(matrix)
    bundles = []
    for own in joined.values():
        formats = [format for format in own[0].sizes if all(format in m.sizes for m in own)]
        sizes = {format: sum(m.sizes[format] for m in own) for format in formats}
        bundles.append(Bundle([m.name for m in own], sizes))
    return bundles


def total_bytes(matrices: Sequence[Matrix], choice: Choice) -> int:
    return sum(matrix.sizes[choice[matrix.name]] for matrix in matrices)


def _matrix(name: str, uses: Sequence[Use], program: Program) -> Matrix:
    first, dtypes = uses[0], {use.param: program.units[use.unit].dtype for use in uses}
    sizes: dict[str | None, int] = {None: sum(p.nbytes(dtype) for p, dtype in dtypes.items())}
    for format in () if first.role in _NEVER_PACKED else FORMATS:
        if all(fits(param, format) for param in dtypes):
            size = sum(replace(p, format=PACKABLE[format]).nbytes(d) for p, d in dtypes.items())
            if size < sizes[None]:  # rounding a quantised tensor again can only add to its error
                sizes[format] = size
    kept = first.param.format
    own = kept.name if kept else dtype_name(first.param.dtype_in(dtypes[first.param]))
    return Matrix(name, uses, sizes, own)
