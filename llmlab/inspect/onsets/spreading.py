"""Which cells of an op's output a non-finite input can reach.

Masks are `[batch, heads or 1, tokens, width]`, or broadcast to that. Erring towards "can reach"
may hide a second onset behind a first, and never blames an op for what it was given. A mask
of keys or values ends at the newest token, and starts before this pass if they came from the cache.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.inspect.judging.opcall import op_call
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import grouped_product, visibility
from llmlab.models.program.events import CHUNK, Call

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


def _of_attention(call: Call) -> Iterator[tuple[str, Reach]]:
    site, unit = call.site, call.unit
    by_key = site.holds in ("qk", "scores")

    def whole_row(cells: Tensor) -> Tensor:
        return cells.any(3, keepdim=True)

    def every_query(cells: Tensor) -> Tensor:  # zero times NaN is NaN, so a mask need not stop it
        return _by_query_head(call, _still_held(cells, call.args[2])).any(3, keepdim=True)

    inner = [each for each in unit.sites.values() if each.holds in call.reported]
    if inner:
        yield inner[-1].name, (lambda cells: cells) if by_key else whole_row
    else:
        yield unit.attended[0].name, whole_row
        yield unit.attended[1].name, partial(_of_keys, call)
    if site.holds == "z":
        yield unit.attended[2].name, every_query


def _still_held(cells: Tensor, held: Tensor) -> Tensor:
    """The marked tokens that are non-finite in `held`, as `[batch, KV heads, keys]`.

    A sliding window's cache drops its oldest tokens, and a negative pad drops them from the mask.
    """
    marked = functional.pad(cells.any(3), (held.shape[2] - cells.shape[2], 0))
    return marked & ~held.isfinite().all(3).to(cells.device)


def _by_query_head(call: Call, keys: Tensor) -> Tensor:
    """From `[batch, KV heads, keys]` to `[batch, heads, 1, keys]`."""
    return keys.repeat_interleave(call.site.heads // keys.shape[1], 1)[:, :, None]


def _of_keys(call: Call, cells: Tensor) -> Tensor:
    """A NaN key spoils every score. What an infinite one does depends on the query."""
    keys = call.with_all_keys().args[1]
    marked = _still_held(cells, keys)
    has_nan = keys.isnan().any(3).to(cells.device)
    reached, infinite = (_by_query_head(call, marked & each) for each in (has_nan, ~has_nan))
    by_key = call.site.holds in ("qk", "scores")
    if not by_key:
        reached = reached.any(3, keepdim=True)
    if not infinite.any():
        return reached

    made, infinite = op_call(call), infinite.cpu()
    (q, k, _), found = made.args, []
    wide_keys, step = k.double().mT, max(1, CHUNK // infinite.numel())
    for start in range(0, q.shape[2], step):
        tokens = slice(start, start + step)
        product = grouped_product(q[:, :, tokens].double(), wide_keys)
        # A non-finite query spoils its scores whatever the keys are.
        own = infinite & q[:, :, tokens].isfinite().all(3, keepdim=True)
        if by_key:  # the key does not explain a NaN where it gives an infinity
            found.append(own & (product.isnan() | ~call.output[:, :, tokens].isnan().cpu()))
        else:
            found.append((own & _spoils_softmax(made, product, tokens)).any(3, keepdim=True))
    spoiled = torch.cat(found, 2).to(cells.device)
    # A key that spoils one query may get through a kernel's mask to the others.
    return reached | (spoiled if by_key else spoiled.any(2, keepdim=True))


def _spoils_softmax(call: OpCall, product: Tensor, tokens: slice) -> Tensor:
    """The unmasked products of q and k that neither a soft-cap nor the softmax can absorb."""
    seen = visibility(call, tokens)[1]
    if call.options.get("softcap") is not None:
        return seen & product.isnan()
    absorbed = product.isneginf() & (seen & product.isfinite()).any(3, keepdim=True)
    return seen & ~product.isfinite() & ~absorbed
