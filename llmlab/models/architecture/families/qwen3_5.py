"""Qwen3.5, its mixture, and Qwen3-Next: the delta rule in three blocks, then gated attention."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    common,
    llama,
    qwen_moe,
    rotary,
)
from llmlab.models.architecture.layout import Layout, Module, Names, bare
from llmlab.models.architecture.spec import (
    DeltaRule,
    Spec,
)

_QKV = "delta.q+delta.k+delta.v"
_DELTA: Names = {
    "delta.conv_q+delta.conv_k+delta.conv_v": Module("linear_attn.conv1d", between=(1,)),
    "delta.dt": bare("linear_attn.dt_bias"),
    "delta.decay": bare("linear_attn.A_log"),
    "delta.norm": "linear_attn.norm",
    "attn_out": Module("linear_attn.out_proj", biased=False),
}
_PROJECTIONS = {_QKV: "linear_attn.in_proj_qkv"} | {
    f"delta.{x}": f"linear_attn.in_proj_{x}" for x in "zba"
}


def describe(config: Config, projections: Names = _PROJECTIONS) -> tuple[Spec, Layout]:
    config = config.defaulting(head_dim=256, num_key_value_heads=4, max_position_embeddings=32_768)
    config.only("hidden_act", "silu")  # it is the convolution's too
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "swish", "silu")
    config.only("use_sliding_window", False)
    spec = llama.base_spec(rotary.for_text(config), share=0.25)
    delta = DeltaRule(
        n_key_heads=common.small(config, "linear_num_key_heads", default=16),
        n_heads=common.small(config, "linear_num_value_heads", default=32),
        d_key=common.small(config, "linear_key_head_dim", default=128),
        d_value=common.small(config, "linear_value_head_dim", default=128),
        taps=common.taps(config, "linear_conv_kernel_dim", default=4),
        norm=spec.norm,  # the one norm that does not add 1 to its weight
    )
    config.quotient(
        delta.n_heads, delta.n_key_heads, "linear_num_key_heads must divide linear_num_value_heads"
    )
    period = config.size("full_attention_interval", default=4)
    types = common.layer_types(config, spec.n_blocks, (common.LINEAR, common.FULL)) or [
        common.LINEAR if (block + 1) % period else common.FULL for block in range(spec.n_blocks)
    ]
    attention = replace(spec.attentions[0], qk_norm="head", gate=True)
    spec = spec.with_blocks(mixer=[attention if kind == common.FULL else delta for kind in types])

    inner = {site: name for site, name in llama.LAYOUT.inner.items() if site != "attn.q"}
    inner["attn.q+attn.gate"] = Module("self_attn.q_proj", groups=attention.n_heads)
    return replace(spec, norm=replace(spec.norm, offset=1.0, cast_first=False)), replace(
        llama.LAYOUT,
        inner={**inner, **llama.QK_NORM_NAMES},
        kinds={DeltaRule: {**projections, **_DELTA}},
        biased=llama.attention_biases(config),
        skipped=["mtp.*", "model.visual.*"],
    )


def describe_moe(config: Config) -> tuple[Spec, Layout]:
    """Every block has experts, and their weights are always renormalised."""
    config.only("norm_topk_prob", True)
    config.only("mlp_only_layers", [])
    config.only("decoder_sparse_step", 1)
    config = config.defaulting(num_key_value_heads=2)
    config = config.overriding(intermediate_size=1, norm_topk_prob=True)
    return qwen_moe.with_experts(config, *describe(config), shared=True)


def describe_next(config: Config) -> tuple[Spec, Layout]:
    """Its projections are fused into two, whose rows are grouped by key head."""
    config = config.defaulting(num_key_value_heads=2, norm_topk_prob=True)
    groups = common.small(config, "linear_num_key_heads", default=16)
    projections = {
        f"{_QKV}+delta.z": Module("linear_attn.in_proj_qkvz", groups=groups),
        "delta.b+delta.a": Module("linear_attn.in_proj_ba", groups=groups),
    }
    return qwen_moe.with_experts(config, *describe(config, projections), shared=True)
