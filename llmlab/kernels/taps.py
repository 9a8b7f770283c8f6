"""Taps for an attention kernel that runs outside a model."""

from collections.abc import Mapping

from torch import Tensor

from llmlab.kernels import eager


class PlainTap:
    """Lets every inner result through."""

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        return value

    def softmax(self, scores: Tensor) -> Tensor:
        return self("pattern", eager.softmax(scores))


class Stages(PlainTap):
    """Keeps a copy of each inner result on the CPU. Those that are `given` replace the kernel's."""

    def __init__(self, given: Mapping[str, Tensor] | None = None) -> None:
        self._given = given or {}
        self.found: dict[str, Tensor] = {}

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        stage = stage.removeprefix("attn.")
        value = self._given.get(stage, value)
        self.found[stage] = value.detach().to("cpu", copy=True)
        return value
