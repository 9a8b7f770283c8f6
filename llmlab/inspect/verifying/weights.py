"""Checks one of an engine's weights against the reference's."""

import math
from typing import NamedTuple

from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.engines.arithmetic import Mismatch, Stored
from llmlab.inspect.engines.formats import weight_error
from llmlab.inspect.wording import percent
from llmlab.models.architecture.sites import Site


class WrongWeight(NamedTuple):
    mismatch: Mismatch
    error: float  # as a share of the reference's
    limit: float
    name: str  # of the engine's tensor
    experts: tuple[int, ...] = ()  # those that are wrong, in a weight that has any


def wrong_weight(site: Site, stored: Stored, right: Tensor) -> WrongWeight | None:
    """`None` if it differs only as its format must. One expert does not hide among the rest."""
    if not site.routed or stored.tensor.shape != right.shape or stored.update is not None:
        return _wrong(site, stored, right)
    found = {
        expert: wrong
        for expert, (tensor, own) in enumerate(zip(stored.tensor, right, strict=True))
        if (wrong := _wrong(site, stored._replace(tensor=tensor), own))
    }
    if not found:
        return None
    expert, first = next(iter(found.items()))
    if len(found) == len(right) > 1:
        words = f"in expert {expert} and in every other, {first.mismatch.words}"
    else:
        more = f" (and {len(found) - 1} more)" * (len(found) > 1)
        words = f"in expert {expert}{more}, {first.mismatch.words}"
    return first._replace(mismatch=first.mismatch._replace(words=words), experts=tuple(found))


def _wrong(site: Site, stored: Stored, right: Tensor) -> WrongWeight | None:
    is_table = site.holds in ("tokens", "raw logits", "logits")  # a vocabulary may be padded
    rows = min(len(right), len(stored.tensor)) if is_table else None
    theirs, right = stored.tensor[:rows], right[:rows]
    if theirs.shape != right.shape:
        raise LlmlabError(
            f"{stored.name} has the shape {list(theirs.shape)}, and the reference's "
            f"{list(right.shape)}. Give a reference with the same architecture."
        )
    if theirs.equal(right):
        return None
    error, limit = weight_error(theirs, right, stored.format)
    if not math.isfinite(error):
        words = "is not finite"
    elif stored.update is not None and _is_extra(stored.update[:rows], theirs - right):
        words = "has an adapter's update that the reference lacks"
    elif error > limit:
        words = f"is off by {percent(error)}, where {stored.format} explains {percent(limit)}"
    else:
        return None
    return WrongWeight(
        Mismatch(site.shown_as, f"the weight {stored.name} {words}"), error, limit, stored.name
    )


def _is_extra(update: Tensor, difference: Tensor) -> bool:
    """An update shows in the difference even under a larger rounding error, which is unrelated."""
    size = update.norm()
    share = (difference * update).sum() / size**2  # 1 if the reference lacks it, and 0 if not
    doubt = difference.square().mean().sqrt() / size
    return bool(share > 0.5 and share > 6 * doubt)
