"""Which experts each token went to."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from llmlab.models.architecture.sites import Site


class Route(NamedTuple):
    """One block in one pass. The arrays are `[batch, tokens, k]`, and idle tokens mean nothing."""

    experts: npt.NDArray[np.int64]
    weights: npt.NDArray[np.float32]  # NaN if a kernel failed before they were computed
    n_experts: int


class Load(NamedTuple):
    """How many of a run's tokens chose each expert.

    A token whose router weights are NaN is left out of that block, since its choice is arbitrary.
    """

    blocks: list[int]
    counts: npt.NDArray[np.int64]  # [blocks, experts]
    tokens: npt.NDArray[np.int64]  # [blocks]: those that were counted
    left_out: bool

    @staticmethod
    def of(passes: Iterable[tuple[Mapping[int, Route], npt.NDArray[np.bool_]]]) -> "Load":
        """From each pass's routes, and the mask `[batch, tokens]` of the tokens to count."""
        counts, tokens, left_out = dict[int, npt.NDArray[np.int64]](), Counter[int](), False
        for routes, counted in passes:
            for block, (experts, weights, n_experts) in routes.items():
                sound = counted & ~np.isnan(weights).any(2)
                found = np.bincount(experts[sound].ravel(), minlength=n_experts)
                counts[block] = counts.get(block, 0) + found
                tokens[block] += int(sound.sum())
                left_out |= bool((sound != counted).any())
        table = np.zeros((len(counts), max(map(len, counts.values()), default=0)), np.int64)
        for row, found in zip(table, counts.values(), strict=True):
            row[: len(found)] = found
        return Load(list(counts), table, np.array(list(tokens.values())), left_out)

    @property
    def shares(self) -> npt.NDArray[np.float64]:
        """Of each block's tokens, `[blocks, experts]`. NaN in a block that counted none."""
        return self.counts / np.where(self.tokens, self.tokens, np.nan)[:, None]

    def words(self) -> str:
        if not self.tokens.any():
            return "Every token was routed on NaN, so there is no load to show"
        block, expert = np.unravel_index(self.counts.argmax(), self.counts.shape)
        counts, tokens = self.counts[self.tokens > 0], int(self.tokens[block])
        sentences = [
            f"The busiest is expert {expert} of block {self.blocks[block]}, chosen by "
            f"{counts.max():,} of {tokens:,} token{'s' * (tokens != 1)}"
        ]
        if unused := int((counts == 0).sum()):
            sentences.append(f"Never chosen: {unused:,} of {counts.size:,} experts")
        return ". ".join(sentences + ["Tokens routed on NaN are left out"] * self.left_out)


def is_routing(site: Site) -> bool:
    """Whether every trace stores the site's values."""
    return site.holds in ("choice", "router weights")


def routes_of(sites: Iterable[Site], values: Mapping[str, Tensor]) -> dict[int, Route]:
    """By block, from a pass's sites in execution order and the values of its routing sites."""
    routes, n_experts = dict[int, Route](), 0
    for site in sites:
        if site.holds == "router logits":
            n_experts = site.width
        elif is_routing(site):
            block, value = int(site.unit), values[site.name].numpy()
            if site.holds == "choice":
                unknown = np.full_like(value, np.nan)
                routes[block] = Route(value.astype(np.int64), unknown, n_experts)
            else:
                routes[block] = routes[block]._replace(weights=value)
    return routes
