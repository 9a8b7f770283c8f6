"""LFM2 and its mixture: short convolutions in most blocks, and attention in the rest."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    common,
    llama,
    mixtures,
)
from llmlab.models.architecture.layout import Layout, Module, bare
from llmlab.models.architecture.spec import (
    Experts,
    ShortConv,
    Spec,
)

_LAYOUT = replace(
    llama.LAYOUT,
    outer={"embed": "embed_tokens", "ln_final": "embedding_norm"},
    inner={
        **llama.LAYOUT.inner,
        "ln1": "operator_norm",
        "attn.q_norm": "self_attn.q_layernorm",
        "attn.k_norm": "self_attn.k_layernorm",
        "attn_out": "self_attn.out_proj",
        "ln2": "ffn_norm",
        "mlp.pre": "feed_forward.w1",
        "mlp.pre_linear": "feed_forward.w3",
        "mlp_out": "feed_forward.w2",
        "moe.logits": "feed_forward.gate",
        "moe.chosen": bare("feed_forward.expert_bias"),
    },
    experts=mixtures.stored("feed_forward.experts", mixtures.NUMBERED),
)


def _base(config: Config, width: int) -> tuple[Spec, Layout]:
    config.only("hidden_act", "silu")
    config.only("block_use_swiglu", True)
    config.only("use_pos_enc", True)
    config.only("sliding_window")
    config = config.defaulting(
        num_key_value_heads=8, max_position_embeddings=128_000, rope_theta=1e6
    )
    config = config.overriding(
        intermediate_size=width,
        rms_norm_eps=config.number("norm_eps", default=1e-5),
        tie_word_embeddings=config.flag(
            "tie_embedding", default=config.flag("tie_word_embeddings", default=True)
        ),
    )
    spec = llama.base_spec(config, activation="silu").with_mixers(qk_norm="head")
    types = common.layer_types(config, spec.n_blocks, ("conv", common.FULL))
    if types is None and (attending := common.block_numbers(config, "full_attn_idxs")) is not None:
        types = [common.FULL if block in attending else "conv" for block in range(spec.n_blocks)]
    conv = ShortConv(taps=common.taps(config, "conv_L_cache", default=3))
    if types:
        spec = spec.with_blocks(
            mixer=[conv if kind == "conv" else spec.attentions[0] for kind in types]
        )

    biased = config.flag("conv_bias", default=False)
    names = {
        "conv.b+conv.c+conv.x": Module("conv.in_proj", biased=biased),
        "conv.y": Module("conv.conv", biased=biased, between=(1,)),
        "attn_out": Module("conv.out_proj", biased=biased),
    }
    return spec, replace(_LAYOUT, kinds={ShortConv: names})


def describe(config: Config) -> tuple[Spec, Layout]:
    key = "intermediate_size" if config.values.get("block_ff_dim") is None else "block_ff_dim"
    width = config.size(key, most=common.MOST_CHANNELS)
    if config.flag("block_auto_adjust_ff_dim", default=True):
        width = int(2 * width / 3)
        if config.values.get("block_ffn_dim_multiplier", 1.0) is not None:
            width = int(width * config.positive("block_ffn_dim_multiplier", default=1.0))
            width += -width % config.size("block_multiple_of", default=256)
        if not 0 < width <= common.MOST_CHANNELS:
            others = "block_ffn_dim_multiplier and block_multiple_of"
            raise config.error(key, f"makes an MLP {width:.3g} wide, with {others}")
    return _base(config, width)


def describe_moe(config: Config) -> tuple[Spec, Layout]:
    spec, layout = _base(config, config.size("intermediate_size", most=common.MOST_CHANNELS))
    router = mixtures.router(
        config,
        score="sigmoid",
        selection_bias=config.flag("use_expert_bias", default=True),
        renormalise=config.flag("norm_topk_prob", default=True),
        eps=1e-6,
        scale=config.positive("routed_scaling_factor", default=1.0),
    )
    experts = Experts(router=router, expert=mixtures.gated(config, "moe_intermediate_size"))
    dense = config.size("num_dense_layers", default=2, least=0)
    parts = [block.feed_forward if i < dense else experts for i, block in enumerate(spec.blocks)]
    return spec.with_blocks(feed_forward=parts), layout
