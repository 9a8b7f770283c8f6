"""Near ties between experts, where an engine's choice was not recorded.

Rounding decides such a tie, so each side of it is right. The choice that the engine made is the one
that comes closest to the next site that it recorded.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.replaying.operation import Operation
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.rounding import U32, Precision
from llmlab.kernels.ops import top_k

_PROBES, _DRAWS = 12, 192  # of rounding errors: to find the near ties, and then their outcomes
_AT_ONCE = 2048  # choices that are tried in one run of the experts


class Alternatives(NamedTuple):
    """Other choices that rounding could lead to, one to an entry, in the order of their tokens."""

    rows: Tensor
    tokens: Tensor
    experts: Tensor  # [entries, k]

    def marked(self, chosen: Tensor) -> Tensor:
        """The tokens that have any, as `[batch, tokens]`."""
        mask = torch.zeros(chosen.shape[:2], dtype=torch.bool)
        mask[self.rows, self.tokens] = True
        return mask

    def taken(self, chosen: Tensor, turn: int) -> Tensor:
        """`chosen`, with one of its alternatives at each token that has any."""
        cells = self.rows * chosen.shape[1] + self.tokens
        counts = cells.unique_consecutive(return_counts=True)[1]
        picked = counts.cumsum(0) - counts + turn % counts
        return chosen.index_put((self.rows[picked], self.tokens[picked]), self.experts[picked])


def differ(a: Tensor, b: Tensor) -> Tensor:
    """The tokens at which two choices are not the same set."""
    return (a.sort(-1).values != b.sort(-1).values).any(-1)


def as_set(chosen: Tensor, n_experts: int) -> Tensor:
    """1 for each expert that is chosen and 0 for the others, `[batch, tokens, n_experts]`."""
    zeros = torch.zeros((*chosen.shape[:-1], n_experts))
    return zeros.scatter(-1, chosen.long(), 1.0)


def alternatives(call: OpCall, chosen: Tensor, doubt: Tensor, idle: Tensor | None) -> Alternatives:
    """`chosen` is the exact choice, and `doubt` how far rounding can move each logit."""
    logits, bias, k = call.args
    logits, generator = logits.double(), torch.Generator().manual_seed(0)
    scores = top_k.scores_of(logits, call.options["score"])
    shift = torch.zeros(()) if bias is None else bias.double()
    rounding = (2 * Precision.of(call.dtype).u + 8 * U32) * (scores + shift.abs())
    doubt = doubt.nan_to_num(0.0, 0.0) + 4 * U32 * logits.abs()

    def choice(at: tuple[Tensor, ...] | slice, error: Tensor) -> Tensor:
        """Each logit and score is off by a share of its limit, from -1 to 1."""
        moved = logits[at] + error * doubt[at], shift + error * rounding[at]
        return top_k.top_k(*moved, k, **call.options).sort(-1).values

    errors = [1 - 2 * as_set(chosen, logits.shape[-1])]  # the worst for a choice without groups
    errors += [torch.randn(logits.shape[-1], generator=generator).sign() for _ in range(_PROBES)]
    is_tied = torch.stack([differ(choice(slice(None), each), chosen) for each in errors]).any(0)
    is_tied &= logits.isfinite().all(-1) & (True if idle is None else ~idle)
    at = is_tied.nonzero(as_tuple=True)
    if not is_tied.any():
        return Alternatives(at[0], at[1], chosen[at])

    found = [choice(at, errors[0][at])]
    for draw in range(_DRAWS):  # small errors are the likeliest, and large ones must be met too
        error = torch.randn(logits[at].shape, generator=generator) * 2.0 ** (draw % 4 - 2)
        found.append(choice(at, error.clamp(-1, 1)))
    cells = torch.stack(at, -1).double()
    entries = torch.cat([torch.cat([cells, x], -1)[differ(x, chosen[at])] for x in found])
    entries = entries.unique(dim=0) if len(entries) else entries
    return Alternatives(entries[:, 0].long(), entries[:, 1].long(), entries[:, 2:])


def path_to_witness(
    choice: Operation, following: Sequence[Operation], witnesses: Mapping[str, Tensor]
) -> list[Operation]:
    """The ops up to the first known site that a choice affects, if each token has its own way."""
    reached, path = {choice.site.name}, list[Operation]()
    for operation in following:
        site = operation.site
        if operation.mixes_tokens or operation.rotary or site.holds in ("choice", "raw logits"):
            break
        if site.holds == "logits":  # too wide to compute for each alternative
            break
        if not reached.isdisjoint(operation.reads):
            if site.name in witnesses:
                return [*path, operation]
            reached.add(site.name)
        if site.name not in witnesses:
            path.append(operation)
    return []


def closest(
    choice: Operation,
    chosen: Tensor,
    others: Alternatives,
    path: Sequence[Operation],
    value_of: Callable[[str], Tensor],
    witness: Tensor,
) -> Tensor:
    """`chosen`, with whichever alternatives bring the end of `path` closer to `witness`."""

    def distances(rows: Tensor, tokens: Tensor, experts: Tensor) -> Tensor:
        def gathered(x: Tensor) -> Tensor:  # as one row of a batch
            return (
                x[rows, tokens][None] if x.ndim == 3 else x[rows, :, tokens].transpose(0, 1)[None]
            )

        values = {choice.site.name: experts[None]}
        for operation in path:
            inputs = [values[r] if r in values else gathered(value_of(r)) for r in operation.reads]
            values[operation.site.name] = operation.run(inputs)
        error = (values[path[-1].site.name] - gathered(witness))[0].double()
        return error.square().sum(-1).nan_to_num(torch.inf, torch.inf)

    tied = others.marked(chosen).nonzero(as_tuple=True)
    entries = [torch.cat(pair) for pair in zip((*tied, chosen[tied]), others, strict=True)]
    pieces = zip(*(x.split(_AT_ONCE) for x in entries), strict=True)
    order = torch.cat([distances(*piece) for piece in pieces]).argsort(stable=True)
    rows, tokens, experts = (x[order] for x in entries)
    cells = (rows * chosen.shape[1] + tokens).sort(stable=True)
    counts = cells.values.unique_consecutive(return_counts=True)[1]
    best = cells.indices[counts.cumsum(0) - counts]
    return chosen.index_put((rows[best], tokens[best]), experts[best])
