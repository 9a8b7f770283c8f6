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
    clamped_swiglu,
    concat,
    conv,
    copy,
    decay,
    delta_rule,
    embedding,
    expert_linear,
    expert_sum,
    gain,
    gated_norm,
    head_linear,
    identity,
    layer_norm,
    linear,
    multiply,
    narrow,
    normalize,
    rms_norm,
    rope,
    router,
    router_linear,
    scale,
    sigmoid,
    softcap,
    softmax,
    ssm_scan,
    time_step,
    top_k,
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
        head_linear.OP,
        normalize.OP,
        gated_norm.OP,
        clamped_swiglu.OP,
        sigmoid.OP,
        multiply.OP,
        gain.OP,
        router_linear.OP,
        top_k.OP,
        router.OP,
        expert_linear.OP,
        expert_sum.OP,
        conv.OP,
        time_step.OP,
        decay.OP,
        delta_rule.OP,
        ssm_scan.OP,
        embedding.OP,
        scale.OP,
        softcap.OP,
        clamp.OP,
        narrow.OP,
        concat.OP,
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
