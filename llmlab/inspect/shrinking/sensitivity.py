"""Estimates the KL that each format of each matrix would cause, from one backward pass.

For small errors, KL is half of the logits' error squared, in the metric of the softmax's Fisher
information. Noise with that covariance is sent back from the logits. The square of a weight's
gradient is then a sample of its own Fisher information. Rounding errors have nearly independent
signs, so a format costs half of the sum of that information times each weight's error squared.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.shrinking.gradients import run_unit
from llmlab.inspect.shrinking.matrices import Matrix
from llmlab.kernels.formats import PACKABLE
from llmlab.kernels.formats.packed import Packed
from llmlab.models.engine.private import Snapshot, reference_settings
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit, describe_unit
from llmlab.progress import Tick

MOST_TOKENS = 1024  # of a prompt; the backward pass holds a block's attention scores whole
_TILE = 2**17  # weights that are rounded at a time


class Sensitivity:
    """`add` takes the prompts a group at a time. It holds one unit's weights at a time."""

    def __init__(
        self, source: Snapshot, matrices: Sequence[Matrix], formats: Collection[str]
    ) -> None:
        self._source = source
        self._program = Program(source.spec, reference_settings(source.spec.n_blocks))
        self._noise = torch.Generator("cpu").manual_seed(0)
        self._tokens = 0
        self._sums = {m.name: {f: 0.0 for f in m.sizes if f and f in formats} for m in matrices}
        self._open: dict[Unit, dict[str, str]] = defaultdict(dict)  # a matrix's name by its role
        for matrix in matrices:
            for use in matrix.uses if self._sums[matrix.name] else ():
                self._open[use.unit][use.role] = matrix.name

    def kl(self, name: str) -> dict[str | None, float]:
        """The mean over tokens, for each format of a matrix. It is infinite if that overflows."""
        sums = [(None, 0.0), *self._sums[name].items()]
        return {format: total / self._tokens / 2 for format, total in sums}

    def add(self, prompts: dict[int, Batch], tick: Tick) -> None:
        """`prompts` are by their number in the corpus."""
        units = list(self._program.units)
        self._tokens += sum(batch.ids.numel() for batch in prompts.values())
        inputs: list[dict[int, Tensor]] = [{}]  # of each unit
        for unit in units[:-1]:
            tick(f"running {describe_unit(unit)}")
            inputs.append(self._forward(unit, prompts, inputs[-1]))
        gradients: dict[int, Tensor] = {}
        for unit in reversed(units):
            tick(f"weighing {describe_unit(unit)}")
            self._backward(unit, prompts, inputs.pop(), gradients)

    def _forward(
        self, unit: Unit, prompts: dict[int, Batch], inputs: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        weights = self._weights(unit)
        return {i: self._run(unit, weights, i, b, inputs.get(i)) for i, b in prompts.items()}

    def _backward(
        self,
        unit: Unit,
        prompts: dict[int, Batch],
        inputs: dict[int, Tensor],
        gradients: dict[int, Tensor],
    ) -> None:
        """Replaces the `gradients` of the unit's outputs by those of its inputs."""
        weights, names = self._weights(unit), self._open[unit]
        if not names and not inputs:
            return
        leaves = [weights[role].requires_grad_() for role in names]
        information = [torch.zeros_like(leaf) for leaf in leaves]
        for index, batch in prompts.items():
            given = [inputs.pop(index).detach().requires_grad_()] if inputs else []
            with torch.enable_grad():
                out = self._run(unit, weights, index, batch, given[0] if given else None)
            seed = self._seed(out) if unit == "head" else gradients[index]
            found = torch.autograd.grad(out, [*leaves, *given], seed, materialize_grads=True)
            for total, gradient in zip(information, found, strict=False):
                total.addcmul_(gradient, gradient)
            if given:
                gradients[index] = found[-1]
            del out, seed, found
        for name, leaf, total in zip(names.values(), leaves, information, strict=True):
            if not total.sum().isfinite():
                raise LlmlabError(
                    f"The gradient of {name} overflows float32, so its formats cannot be weighed. "
                    "llmlab.audit(model) looks for damaged weights."
                )
            self._price(name, leaf.detach().flatten(0, -2), total.flatten(0, -2))

    def _price(self, name: str, weight: Tensor, information: Tensor) -> None:
        used = information.any(1).nonzero()[:, 0]  # not the rows of unseen tokens or idle experts
        for rows in used.split(max(1, _TILE // weight.shape[1])) if len(used) else ():
            tile, worth = weight[rows], information[rows]
            for format in self._sums[name]:
                error = Packed.nearest(PACKABLE[format], tile).rows(slice(None)) - tile
                cost = float(error.square_().flatten() @ worth.flatten())
                self._sums[name][format] += math.inf if math.isnan(cost) else cost

    def _seed(self, logits: Tensor) -> Tensor:
        """Noise whose covariance is `diag(p) - p pᵀ` for each token."""
        p = logits.softmax(-1)
        noise = torch.empty_like(p).random_(2, generator=self._noise).mul_(2).sub_(1).mul_(p.sqrt())
        return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)

    def _run(
        self, unit: Unit, weights: dict[str, Tensor], index: int, batch: Batch, x: Tensor | None
    ) -> Tensor:
        out = run_unit(self._source.spec, self._program, unit, weights, batch, x)
        if not out.isfinite().all():
            raise LlmlabError(
                f"Even in float32 and before any rounding, prompt {index} is not finite after "
                f"{describe_unit(unit)}. llmlab.scan(model, prompts) finds where that starts."
            )
        return out

    def _weights(self, unit: Unit) -> dict[str, Tensor]:
        store = self._source.store
        return {role: store.load(p, HOST, torch.float32) for role, p in store.params[unit].items()}
