"""Llama 1 to 3, with full or grouped-query attention."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, rotary
from llmlab.models.architecture.layout import QKV, Layout
from llmlab.models.architecture.spec import Block, Mlp, Norm, Spec

LAYOUT = Layout(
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
    junk=["self_attn.rotary_emb.inv_freq"],
)
QK_NORM_NAMES = {"attn.q_norm": "self_attn.q_norm", "attn.k_norm": "self_attn.k_norm"}


def base_spec(
    config: Config,
    *,
    activation: str | None = None,
    share: float | None = None,
    rotary_options: Config | None = None,
) -> Spec:
    """What Llama shares with the families that took over its config."""
    config.only("rope_interleaved", False)
    sizes = common.sizes(config)
    positions = rotary.read(config, sizes.d_head, share=share, options=rotary_options)
    n_kv_heads = config.size("num_key_value_heads", default=sizes.n_heads)
    block = Block(
        mixer=sizes.attention(n_kv_heads=n_kv_heads, rotary=positions.rotary),
        feed_forward=Mlp(
            width=config.size("intermediate_size", most=common.MOST_CHANNELS),
            activation=activation or config.activation("hidden_act", default="silu"),
            gated=True,
        ),
    )
    return sizes.spec(
        block,
        context=positions.context,
        tied=config.flag("tie_word_embeddings", default=False),
        norm=Norm("rms_norm", config.number("rms_norm_eps", default=1e-6)),
    )


def attention_biases(config: Config) -> list[str]:
    return [*QKV, "attn_out"] if config.flag("attention_bias", default=False) else []


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("sliding_window")
    biased = attention_biases(config)
    if config.flag("mlp_bias", default=False):
        biased += ["mlp.pre", "mlp.pre_linear", "mlp_out"]
    return base_spec(config), replace(LAYOUT, biased=biased)
