"""Which misreadings to try in a chain, and at which of its ops."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from torch import Tensor

from llmlab.inspect.replaying import recurrent, routing, wiring
from llmlab.inspect.replaying.chain import Chain
from llmlab.inspect.replaying.operation import Operation
from llmlab.kernels.contract.misreading import Clues, Misreading
from llmlab.kernels.ops import OPS
from llmlab.placement.units import describe_unit

_GATED = {"gate", "up"}
Key = tuple[str, str, tuple[int, ...]]  # a misreading's kind and words, and the ops that make it


class Candidate(NamedTuple):
    """One misreading, made at some of a chain's ops."""

    at: Mapping[int, Misreading]
    where: str  # empty if it is at every op that it can be

    @property
    def misreading(self) -> Misreading:
        return next(iter(self.at.values()))

    def changed(self, number: float) -> dict[int, Operation]:
        return {index: cast(Operation, each.change(number)) for index, each in self.at.items()}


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
    is_short = len({each.site.unit for each in operations if each.mixes_tokens}) < 2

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
    for each in OPS[operation.op].misreadings(operation, found):
        # A copy of the head's matrix would double the memory.
        is_costly = each.kind == "weight_transposed" and site.unit == "head"
        # `routing` fits the router's scale, where the op would only try leaving it out.
        if not is_costly and each.kind != "scale_factor":
            yield each
    by_name = {each.site.name: each for each in (*siblings, *chain.operations)}
    yield from routing.misreadings(operation, by_name)
    yield from recurrent.lost_state(operation, chain.operations, found)
    yield from recurrent.gate_order(operation, chain.operations)
    yield from wiring.of_gate(operation)
    yield from wiring.of_residual_sum(operation)
    yield from wiring.of_update_scale(operation)
    if is_last and order is not None:
        yield wiring.reordered(operation, order)
    if is_last:
        is_scaled = operation.op not in ("add", "") and site.axes != "scores"
        is_scaled &= site.holds != "choice"
    else:
        ends_sublayer = site.holds == "update" and site.part_of is None
        is_scaled = operation.op in ("linear", "embedding") or ends_sublayer
        # A factor on queries or keys is also an attention scale, and is reported as that.
        has_scores = any(each.op == "attention" for each in chain.operations[index:])
        is_scaled &= not (has_scores and site.holds in ("queries", "keys"))
        # A factor before a site's closing `scale` op is also one after it, and is tried there.
        last = chain.operations[-1]
        is_scaled &= not (last.op == "scale" and site.part_of == last.site.name)
    if is_scaled and not routing.is_routed_scale(operation, chain.operations):
        yield from wiring.scalings(operation)
    if site.holds in _GATED and _GATED.issubset(each.site.holds for each in chain.operations):
        yield wiring.both_scaled(operation)
    if is_last and site.holds in _GATED:
        for other in siblings:
            if other.site.holds in _GATED - {site.holds} and other.site.routed == site.routed:
                yield wiring.swapped(operation, other)
