"""Compares the two modules' parameters and buffers."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from llmlab.dtypes import dtype_name
from llmlab.inspect.diffing.measuring import both_masked, gap, share
from llmlab.inspect.diffing.pairing import Twins, joined
from llmlab.inspect.diffing.running import StandIn
from llmlab.inspect.wording import percent, spell

_CELLS = 2**22  # compared at a time

Kind = Literal["values", "form", "only theirs", "only reference", "unreadable"]


class _Held(NamedTuple):
    tensor: Tensor
    is_parameter: bool
    home: tuple[dict[str, Any], str] | None  # where the module keeps it, unless it is offloaded


class Mismatch(NamedTuple):
    """A parameter or buffer that is not the same on both sides, rounding apart."""

    site: str
    name: str
    is_parameter: bool
    kind: Kind
    words: str
    theirs: _Held | None
    ours: _Held | None

    def __str__(self) -> str:
        return f"the {'parameter' if self.is_parameter else 'buffer'} {self.name} {self.words}"


def mismatches(pairs: Mapping[str, Twins]) -> list[Mismatch]:
    paired = [{id(twins[side]) for twins in pairs.values()} for side in (0, 1)]
    found = []
    for site, twins in pairs.items():
        theirs = dict(_held(twins.theirs, twins.their_core, paired[0]))
        ours = dict(_held(twins.reference, twins.reference_core, paired[1]))
        lone = [[name for name in a if name not in b] for a, b in ((theirs, ours), (ours, theirs))]
        if [theirs[n].tensor.shape for n in lone[0]] == [ours[n].tensor.shape for n in lone[1]]:
            theirs |= {new: theirs.pop(old) for old, new in zip(*lone, strict=True)}  # renamed
        for name, held in (theirs | ours).items():
            a, b = theirs.get(name), ours.get(name)
            if differs := _compare(a.tensor if a else None, b.tensor if b else None):
                found.append(Mismatch(site, joined(site, name), held.is_parameter, *differs, a, b))
    return found


@torch.no_grad()
def stand_ins(found: list[Mismatch]) -> list[StandIn]:
    """Copies of the reference's tensors, with their values wherever those differ."""
    copies = []
    for each in found:
        if each.kind == "values" and each.theirs and each.ours and each.ours.home:
            a, b = each.theirs.tensor.cpu(), each.ours.tensor.cpu()
            mixed = torch.where(_differing(a, b), a.to(b.dtype), b)
            copies.append((*each.ours.home, mixed.to(each.ours.tensor.device)))
    return copies


def _held(
    module: nn.Module, core: nn.Module, paired: set[int], path: str = ""
) -> Iterator[tuple[str, _Held]]:
    """The tensors that no paired submodule holds. Those of `core` go by their plain names."""
    path = "" if module is core else path
    offloaded = getattr(getattr(module, "_hf_hook", None), "weights_map", None)  # by accelerate
    for home in (module._parameters, module._buffers):
        for name, x in home.items():
            if x is not None and x.is_meta and offloaded is not None:
                yield joined(path, name), _Held(offloaded[name], home is module._parameters, None)
            elif x is not None:
                yield joined(path, name), _Held(x, home is module._parameters, (home, name))
    for name, child in module._modules.items():
        if child is not None and id(child) not in paired:
            yield from _held(child, core, paired, joined(path, name))


@torch.no_grad()
def _compare(theirs: Tensor | None, ours: Tensor | None) -> tuple[Kind, str] | None:
    if theirs is None:
        return "only reference", "is only in the reference"
    if ours is None:
        return "only theirs", "is not in the reference"
    if theirs is ours:
        return None
    if any(x.is_meta or x.layout != torch.strided or x.is_quantized for x in (theirs, ours)):
        return "unreadable", "cannot be read"
    if theirs.shape != ours.shape or (
        theirs.dtype != ours.dtype and _packed(theirs) | _packed(ours)
    ):
        a, b = (f"{dtype_name(x.dtype)} {list(x.shape)}" for x in (theirs, ours))
        return "form", f"is {a}, and the reference's is {b}"
    theirs, ours = theirs.cpu(), ours.cpu()
    if torch.equal(theirs, ours.to(theirs.dtype)) and theirs.dtype != torch.float16:
        return None
    if not (count := int((differing := _differing(theirs, ours)).sum())):
        return None
    first = torch.unravel_index(differing.flatten().byte().argmax(), ours.shape or (1,))
    index = tuple(map(int, first))[: ours.ndim]
    cells = (x[index].item() for x in (theirs, ours))
    a, b = (spell(cell) if isinstance(cell, float) else str(cell) for cell in cells)
    words = f"differs in {count:,} of {ours.numel():,} values"
    if not _packed(ours):
        error, size = gap(*(x.reshape(len(x) if x.ndim else 1, -1) for x in (theirs, ours)))
        words += f", by {percent(float(share(error[0].norm(), size[0].norm())))} in all"
    for dtype in (torch.bfloat16, torch.float16):
        if theirs.is_floating_point() and torch.equal(theirs, ours.to(dtype).to(theirs.dtype)):
            return "values", f"{words}: it has been rounded to {dtype_name(dtype)}"
    return "values", words + (f" ({list(index)} is {a}, not {b})" if a != b else "")


def _packed(x: Tensor) -> bool:
    return x.itemsize == 1 or not (x.is_floating_point() or x.is_complex())


@torch.no_grad()
def _differing(theirs: Tensor, ours: Tensor) -> Tensor:
    """True where the values are further apart than one step of the coarser dtype."""
    if _packed(ours):
        return theirs != ours
    infos = [torch.finfo(x.dtype) for x in (theirs, ours)]
    rtol, atol = max(i.eps for i in infos), max(i.tiny * i.eps for i in infos)
    rtol *= 4 if rtol < 1e-6 else 1  # a table that was computed on another device
    wide = torch.promote_types(torch.promote_types(theirs.dtype, ours.dtype), torch.float32)
    parts = [
        ~torch.isclose(a.to(wide), b.to(wide), rtol, atol, equal_nan=True)
        for a, b in zip(theirs.flatten().split(_CELLS), ours.flatten().split(_CELLS), strict=True)
    ]
    differing = torch.cat(parts).view(ours.shape)
    return differing & ~both_masked(theirs, ours) if differing.any() else differing
