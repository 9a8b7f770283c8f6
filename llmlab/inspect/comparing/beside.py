"""One token's values at one site, beside the right ones."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.comparison_record import ComparisonRecord
from llmlab.models.architecture.sites import Site


class Beside(NamedTuple):
    """Both are `[heads or 1, width]`."""

    got: npt.NDArray[np.float64]
    right: npt.NDArray[np.float64]

    @staticmethod
    def of(result: ComparisonRecord, site: str, row: int, token: int) -> "Beside":
        if result.values is None:
            raise LlmlabError("This comparison has only the errors, and not the values.")
        pair = result.values(site, row, token)
        return Beside(*(x.detach().cpu().double().numpy() for x in pair))

    @property
    def gaps(self) -> npt.NDArray[np.float64]:
        """The size of each difference, which is infinite where only the run is not finite."""
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(self.got - self.right), nan=np.inf, posinf=np.inf)
        return np.where(np.isfinite(self.right), gaps, 0.0)

    def largest(self, n: int) -> list[tuple[int, int, str, str, str]]:
        """The `n` largest differences: head, channel, the run's value, the right one, their gap."""
        rows = []
        for at in np.argsort(-self.gaps, axis=None, kind="stable")[:n].tolist():
            got, right = float(self.got.flat[at]), float(self.right.flat[at])
            head, column = divmod(int(at), int(self.got.shape[1]))
            rows.append((head, column, f"{got:.7g}", f"{right:.7g}", f"{got - right:+.3g}"))
        return rows

    def sample(self, most: int) -> npt.NDArray[np.int64]:
        """Flat indices of at most `most` values: the largest difference of each stretch."""
        gaps = self.gaps.ravel()
        stride = -(-gaps.size // most)
        stretches = np.pad(gaps, (0, -gaps.size % stride), constant_values=-1).reshape(-1, stride)
        return np.asarray(np.arange(0, gaps.size, stride) + stretches.argmax(1), np.int64)


def column_of(site: Site) -> str:
    """What the last axis of a site counts."""
    by_content = {"logits": "token id", "router logits": "expert"}
    by_content |= {"choice": "place", "router weights": "place"}
    return "key" if site.axes == "scores" else by_content.get(str(site.holds), "channel")


def experts_of_rows(result: ComparisonRecord, site: str, row: int, token: int) -> list[int] | None:
    """At a routed site: the expert of each row of its `Beside`, if the comparison knows them."""
    found = result.site(site)
    if not found.routed or result.experts_at is None:
        return None
    return result.experts_at(found.unit, row, token)
