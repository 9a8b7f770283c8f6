"""DeepSeek V2 to V3.2, and Kimi K2: latent attention, and experts beside a shared one."""

import math
from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    common,
    llama,
    mixtures,
    rotary,
)
from llmlab.models.architecture.layout import QKV, Layout, Module, Names, bare
from llmlab.models.architecture.spec import (
    Experts,
    LatentAttention,
    Norm,
    Router,
    Spec,
)

_EXPERT_NAMES: Names = {
    "moe.logits": "mlp.gate",
    "moe.chosen": bare("mlp.gate.e_score_correction_bias"),
    **mixtures.shared("mlp.shared_experts"),
}


def describe(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        q_lora_rank=1536,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
        first_k_dense_replace=3,
        max_position_embeddings=4096,
    )
    return with_experts(config, *with_latent_attention(config), mixtures.deepseek_router(config))


def describe_v2(config: Config) -> tuple[Spec, Layout]:
    """Its scores are a softmax, with no bias, and a group is ranked by its best expert."""
    config.only("scoring_func", "softmax")
    config.only("rope_interleave", True)
    if config.flag("norm_topk_prob", default=False):
        raise config.error(
            "norm_topk_prob",
            "has two meanings: DeepSeek's code renormalises the experts' weights in place of "
            "scaling them, and transformers ignores it. Set it to false to run the model as "
            "transformers does",
        )
    config = config.defaulting(q_lora_rank=1536, n_shared_experts=2, num_nextn_predict_layers=0)
    scale = config.positive("routed_scaling_factor", default=1.0)
    router = mixtures.router(config, wide=True, scale=scale)
    methods = ("greedy", "group_limited_greedy")
    if config.choice("topk_method", methods, default="greedy") != "greedy":
        router = replace(router, **mixtures.groups(config, router, best=1))
    return with_experts(config, *with_latent_attention(config), router)


def describe_sparse(config: Config) -> tuple[Spec, Layout]:
    """V3.2's indexer picks `index_topk` keys for each query. Up to that length, it picks all."""
    config.only("rope_interleave", True)
    spec, layout = describe(config.defaulting(max_position_embeddings=163_840))
    common.layer_types(config, spec.n_blocks, ("indexed_attention", "deepseek_sparse_attention"))
    layout = replace(layout, skipped=[*layout.skipped, "*.self_attn.indexer.*"])
    most = config.size("index_topk", default=2048)
    reason = (
        f"Beyond index_topk = {most} tokens, this model attends only to the keys that its indexer "
        "picks, and llmlab does not implement the indexer."
    )
    return cut_short(spec, most, reason), layout


def cut_short(spec: Spec, most: int, reason: str) -> Spec:
    """A model that llmlab computes exactly for only so many tokens."""
    if spec.context is not None and spec.context <= most:
        return spec
    return replace(spec, context=most, context_reason=reason)


def with_latent_attention(config: Config) -> tuple[Spec, Layout]:
    """A model with that, and dense MLPs."""
    config.only("sliding_window")
    d_plain = common.small(config, "qk_nope_head_dim", default=128)
    rotated = common.small(config, "qk_rope_head_dim", default=64)
    if rotated % 2:
        raise config.error("qk_rope_head_dim", "must be even")
    spec = llama.base_spec(config.overriding(head_dim=rotated, num_key_value_heads=None))
    plain = spec.attentions[0]
    assert plain.rotary is not None
    attn = LatentAttention(
        n_heads=plain.n_heads,
        q_rank=config.size("q_lora_rank", default=0, most=common.MOST_CHANNELS) or None,
        kv_rank=common.small(config, "kv_lora_rank", default=512),
        d_plain=d_plain,
        d_value=common.small(config, "v_head_dim", default=128),
        rotary=replace(plain.rotary, interleaved=config.flag("rope_interleave", default=True)),
        scale=(d_plain + rotated) ** -0.5 * _score_gain(rotary.options_of(config)),
        norm=Norm("rms_norm", 1e-6),  # whatever rms_norm_eps says
    )
    queries = "self_attn.q_b_proj" if attn.q_rank else "self_attn.q_proj"
    to_heads = Module("self_attn.kv_b_proj", groups=attn.n_heads, flipped=["attn.q_latent"])
    inner: Names = {
        **{site: name for site, name in llama.LAYOUT.inner.items() if site not in QKV},
        "attn.q_a": "self_attn.q_a_proj",
        "attn.q_a_norm": "self_attn.q_a_layernorm",
        "attn.q+attn.q_pos": Module(queries, groups=attn.n_heads),
        "attn.kv_a+attn.k_pos": "self_attn.kv_a_proj_with_mqa",
        "attn.kv_a_norm": "self_attn.kv_a_layernorm",
        "attn.q_latent+attn.z": to_heads,
    }
    biased = (
        ["attn.q_a", "attn.kv_a", "attn_out"]
        if config.flag("attention_bias", default=False)
        else []
    )
    return spec.with_blocks(mixer=attn), replace(llama.LAYOUT, inner=inner, biased=biased)


def _score_gain(options: Config) -> float:
    """With scaled rotary positions, `mscale_all_dim` makes the scores larger."""
    kind = options.values.get("rope_type") or options.values.get("type")
    if kind in (None, "default"):
        return 1.0
    above, below = (options.number(key, default=0) for key in ("mscale", "mscale_all_dim"))
    # Given only one of the two, transformers amplifies the tables as if it had neither.
    if kind == "yarn" and bool(above) != bool(below) and above != 1:
        raise options.error(
            "mscale" if above else "mscale_all_dim",
            "is read differently by DeepSeek's code and by transformers, unless mscale and "
            "mscale_all_dim are both above zero. Set both",
        )
    return (1 + 0.1 * below * math.log(max(options.positive("factor"), 1))) ** 2 if below else 1.0


def with_experts(config: Config, spec: Spec, layout: Layout, router: Router) -> tuple[Spec, Layout]:
    """In place of the MLP, after the first few blocks. Draft-token blocks follow the last one."""
    config.only("moe_layer_freq", 1)
    config.only("mlp_bias", False)
    n_shared = common.small(
        config.defaulting(n_shared_experts=1), "n_shared_experts", default=0, least=0
    )
    experts = Experts(
        router=router,
        expert=mixtures.gated(config, "moe_intermediate_size"),
        shared=mixtures.gated(config, "moe_intermediate_size", n_shared) if n_shared else None,
    )
    first = config.size("first_k_dense_replace", default=0, least=0)
    types = common.layer_types(config, spec.n_blocks, ("dense", "sparse"), "mlp_layer_types")
    parts = [
        experts if (types[index] == "sparse" if types else index >= first) else block.feed_forward
        for index, block in enumerate(spec.blocks)
    ]
    keys = ("num_nextn_predict_layers", "num_mtp_layers")
    return spec.with_blocks(feed_forward=parts), replace(
        layout,
        kinds={**layout.kinds, Experts: _EXPERT_NAMES},
        experts=mixtures.stored("mlp.experts"),
        skipped=mixtures.drafts(config, spec.n_blocks, *keys, default=1),
    )
