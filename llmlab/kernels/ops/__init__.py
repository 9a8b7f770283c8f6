"""The ops that a model is made of, one to a file. A new one is listed here."""

from collections.abc import Mapping

from llmlab.errors import unknown
from llmlab.kernels.contract.op import Op
from llmlab.kernels.ops import (
    activation,
    add,
    attention,
    cache_write,
    clamp,
    copy,
    embedding,
    identity,
    layer_norm,
    linear,
    rms_norm,
    rope,
    scale,
    softcap,
    softmax,
    zero_padding,
)

OPS: Mapping[str, Op] = {
    op.name: op
    for op in (
        linear.OP,
        rms_norm.OP,
        layer_norm.OP,
        rope.OP,
        attention.OP,
        softmax.OP,
        activation.OP,
        add.OP,
        copy.OP,
        embedding.OP,
        scale.OP,
        softcap.OP,
        clamp.OP,
        zero_padding.OP,
        cache_write.OP,
        identity.OP,
    )
}
# Those whose kernels users choose, in the order of the columns of `model.kernels`.
KERNEL_OPS: Mapping[str, Op] = {name: op for name, op in OPS.items() if op.swappable}


def check_op(op: object) -> str:
    if not isinstance(op, str) or op not in KERNEL_OPS:
        raise unknown("op", op, KERNEL_OPS)
    return op
