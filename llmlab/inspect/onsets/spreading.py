"""Which cells of an op's output a non-finite input can reach.

Masks are `[batch, heads or 1, tokens, width]`, or broadcast to that. Erring towards "can reach"
may hide a second onset behind a first, and never blames an op for what it was given.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from llmlab.kernels.ops import OPS
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Call

Reach = Callable[[Tensor], Tensor]  # from cells of an input to cells of the output


def inputs_of(call: Call) -> Iterator[tuple[str, Reach]]:
    """The name of each site that the call reads, and where its cells reach."""
    site = call.site
    if site.op in ("attention", "softmax"):
        yield from _of_attention(call)
    elif OPS[site.op or ""].elementwise:
        yield from ((name, lambda cells: cells) for name in site.reads)
    else:  # every channel of a head, or of a token if the op joins the heads
        over = (3,) if call.args[0].ndim == 4 else (1, 3)
        yield from ((name, lambda cells: cells.any(over, keepdim=True)) for name in site.reads)


def in_cache(site: Site, heads: int, cells: Tensor) -> Tensor:
    """From a cached site's cells to the queries' heads that share them: `[batch, heads, keys]`."""
    return cells.any(3).repeat_interleave(heads // site.heads, 1)


def _of_attention(call: Call) -> Iterator[tuple[str, Reach]]:
    site, unit = call.site, call.unit
    keys, values = unit.site_holding("keys"), unit.site_holding("values")
    by_key = site.holds in ("qk", "scores")

    def whole_row(cells: Tensor) -> Tensor:
        return cells.any(3, keepdim=True)

    def columns(cells: Tensor) -> Tensor:
        mask = in_cache(keys, site.heads, cells)
        return torch.nn.functional.pad(mask, (call.output.shape[3] - mask.shape[2], 0))[:, :, None]

    def every_query(source: Site) -> Reach:  # zero times NaN is NaN, so a mask need not stop it
        return lambda cells: in_cache(source, site.heads, cells).any(2)[:, :, None, None]

    inner = [each for each in unit.sites.values() if each.holds in call.reported]
    if inner:
        yield inner[-1].name, (lambda cells: cells) if by_key else whole_row
    else:
        yield unit.site_holding("queries").name, whole_row
        yield keys.name, columns if by_key else every_query(keys)
    if site.holds == "z":
        yield values.name, every_query(values)
