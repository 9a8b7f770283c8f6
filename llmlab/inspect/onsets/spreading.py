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
from llmlab.inspect.onsets import recurrent
from llmlab.inspect.onsets.scores import beyond_softmax
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.recurrence import as_site
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import grouped_product, visibility
from llmlab.models.program.events import CHUNK, Call

Reach = Callable[[Tensor], Tensor]  # from cells of an input to cells of the output
_Rule = Callable[[Call, str, Tensor, Tensor], Tensor]  # also takes the argument's name and value
# The infinities that an op makes finite, by argument.
_ABSORBED: dict[tuple[str | None, str], Callable[[Tensor], Tensor]] = {
    ("sigmoid", "x"): torch.isinf,
    ("time_step", "x"): torch.isneginf,
    ("clamped_swiglu", "x"): torch.isposinf,
    ("clamped_swiglu", "up"): torch.isinf,
}


def inputs_of(call: Call, *, chunked: bool = False) -> Iterator[tuple[str, Reach]]:
    """The name of each site that the call reads, and where its cells reach.

    With `chunked`, it is where they may reach in a scan that takes many tokens at once.
    """
    if call.site.op in ("attention", "softmax"):
        yield from _of_attention(call)
        return
    rule = recurrent.scan_spread if chunked else _rule_of(call)
    named = zip(OPS[call.site.op or ""].arguments.items(), call.args or [call.output], strict=True)
    read = [(name, x) for (name, role), x in named if role == "activation" and x is not None]
    for site, (argument, value) in zip(call.site.reads, read, strict=False):
        yield site, partial(_through, rule, call, argument, value)


def carried_reach(call: Call, cells: Tensor) -> Tensor:
    """Where cells of the state that a recurrent op was given reach."""
    state = call.args[OPS[str(call.site.op)].places("carried")[0]]
    cells = cells & ~as_site(state).isfinite().to(cells.device)
    if recurrent.is_scan(call):
        return cells.any(3, keepdim=True)
    return _through(recurrent.conv_reach, call, "state", state, cells)


def _through(rule: _Rule, call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    """A site may have heads that the op does not know of. A rule sees the op's own shapes."""
    if value.ndim == 3:
        cells = cells.transpose(1, 2).flatten(2)[:, None]
    reached, site = rule(call, argument, value, cells), call.site
    if site.heads > 1 and reached.shape[3] == site.heads * site.width:
        return site.shaped(reached[:, 0])
    return reached


def _rule_of(call: Call) -> _Rule:
    if recurrent.is_scan(call):
        return recurrent.scan_reach
    op = OPS[call.site.op or ""]
    return _RULES.get(op.name, _same_cells if op.elementwise else _whole_row)


def _same_cells(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    if absorbs := _ABSORBED.get((call.site.op, argument)):
        return cells & ~absorbs(value).reshape(cells.shape).to(cells.device)
    return cells


def _whole_row(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    """Every channel of a head, or of a token if the op joins the heads."""
    return cells.any(3, keepdim=True)


def _narrowed(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    return cells.narrow(3, *call.args[1:])


def _side_by_side(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    a, b = (arg.shape[-1] for arg in call.args)
    return functional.pad(cells, (0, b) if argument == "a" else (a, 0))


def _summed_experts(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    return cells.any(1 if argument == "x" else 3, keepdim=True)


def _router_weights(call: Call, argument: str, value: Tensor, cells: Tensor) -> Tensor:
    """A logit of -inf is a score of 0, which harms only if all the chosen scores are."""
    harmless = value.isinf() if call.options["score"] == "sigmoid" else value.isneginf()
    none_left = value.gather(2, call.args[1].long()).isneginf().all(2, keepdim=True)
    return (cells & (~harmless | none_left)[:, None].to(cells.device)).any(3, keepdim=True)


_RULES: dict[str, _Rule] = {
    "sigmoid": _same_cells,
    "narrow": _narrowed,
    "concat": _side_by_side,
    "expert_sum": _summed_experts,
    "router": _router_weights,
    "conv": recurrent.conv_reach,
}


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
    return seen & beyond_softmax(product, seen, call.options)
