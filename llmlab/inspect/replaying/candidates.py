"""Which misreadings to try in a chain, and at which of its ops."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from llmlab.inspect.replaying.chain import Chain
from llmlab.inspect.replaying.misreadings import misreadings, tokenwise
from llmlab.inspect.replaying.misreadings.common import Clues, Misreading
from llmlab.inspect.replaying.operation import Operation
from llmlab.placement.units import describe_unit

# A factor at one of these sites is also an attention scale, and is reported as that.
_BEFORE_SCORES = ("attn.q", "attn.k", "attn.q_norm", "attn.k_norm", "attn.rot_q", "attn.rot_k")

_GATED = {"mlp.pre", "mlp.pre_linear"}
Key = tuple[str, str, tuple[int, ...]]  # a misreading's kind and words, and the ops that make it


class Candidate(NamedTuple):
    """One misreading, made at some of a chain's ops."""

    at: Mapping[int, Misreading]
    where: str  # empty if it is at every op that it can be

    @property
    def misreading(self) -> Misreading:
        return next(iter(self.at.values()))

    def changed(self, number: float) -> dict[int, Operation]:
        return {index: each.change(number) for index, each in self.at.items()}


def candidates_of(
    chain: Chain, found: Clues, order: Tensor | None, siblings: Sequence[Operation]
) -> dict[Key, Candidate]:
    """Each misreading everywhere, in each unit alone and, in a short chain, at each op alone."""
    operations = chain.operations
    alike: dict[tuple[str, str], dict[int, Misreading]] = defaultdict(dict)
    for index in range(len(operations)):
        for each in _misreadings_at(chain, index, found, order, siblings):
            if each.guesses or "{}" not in each.words:
                alike[each.kind, each.words][index] = each
    is_short = sum(each.op == "attention" and each.site.axes == "heads" for each in operations) < 2

    candidates: dict[Key, Candidate] = {}
    for label, at in alike.items():
        places = {tuple(at): ""}
        for index in at:
            site = operations[index].site
            in_unit = tuple(i for i in at if operations[i].site.unit == site.unit)
            same_site = tuple(i for i in at if operations[i].site.local == site.local)
            places.setdefault(in_unit, f"in {describe_unit(site.unit)}")
            if at[index].together:
                continue
            places.setdefault(same_site, f"at every {site.local}")
            if is_short or label[0] in ("position_offset", "bias_dropped", "weight_transposed"):
                places.setdefault((index,), f"at {site.shown_as}")
        for indices, where in places.items():
            candidates[*label, indices] = Candidate({i: at[i] for i in indices}, where)
    return candidates


def _misreadings_at(
    chain: Chain, index: int, found: Clues, order: Tensor | None, siblings: Sequence[Operation]
) -> Iterator[Misreading]:
    operation = chain.operations[index]
    site, is_last = operation.site, index == len(chain.operations) - 1
    yield from misreadings(operation, found)
    if is_last and order is not None:
        yield tokenwise.reordered(operation, order)
    has_scores = any(each.op == "attention" for each in chain.operations[index:])
    if is_last:
        is_scaled = operation.op not in ("add", "") and site.axes != "scores"
    else:
        is_scaled = operation.op in ("linear", "embedding") or site.local.endswith("_post")
        is_scaled &= operation.op != "add" and not (has_scores and site.local in _BEFORE_SCORES)
    if is_scaled:
        yield from tokenwise.scalings(operation)
    if site.local in _GATED and _GATED.issubset(each.site.local for each in chain.operations):
        yield tokenwise.both_scaled(operation)
    if is_last and site.local in _GATED:
        for other in siblings:
            if other.site.local in _GATED - {site.local}:
                yield tokenwise.swapped(operation, other)
