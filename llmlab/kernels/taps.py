"""Taps for an attention kernel that runs outside a model."""

from torch import Tensor

from llmlab.kernels.ops.softmax import softmax


class PlainTap:
    """Lets every inner result through."""

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        return value

    def softmax(self, scores: Tensor) -> Tensor:
        return self("pattern", softmax(scores))


class KeepingTap(PlainTap):
    """Keeps a copy of each inner result on the CPU."""

    def __init__(self) -> None:
        self.found: dict[str, Tensor] = {}

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        self.found[stage.removeprefix("attn.")] = value.detach().to("cpu", copy=True)
        return value
