"""Taps for an attention kernel that runs outside a model."""

from torch import Tensor

from llmlab.kernels.ops.softmax import pattern_of


class PlainTap:
    """Lets every inner result through."""

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        return value

    def softmax(self, scores: Tensor, sinks: Tensor | None = None) -> Tensor:
        return self("pattern", pattern_of(scores, sinks))


class KeepingTap(PlainTap):
    """Keeps a copy of each inner result on the CPU."""

    def __init__(self) -> None:
        self.found: dict[str, Tensor] = {}

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        self.found[stage.removeprefix("attn.")] = value.detach().to("cpu", copy=True)
        return value
