"""A chain of ops that ends in a wrong site, to be run with some of its ops changed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from llmlab.inspect.judging.errors import by_head, joined
from llmlab.inspect.replaying.choices import as_set
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.replaying.replay import MANY, Replay
from llmlab.kernels import masks


class Chain:
    """The ops from recorded inputs up to the wrong site, which is the last of them."""

    def __init__(
        self,
        operations: Sequence[Operation],
        recorded: Mapping[str, Tensor],
        slack: Tensor,
        wrong: Tensor,
        tied: Tensor | None = None,
    ) -> None:
        """`slack` is the site's allowance, and `wrong` `[batch, tokens]` marks its wrong tokens.

        `tied` marks those whose unrecorded choice of experts is a near tie. They would blur a fit.
        """
        self.operations, self.site = operations, operations[-1].site
        names = {self.site.name, *(read for each in operations for read in each.reads)}
        self.recorded = {name: recorded[name] for name in names if name in recorded}
        self._slack, self.wrong, self._tied = slack, wrong, tied
        self._got = self._comparable(self.recorded[self.site.name])
        spread = by_head(slack).norm(dim=-1, keepdim=True).float()
        if self.site.axes == "scores" or self.site.holds == "choice":
            spread = torch.ones_like(spread)
        fitted = wrong if tied is None or not (wrong & ~tied).any() else wrong & ~tied
        self._weights = (fitted[:, None, :, None] / spread).nan_to_num(0.0, 0.0)
        self.right = self._run({}, {})
        self.error = self.residual({})

    def first(self, n: int) -> "Chain":
        """On the first tokens alone, where it has all of them: they do not depend on the rest."""
        lengths = {x.shape[-2] for x in self.recorded.values()}  # keys may be more than queries
        if n >= max(lengths) or len(lengths) > 1 or any(op.skipped for op in self.operations):
            return self
        keyed = {read for each in self.operations if each.reported for read in each.reads[3:]}
        keyed |= {self.site.name} if self.site.axes == "scores" else set()
        recorded = {
            name: x[..., :n, :n] if name in keyed else x[..., :n, :]
            for name, x in self.recorded.items()
        }
        operations = [replace(each, tokens=each.tokens.first(n)) for each in self.operations]
        tied = None if self._tied is None else self._tied[:, :n]
        return Chain(operations, recorded, self._slack[..., :n, :], self.wrong[:, :n], tied)

    def residual(self, changed: Mapping[int, Operation]) -> Tensor:
        """The error that is left at the wrong tokens with these ops, in units of the allowance."""
        out = self._comparable(self._run(changed, self.right)[self.site.name])
        return torch.where(self._weights > 0, (out - self._got) * self._weights, 0)

    def is_reproduced(self, changed: Mapping[int, Operation], idle: Tensor | None) -> bool:
        operations = [changed.get(index, each) for index, each in enumerate(self.operations)]
        findings = Replay(self.recorded, MANY // 2, every_choice=True).advance(operations)
        excess = joined(each.errors for each in findings if each.errors is not None).excess
        if idle is not None:
            excess = excess.masked_fill(idle[:, : excess.shape[1]], 0)
        return bool(excess.max() <= 1)

    def _run(
        self, changed: Mapping[int, Operation], right: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Ops that no change reaches keep their `right` values."""
        values, touched = {**self.recorded, **right}, set[str]()
        for index, operation in enumerate(self.operations):
            if not right or index in changed or not touched.isdisjoint(operation.reads):
                now = changed.get(index, operation)
                values[operation.site.name] = now.run([values[read] for read in now.reads])
                touched.add(operation.site.name)
        return values

    @property
    def _n_experts(self) -> int:
        (logits,) = self.operations[-1].reads
        if logits in self.recorded:
            return self.recorded[logits].shape[-1]
        return next(each.width for each in self.operations if each.site.name == logits)

    def _comparable(self, x: Tensor) -> Tensor:
        """Scores matter only through their softmax, and products only where they are not masked."""
        if self.site.holds == "choice":  # its order means nothing
            return by_head(as_set(x, self._n_experts))
        if self.site.holds == "qk":
            last = self.operations[-1]
            distance = masks.distances(x.shape[-2], x.shape[-1], x.device)
            seen = masks.visible(distance, last.tokens.padding, last.options.get("window"))
            return torch.where(seen, x.float(), 0)
        return by_head(x.float().softmax(-1) if self.site.holds == "scores" else x.float())
