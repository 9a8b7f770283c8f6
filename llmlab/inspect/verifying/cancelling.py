"""Tells a fault from a convention: a difference at some sites that cancels within their block.

Such an engine orders q's and k's channels otherwise, say, or scales q before it is dumped. The
difference is undone in the recorded values, and the block is judged again. It has cancelled only if
that mends what depends on it, and breaks nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from llmlab.inspect.comparing.fault import Explanation
from llmlab.inspect.replaying import clues
from llmlab.inspect.verifying.examination import Examination
from llmlab.kernels import eager
from llmlab.models.positions import rotary_tables
from llmlab.models.sites import Site

_QUERIES = ("attn.q", "attn.q_norm", "attn.rot_q")
_KEYS = ("attn.k", "attn.k_norm", "attn.rot_k")
_SHARING_CHANNELS = (("attn.v", "attn.z"), ("mlp.pre", "mlp.pre_linear", "mlp.post"))

Arrays = Mapping[str, Tensor]  # one unit's, by local name


class Convention(NamedTuple):
    words: str
    undo: Callable[[Arrays, Site], Arrays]  # the arrays that it changes, given the first wrong site
    symmetric: bool = False  # it is made to q and k alike, and cannot change their product


def conventions(exam: Examination, site: Site, found: Explanation | None) -> Iterator[Convention]:
    """Those that could account for the error at a site."""
    if found is None:
        return
    local = site.local
    stage = next((each.index(local) for each in (_QUERIES, _KEYS) if local in each), None)
    queries, keys = ((), ()) if stage is None else (_QUERIES[stage:], _KEYS[stage:])

    def mapped(changes: Mapping[str, Callable[[Tensor], Tensor]]) -> Callable[..., Arrays]:
        return lambda xs, _: {name: fn(xs[name]) for name, fn in changes.items() if name in xs}

    if found.kind == "channel_order":
        order = clues.channel_order(exam.recorded[site.name], exam.truth(site.name).value)
        if order is not None:
            back = order.argsort()
            group = next((each for each in _SHARING_CHANNELS if local in each), queries + keys)
            undo = mapped(dict.fromkeys(group, lambda x: x[..., back]))
            yield Convention("has its channels in another order", undo, stage is not None)
    elif found.kind == "scale_factor" and (factor := found.value):
        words = f"is multiplied by {factor:.4g}"
        own = dict.fromkeys(keys if local in _KEYS else queries or [local], lambda x: x / factor)
        yield Convention(words, mapped(own))
        if stage is not None:  # the product may have been dumped with the factor in it
            yield Convention(words, mapped(own | {"attn.qk": lambda x: x / factor}))
        if local in _QUERIES:
            both = own | dict.fromkeys(keys, lambda x: x / factor)
            yield Convention(words, mapped(both))
            yield Convention(words, mapped(both | {"attn.qk": lambda x: x / factor**2}))
            yield Convention(words, mapped(own | dict.fromkeys(keys, lambda x: x * factor)), True)
    elif found.kind == "position_offset" and site.op == "rope" and found.value:
        offset = int(found.value)

        def turn_back(xs: Arrays, at: Site) -> Arrays:
            rotary = exam.reference.spec.rotary_of(int(at.unit))
            assert rotary is not None
            back = exam.reference.tokens.positions * 0 - offset
            tables = rotary_tables(replace(rotary, amplitude=1.0), back)
            return {
                name: eager.rope(xs[name].float(), *tables, interleaved=rotary.interleaved)
                for name in ("attn.rot_q", "attn.rot_k")
                if name in xs
            }

        yield Convention(f"has positions that are off by {offset}", turn_back, True)
    elif found.kind == "gate_up_swapped" and site.op == "linear":
        pair = ("mlp.pre", "mlp.pre_linear")
        yield Convention(
            "has changed names with mlp.pre_linear",
            lambda xs, _: {a: xs[b] for a, b in (pair, pair[::-1]) if a in xs and b in xs},
        )


def cancels(exam: Examination, site: Site, convention: Convention) -> bool:
    """If it does, the examination goes on with the convention undone."""
    sites = exam.reference.sites
    own = {sites[name].local: name for name in exam.recorded if sites[name].unit == site.unit}
    undone = convention.undo({local: exam.recorded[name] for local, name in own.items()}, site)
    changed = {own[local]: x for local, x in undone.items()}
    if site.name not in changed:
        return False
    # The recorded sites that are recomputed from a changed one.
    reached, readers = set(changed), list[str]()
    for name, each in sites.items():
        if name not in changed and not reached.isdisjoint(each.reads):
            (readers.append if name in exam.recorded else reached.add)(name)

    if not readers and not convention.symmetric:
        return False
    recorded = exam.recorded | changed
    after = exam.judge([*changed, *readers], recorded)
    before = exam.judged
    if after[site.name].wrong or any(after[n].wrong and not before[n].wrong for n in after):
        return False
    mended = {name for name in after if before[name].wrong and not after[name].wrong}
    mended_locals = {sites[name].local for name in mended}
    both = all(not mended_locals.isdisjoint(each) for each in (_QUERIES, _KEYS))
    # Before the rotation, the same order in q and k is not enough: it must suit the rotation too.
    rotated = site.op == "rope" or exam.reference.spec.rotary is None
    witnessed = bool(readers) or rotated or any(sites[name].op == "rope" for name in changed)
    if mended.isdisjoint(readers) and not (convention.symmetric and both and witnessed):
        return False
    exam.recorded = recorded
    exam.judged |= after
    return True
