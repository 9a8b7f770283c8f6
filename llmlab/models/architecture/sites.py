"""The named places in a forward pass, and how users name them. `outline.py` finds them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from torch import Tensor

from llmlab.errors import LlmlabError, several, unknown
from llmlab.placement.units import Unit, selector_for

# The token axis is always the last but one.
Axes = Literal[
    "channels",  # [batch, tokens, width]
    "heads",  # [batch, heads, tokens, width]
    "scores",  # [batch, heads, tokens, keys]
    "state",  # [batch, heads, 1, width]: one value for a whole pass, as of its last token
]
# What a site's values are. The decoder states it, and the tools ask this and not the site's name.
Holds = Literal[
    "tokens",  # the embedding of the token ids
    "positions",  # that of learned positions
    "residual",  # the residual stream
    "normed",  # a sublayer's input
    "queries",
    "keys",
    "values",
    "qk",  # the product of queries and keys, before it is scaled or masked
    "scores",  # what the softmax takes, with -inf where it is masked
    "pattern",  # what the softmax gives
    "z",  # the values, weighted by the pattern
    "gate",  # the activation function's input
    "up",  # what a gated MLP multiplies that function's output by
    "hidden",  # the input of the down projection
    "router logits",
    "choice",  # the numbers of each token's experts
    "router weights",  # the weight of each of those
    "expert outputs",  # before they are weighted and summed
    "state",  # what a recurrent op hands to the next pass
    "inner",  # any other value within a sublayer
    "stream",  # the residual stream, and then values that later blocks need
    "update",  # a sublayer's output, on its way into the residual stream
    "raw logits",  # before they are scaled or capped
    "logits",
]


@dataclass(frozen=True)
class Site:
    name: str
    local: str  # the name within its unit
    unit: Unit
    op: str | None  # None passes a value on unchanged
    reads: tuple[str, ...]  # the sites whose values flow in
    width: int
    axes: Axes = "channels"
    heads: int = 1
    hidden: bool = False  # inside a fused kernel
    part_of: str | None = None  # set for a step on the way to that site, which has no name itself
    holds: Holds | None = None  # None only in a saved trace, which does not record it
    cached: bool = False  # its values go into the KV cache
    words: str = ""  # what a verdict calls a step that has no name
    routed: bool = False  # the chosen experts compute it, and its second axis is their k places
    wide: bool = False  # it is float32, whatever the unit's dtype

    @property
    def block(self) -> int | None:
        return self.unit if isinstance(self.unit, int) else None

    @property
    def shown_as(self) -> str:
        """The name that users know it by."""
        return self.part_of or self.name

    @property
    def in_sublayer(self) -> bool:
        """Whether a later op of its sublayer can still absorb a value that is not finite."""
        return self.holds not in ("tokens", "positions", "residual", "stream", "update", "logits")

    @property
    def has_own_magnitudes(self) -> bool:
        """False for experts' numbers, and for what only carries copies of other sites' values."""
        is_window = self.holds == "state" and self.part_of is not None  # a convolution's inputs
        return self.holds not in ("choice", "stream") and not is_window

    def shaped(self, out: Tensor) -> Tensor:
        """Its op's output, split into heads where the op does not know of them."""
        if self.axes == "heads" and out.ndim == 3:
            return out.reshape(*out.shape[:-1], self.heads, -1).transpose(1, 2)
        return out

    @property
    def exposed(self) -> bool:
        return not self.hidden and self.part_of is None


def canonical(name: str) -> str:
    """Our spelling of a name that may be TransformerLens's."""
    name = re.sub(r"\.hook_normalized$", "", name.strip())
    return re.sub(r"(^|\.)hook_", r"\1", name).replace("attn.attn_scores", "attn.scores")


def site_patterns(sites: object) -> list[str]:
    """A name, a glob or several of them, as a list in our spelling."""
    patterns = several(sites)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise LlmlabError(
            f'{sites!r} names no site. Give a name such as "blocks.0.resid_post", a glob such as '
            '"*.attn.z", or a list of them.'
        )
    return [canonical(str(pattern)) for pattern in patterns]


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def match_sites(patterns: Iterable[str], sites: Iterable[Site]) -> list[Site]:
    """The exposed sites that the patterns name, in execution order. Each must match one."""
    named = [site for site in sites if site.part_of is None]
    chosen: set[str] = set()
    for pattern in patterns:
        found = [site for site in named if fnmatchcase(site.name, pattern)]
        if not any(site.exposed for site in found):
            raise _no_match(pattern, found, named)
        chosen.update(site.name for site in found if site.exposed)
    return [site for site in named if site.name in chosen]


def _no_match(pattern: str, hidden: list[Site], sites: list[Site]) -> LlmlabError:
    if hidden:
        blocks = selector_for(dict.fromkeys(site.unit for site in hidden))
        return LlmlabError(
            f"{pattern} is hidden inside a fused attention kernel. To expose it, call "
            f'model.use_kernels("eager", op="attention", blocks="{blocks}").'
        )
    if pattern.endswith("transfer"):
        return LlmlabError(
            f"There is no site {pattern}: a unit has a transfer only where its device or dtype "
            "differs from the one before. model.sites lists them all."
        )
    return unknown("site", pattern, [site.name for site in sites], "model.sites lists them all.")
