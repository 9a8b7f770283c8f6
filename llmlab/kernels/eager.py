"""The `eager` backend: each op's definition, in plain PyTorch on any device.

The definitions round where transformers' eager code rounds, so they overflow where it does.
"""

from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.ops.activation import ACTIVATIONS, activation
from llmlab.kernels.ops.add import add
from llmlab.kernels.ops.attention import attention, grouped_product, scale_scores
from llmlab.kernels.ops.copy import copy
from llmlab.kernels.ops.layer_norm import layer_norm
from llmlab.kernels.ops.linear import linear
from llmlab.kernels.ops.rms_norm import rms_norm
from llmlab.kernels.ops.rope import rope
from llmlab.kernels.ops.softmax import softmax
from llmlab.kernels.registry import ANY_FORMAT, built_in

__all__ = [
    "ACTIVATIONS",
    "activation",
    "add",
    "attention",
    "copy",
    "grouped_product",
    "layer_norm",
    "linear",
    "rms_norm",
    "rope",
    "scale_scores",
    "softmax",
]

for _op in KERNEL_OPS.values():
    built_in(_op.name, "eager", formats=[ANY_FORMAT] * _op.packable)(_op.definition)
