"""Keys and values that are too large for the format of their KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES
from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.onsets.onset import Cell, first_cell
from llmlab.inspect.records.stats import Cells
from llmlab.inspect.wording import exceeds, spell
from llmlab.kernels.formats.bits import E4M3_MAX
from llmlab.models.architecture.sites import Site
from llmlab.models.forward.cache_formats import rounded
from llmlab.models.program.program import UnitProgram

_CLIPPED = E4M3_MAX * (1 + 2**-4)  # up to here, fp8's clipping is no worse than its rounding


class Lost(NamedTuple):
    cells: Cells  # as they come back from the cache
    bad: Tensor
    cell: Cell
    finding: Finding
    clipped: bool  # they stay finite


def lost_in_cache(unit: UnitProgram, site: Site, cells: Cells) -> Lost | None:
    """Of a site that goes into the unit's cache: the finite values that it cannot hold."""
    values = cells.values
    sizes = values.abs().nan_to_num(0.0, 0.0)
    if sizes.max() <= _CLIPPED:
        return None
    back, clipped = rounded(values, unit.cache_format), unit.cache_format == "fp8"
    if clipped:
        bad = sizes > _CLIPPED
    elif unit.cache_format in DTYPES:
        bad = values.isfinite() & ~back.isfinite()
        back = back.to(DTYPES[unit.cache_format])
    else:  # a whole block is lost, as it is if one of its values was not finite to begin with
        bad = values.isfinite().all(3, keepdim=True) & ~back.isfinite()
    if not bad.any():
        return None
    cell = first_cell(bad)
    cell = cell._replace(column=int((sizes * bad)[cell[:3]].argmax()))
    finding = overflow(unit, float(values[cell]), f"when the {site.holds} were cached, ")
    return Lost(Cells(back, cells.counted), bad, cell, finding, clipped)


def cast_overflow(unit: UnitProgram, site: Site, largest: float) -> Finding | None:
    """If values that large were lost when the cache was converted to what the unit has now."""
    if rounded(torch.tensor([largest], device="cpu"), unit.cache_format).to(unit.dtype).isfinite():
        return None
    return overflow(unit, largest, f"when the cached {site.holds} were cast, ")


def overflow(unit: UnitProgram, value: float, when: str) -> Finding:
    name = unit.cache_format
    if name == "fp8":
        words = f"about {spell(value)} was clipped to fp8's {spell(E4M3_MAX)}"
    elif name is None or name in DTYPES or unit.dtype == torch.float16:
        holders = unit.dtype, DTYPES.get(name or "", unit.dtype)
        words = exceeds(value, min(holders, key=lambda dtype: torch.finfo(dtype).max))
    else:
        words = f"about {spell(value)} is too large for the float16 scales of {name}"
    return Finding("overflow", when + words, value)
