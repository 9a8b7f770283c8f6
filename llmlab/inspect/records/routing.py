"""Which experts each token went to."""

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


def is_routing(site: Site) -> bool:
    """Whether every trace stores the site's values."""
    return site.holds in ("choice", "router weights") and site.op != "copy"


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
