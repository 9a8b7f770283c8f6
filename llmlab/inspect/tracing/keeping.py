"""What `keep` costs, and how kept steps are joined."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.errors import OutOfMemoryError
from llmlab.kernels.ops.attention import inner_dtype
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Summary
from llmlab.models.program.program import Program, UnitProgram
from llmlab.placement.memory import HOST, reporting_no_memory
from llmlab.sizes import format_size

_ADVICE = "Keep fewer sites, or use fewer tokens."


def check_room(names: Iterable[str], program: Program, batch: int, tokens: int, passes: int) -> int:
    """The bytes to keep. More than fits in RAM is refused, before anything runs."""
    sizes = {
        name: site_bytes(program.sites[name], program, batch, tokens, passes) for name in names
    }
    total, available = sum(sizes.values()), HOST.available()
    if total > available:
        largest = max(sizes, key=sizes.__getitem__)
        raise OutOfMemoryError(
            f"keep would take {format_size(total)} for {len(sizes)} sites and {batch} × {tokens:,} "
            f"tokens, and {format_size(available)} of memory is free. Keep fewer sites (the "
            f"largest is {largest}, at {format_size(sizes[largest])}), or use fewer tokens."
        )
    return total


class Arena:
    """Hands out pieces of one allocation, so that kept values do not fragment the heap.

    Pages that are never written take no memory.
    """

    def __init__(self, n_bytes: int) -> None:
        with reporting_no_memory("keep", _ADVICE):
            self._free = HOST.empty((n_bytes,), torch.uint8)

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        n_bytes = numel * dtype.itemsize
        free = self._free[-self._free.storage_offset() % dtype.itemsize :]
        if n_bytes > len(free):  # a change of settings has made the values larger
            return HOST.empty((numel,), dtype)
        self._free = free[n_bytes:]
        return free[:n_bytes].view(dtype)


class Packed(Mapping[str, Tensor]):
    """Values that lie end to end in one tensor. `places` has each one's start and shape."""

    def __init__(self, flat: Tensor, places: Mapping[str, tuple[int, torch.Size]]) -> None:
        self._flat, self._places = flat, places

    def __getitem__(self, name: str) -> Tensor:
        start, shape = self._places[name]
        return self._flat[start : start + shape.numel()].view(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class Packer:
    """Copies sites of one dtype out of a tape's buffers, which are the same at every step.

    A recurrent state is the exception: it is the run's own tensor, and another one at each step.
    """

    def __init__(self, summary: Summary, indices: Sequence[int]) -> None:
        values = {summary.sites[index].name: summary.values[index] for index in indices}
        self._states = [
            (place, index)
            for place, index in enumerate(indices)
            if summary.sites[index].axes == "state"
        ]
        starts = [0, *accumulate(value.numel() for value in values.values())]
        self._places = {
            name: (at, v.shape) for (name, v), at in zip(values.items(), starts, strict=False)
        }
        self._sources, self._numel = [value.view(-1) for value in values.values()], starts[-1]

    def pack(self, summary: Summary, arena: Arena) -> Mapping[str, Tensor]:
        for place, index in self._states:
            self._sources[place] = summary.values[index].view(-1)
        flat = arena.take(self._numel, self._sources[0].dtype)
        return Packed(torch.cat(self._sources, out=flat), self._places)


def packers(summary: Summary, names: Collection[str]) -> list[Packer]:
    """For those of the summary's sites that are named."""
    by_dtype: dict[torch.dtype, list[int]] = {}
    for index, site in enumerate(summary.sites):
        if site.name in names:
            by_dtype.setdefault(summary.values[index].dtype, []).append(index)
    return [Packer(summary, indices) for indices in by_dtype.values()]


def site_bytes(site: Site, program: Program, batch: int, tokens: int, passes: int = 1) -> int:
    """Of a site's values for so many tokens. A recurrent state has one value for each pass."""
    unit = program.units[site.unit]
    return (
        batch
        * site.heads
        * (passes if site.axes == "state" else tokens)
        * (site.width or tokens)
        * site_dtype(site, unit, unit.dtype).itemsize
    )


def site_dtype(site: Site, unit: UnitProgram, dtype: torch.dtype) -> torch.dtype:
    """A site's dtype if its unit ran in `dtype`. Some families keep their scores in float32."""
    if site.axes != "scores":
        return at_least_float32(dtype) if site.wide else dtype
    return inner_dtype(str(site.holds), dtype, unit.outline.nodes[site.local].options["upcast"])


@reporting_no_memory("a copy of the kept values", _ADVICE)
def join(site: Site, parts: list[Tensor]) -> Tensor:
    """Along the token axis. Keys later than a query read as masked: -inf as a score, else 0."""
    if len(parts) == 1:
        return parts[0].clone()  # a view would hold on to the whole arena
    shape = (*parts[0].shape[:-2], sum(part.shape[-2] for part in parts), parts[-1].shape[-1])
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    joined = parts[0].new_full(shape, -torch.inf if site.holds == "scores" else 0.0, dtype=dtype)
    start = 0
    for part in parts:
        joined[..., start : start + part.shape[-2], : part.shape[-1]] = part
        start += part.shape[-2]
    return joined
