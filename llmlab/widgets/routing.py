"""What the page shows of a run's routing: each expert's load, and the experts of one token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from llmlab.inspect.records.record import StepRecord
from llmlab.inspect.records.routing import Load, Route
from llmlab.models.architecture.spec import Spec


def _routed_tokens(route: Route) -> npt.NDArray[np.bool_]:
    """Of the first row. A router that is fed NaN still picks experts, but they mean nothing."""
    known = (route.experts[0] >= 0) & (route.experts[0] < route.n_experts)
    return np.asarray((np.isfinite(route.weights[0]) & known).all(-1))


class RunningLoad:
    """A `Load` that grows with the run, so that a redraw counts only the new steps."""

    _steps: Sequence[StepRecord]  # those that are counted
    _load: Load

    def __init__(self, spec: Spec) -> None:
        routers = {i: block.experts.router for i, block in enumerate(spec.blocks) if block.experts}
        self._blocks = list(routers)
        self._shape = len(routers), max(router.n_experts for router in routers.values())
        self._clear()

    def follow(self, steps: Sequence[StepRecord]) -> None:
        """Count the steps that are new, or all of them if they are of another run."""
        n = len(self._steps)
        if n and (len(steps) < n or steps[n - 1] is not self._steps[-1]):
            self._clear()
        new = Load.of((step.routes, step.counted) for step in steps[len(self._steps) :])
        for block, counts, tokens in zip(new.blocks, new.counts, new.tokens, strict=True):
            row = self._blocks.index(block)  # an error leaves the later blocks out
            self._load.counts[row, : len(counts)] += counts
            self._load.tokens[row] += tokens
        self._load = self._load._replace(left_out=self._load.left_out or new.left_out)
        self._steps = list(steps)

    def state(self, token: int | None) -> dict[str, Any]:
        """A `token` that the run has not reached is left out."""
        load, n_tokens = self._load, sum(step.ids.shape[1] for step in self._steps)
        ran = any(step.routes for step in self._steps)
        return {
            "blocks": self._blocks,
            "n_experts": self._shape[1],
            "load": load.counts.astype("<u4").tobytes(),
            "routed": load.tokens.tolist(),
            "most": float(np.nan_to_num(load.shares).max()),
            "words": f"{load.words()}." if ran else "The run ended before it came to any experts.",
            "token": None if token is None or token >= n_tokens else self._of_token(token),
        }

    def _clear(self) -> None:
        self._steps = ()
        counts, tokens = np.zeros(self._shape, np.int64), np.zeros(len(self._blocks), np.int64)
        self._load = Load(self._blocks, counts, tokens, left_out=False)

    def _of_token(self, token: int) -> dict[str, Any]:
        """Its experts and their weights in each block, which are empty where it was not routed."""
        at, experts, weights = token, [], []
        for step in self._steps:
            if at < step.ids.shape[1]:
                break
            at -= step.ids.shape[1]
        for block in self._blocks:
            route = step.routes.get(block)
            known = route is not None and _routed_tokens(route)[at]
            experts.append(route.experts[0, at].tolist() if route and known else [])
            weights.append(route.weights[0, at].tolist() if route and known else [])
        return {"index": token, "experts": experts, "weights": weights}


def weights_by_expert(
    steps: Sequence[StepRecord], block: int, stride: int
) -> npt.NDArray[np.float32]:
    """`[rows, experts]`: the largest weight among a row's `stride` tokens, or -1 if none chose it.

    A row is NaN if one of its tokens was not routed.
    """
    routes = [step.routes[block] for step in steps]
    routed = np.concatenate([_routed_tokens(route) for route in routes])
    experts = np.concatenate([route.experts[0] for route in routes])[routed]
    weights = np.concatenate([route.weights[0] for route in routes])[routed]
    rows = np.arange(len(routed)) // stride
    cells = np.full((rows[-1] + 1, routes[0].n_experts), -1, np.float32)
    np.maximum.at(cells, (rows[routed, None], experts), np.abs(weights))
    cells[rows[~routed]] = np.nan
    return cells
