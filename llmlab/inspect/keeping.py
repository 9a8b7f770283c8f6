"""What `keep` costs, and how kept steps are joined."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from llmlab.errors import OutOfMemoryError
from llmlab.kernels.ops import Upcast
from llmlab.models.program import Program
from llmlab.models.sites import Site
from llmlab.placement.memory import HOST
from llmlab.sizes import format_size


def check_room(names: Iterable[str], program: Program, batch: int, tokens: int) -> None:
    """Refuse to keep more than fits in RAM, before anything runs."""
    sizes = {name: _bytes(program.sites[name], program, batch, tokens) for name in names}
    total, available = sum(sizes.values()), HOST.available()
    if total > available:
        largest = max(sizes, key=sizes.__getitem__)
        raise OutOfMemoryError(
            f"keep would take {format_size(total)} for {len(sizes)} sites and {batch} × {tokens:,} "
            f"tokens, and {format_size(available)} of memory is free. Keep fewer sites (the "
            f"largest is {largest}, at {format_size(sizes[largest])}), or use fewer tokens."
        )


def _bytes(site: Site, program: Program, batch: int, tokens: int) -> int:
    unit = program.units[site.unit]
    if site.axes != "scores":
        return batch * site.heads * tokens * site.width * unit.dtype.itemsize
    wide = is_upcast(site, unit.bindings["attention"].options["upcast"])
    return batch * site.heads * tokens * tokens * (4 if wide else unit.dtype.itemsize)


def is_upcast(site: Site, upcast: Upcast) -> bool:
    """Whether the site is in float32 even in a half-precision block."""
    return site.axes == "scores" and upcast in (True, "qk" if site.local == "attn.qk" else "scores")


def join(site: Site, parts: list[Tensor]) -> Tensor:
    """Along the token axis. Keys later than a query read as masked: -inf as a score, else 0."""
    if len(parts) == 1:
        return parts[0]
    shape = (*parts[0].shape[:-2], sum(part.shape[-2] for part in parts), parts[-1].shape[-1])
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    joined = parts[0].new_full(
        shape, -torch.inf if site.local == "attn.scores" else 0.0, dtype=dtype
    )
    start = 0
    for part in parts:
        joined[..., start : start + part.shape[-2], : part.shape[-1]] = part
        start += part.shape[-2]
    return joined
