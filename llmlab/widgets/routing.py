"""What the page shows of a run's routing: each expert's load, and the experts of one token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from llmlab.inspect.records.record import StepRecord
from llmlab.inspect.records.routing import Route
from llmlab.models.architecture.spec import Spec


def routed_tokens(route: Route) -> npt.NDArray[np.bool_]:
    """Of the first row. A router that is fed NaN still picks experts, but they mean nothing."""
    known = (route.experts[0] >= 0) & (route.experts[0] < route.n_experts)
    return np.asarray((np.isfinite(route.weights[0]) & known).all(-1))


class Load:
    """How many tokens chose each expert. It grows with the run, so no step is counted twice."""

    def __init__(self, spec: Spec) -> None:
        routers = {i: block.experts.router for i, block in enumerate(spec.blocks) if block.experts}
        self.blocks = list(routers)
        self._sizes = [router.n_experts for router in routers.values()]
        self._k = [router.k for router in routers.values()]
        self.clear()

    def clear(self) -> None:
        self._steps: Sequence[StepRecord] = ()
        self._counts = np.zeros((len(self.blocks), max(self._sizes, default=0)), np.uint32)
        self._routed = np.zeros(len(self.blocks), np.int64)  # the tokens that each block counts

    def follow(self, steps: Sequence[StepRecord]) -> None:
        """Count the steps that are new, or all of them if they are of another run."""
        n = len(self._steps)
        if n and (len(steps) < n or steps[n - 1] is not self._steps[-1]):
            self.clear()
        for step in steps[len(self._steps) :]:
            for row, block in enumerate(self.blocks):
                if (route := step.routes.get(block)) is not None:  # else a kernel failed before
                    experts = route.experts[0][routed_tokens(route)]
                    np.add.at(self._counts[row], experts.ravel(), 1)
                    self._routed[row] += len(experts)
        self._steps = list(steps)

    @property
    def n_tokens(self) -> int:
        return sum(step.ids.shape[1] for step in self._steps)

    def state(self, token: int | None) -> dict[str, Any]:
        """A `token` that the run has not reached is left out."""
        return {
            "blocks": self.blocks,
            "n_experts": self._counts.shape[1],
            "load": self._counts.astype("<u4").tobytes(),
            "routed": self._routed.tolist(),
            "most": float(self._shares.max()),
            "words": self._words(),
            "token": None if token is None or token >= self.n_tokens else self._of_token(token),
        }

    @property
    def _shares(self) -> npt.NDArray[np.float64]:
        return self._counts / np.maximum(self._routed, 1)[:, None]

    def _words(self) -> str:
        counted = np.flatnonzero(self._routed)
        if not counted.size:
            return "No token's routing is finite, so this run says nothing about the experts' load."
        row, expert = np.unravel_index(self._shares.argmax(), self._counts.shape)
        size = sum(self._sizes[each] for each in counted)
        unused = size - np.count_nonzero(self._counts)
        words = (
            f"Each token goes to {self._k[row]} of {self._sizes[row]:,} experts. The busiest is "
            f"expert {expert} of block {self.blocks[row]}, with {self._counts[row, expert]:,} of "
            f"{self._routed[row]:,} tokens. {unused:,} of {size:,} were never chosen."
        )
        choices = self.n_tokens * len(self.blocks)
        if left_out := choices - int(self._routed.sum()):
            words += f" Left out, as not finite or not run: {left_out:,} of {choices:,} choices."
        return words

    def _of_token(self, token: int) -> dict[str, Any]:
        """Its experts and their weights in each block, which are empty where it was not routed."""
        at, experts, weights = token, [], []
        for step in self._steps:
            if at < step.ids.shape[1]:
                break
            at -= step.ids.shape[1]
        for block in self.blocks:
            route = step.routes.get(block)
            known = route is not None and routed_tokens(route)[at]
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
    routed = np.concatenate([routed_tokens(route) for route in routes])
    experts = np.concatenate([route.experts[0] for route in routes])[routed]
    weights = np.concatenate([route.weights[0] for route in routes])[routed]
    rows = np.arange(len(routed)) // stride
    cells = np.full((rows[-1] + 1, routes[0].n_experts), -1, np.float32)
    np.maximum.at(cells, (rows[routed, None], experts), np.abs(weights))
    cells[rows[~routed]] = np.nan
    return cells
