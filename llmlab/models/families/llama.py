"""Llama, with full or grouped-query attention."""

from llmlab.models.config import Config
from llmlab.models.families import common
from llmlab.models.layout import QKV, Layout
from llmlab.models.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("sliding_window")
    config.only("rope_interleaved", False)
    sizes = common.sizes(config)
    spec = Spec(
        **sizes,
        n_kv_heads=config.size("num_key_value_heads", default=sizes["n_heads"]),
        d_mlp=config.size("intermediate_size"),
        context=config.size("max_position_embeddings", default=2048),
        tied=config.flag("tie_word_embeddings", default=False),
        norm="rms_norm",
        eps=config.number("rms_norm_eps", default=1e-6),
        activation=config.activation("hidden_act", default="silu"),
        gated=True,
        rotary=common.rotary(config, sizes["d_head"]),
    )
    biased: list[str] = []
    if config.flag("attention_bias", default=False):
        biased += [*QKV, "attn_out"]
    if config.flag("mlp_bias", default=False):
        biased += ["mlp.pre", "mlp.pre_linear", "mlp_out"]
    return spec, Layout(
        prefix="model.",
        block="layers.{}.",
        outer={"embed": "embed_tokens", "ln_final": "norm"},
        inner={
            "ln1": "input_layernorm",
            "attn.q": "self_attn.q_proj",
            "attn.k": "self_attn.k_proj",
            "attn.v": "self_attn.v_proj",
            "attn_out": "self_attn.o_proj",
            "ln2": "post_attention_layernorm",
            "mlp.pre": "mlp.gate_proj",
            "mlp.pre_linear": "mlp.up_proj",
            "mlp_out": "mlp.down_proj",
        },
        biased=biased,
        junk=["self_attn.rotary_emb.inv_freq"],
    )
