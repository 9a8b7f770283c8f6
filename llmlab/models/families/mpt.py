"""MPT. Its options follow MosaicML's original code; transformers ignores most of them."""

from llmlab.models.config import Config
from llmlab.models.families import common
from llmlab.models.layout import LINEARS, NORMS, Layout
from llmlab.models.spec import Alibi, Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    attention, ffn = config.section("attn_config"), config.section("ffn_config")
    for option in ("prefix_lm", "qk_ln", "qk_gn", "rope"):
        attention.only(option, False)
    attention.only("sliding_window_size", -1)
    attention.only("attn_logit_softcapping")
    ffn.only("ffn_type", "mptmlp")
    ffn.only("ffn_act_fn", {"name": "gelu", "approximate": "none"}, {"name": "gelu"})
    config.only("norm_type", "layernorm", "low_precision_layernorm")
    config.only("logit_scale", 1)
    config.only("final_logit_softcapping")
    config.only("block_overrides")

    sizes = common.sizes(config)
    kinds = ("multihead_attention", "multiquery_attention", "grouped_query_attention")
    kind = attention.choice("attn_type", {kind: kind for kind in kinds}, default=kinds[0])
    n_kv_heads = {kinds[0]: sizes["n_heads"], kinds[1]: 1}.get(kind) or attention.size("kv_n_heads")
    # Two defaults are reversed in the original code, which a checkpoint names in auto_map.
    original = "auto_map" in config.values
    alibi = attention.flag("alibi", default=not original)
    no_bias = config.flag("no_bias", default=not original)
    d_mlp = int(config.number("expansion_ratio", default=4) * sizes["d_model"])
    spec = Spec(
        **sizes,
        n_kv_heads=n_kv_heads,
        d_mlp=ffn.size("ffn_hidden_size", default=d_mlp),
        context=config.size("max_seq_len", default=2048),
        tied=config.flag("tie_word_embeddings", default=True),
        eps=config.number("layer_norm_epsilon", "norm_eps", default=1e-5),
        activation="gelu",
        learned_positions=not alibi and config.flag("learned_pos_emb", default=True),
        alibi=Alibi(attention.number("alibi_bias_max", default=8)) if alibi else None,
        scale=attention.number("softmax_scale", default=sizes["d_head"] ** -0.5),
        upcast="scores" if alibi else False,  # the float32 bias promotes them
        clip_qkv=attention.number("clip_qkv", default=0) or None,
    )
    positions = {"pos_embed": "wpe"} if spec.learned_positions else {}
    return spec, Layout(
        prefix="transformer.",
        block="blocks.{}.",
        outer={"embed": "wte", **positions, "ln_final": "norm_f"},
        inner={
            "ln1": "norm_1",
            "qkv": "attn.Wqkv",
            "attn_out": "attn.out_proj",
            "ln2": "norm_2",
            "mlp.pre": "ffn.up_proj",
            "mlp_out": "ffn.down_proj",
        },
        biased=() if no_bias else LINEARS | NORMS,
    )
