"""GPT-NeoX and Pythia."""

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, rotary
from llmlab.models.architecture.layout import LINEARS, NORMS, Layout
from llmlab.models.architecture.spec import Block, Mlp, Norm, Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    sizes = common.sizes(config)
    positions = rotary.read(config, sizes.d_head, share=0.25)
    block = Block(
        mixer=sizes.attention(rotary=positions.rotary),
        feed_forward=Mlp(
            width=config.size("intermediate_size", most=common.MOST_CHANNELS),
            activation=config.activation("hidden_act", default="gelu"),
        ),
        parallel=config.flag("use_parallel_residual", default=True),
    )
    spec = sizes.spec(
        block,
        context=positions.context,
        tied=config.flag("tie_word_embeddings", default=False),
        norm=Norm("layer_norm", config.number("layer_norm_eps", default=1e-5)),
    )
    attention_bias = config.flag("attention_bias", default=True)
    return spec, Layout(
        prefix="gpt_neox.",
        block="layers.{}.",
        outer={"embed": "embed_in", "ln_final": "final_layer_norm"},
        inner={
            "ln1": "input_layernorm",
            "qkv": "attention.query_key_value",
            "attn_out": "attention.dense",
            "ln2": "post_attention_layernorm",
            "mlp.pre": "mlp.dense_h_to_4h",
            "mlp_out": "mlp.dense_4h_to_h",
        },
        head="embed_out",
        biased=NORMS | (LINEARS if attention_bias else {"mlp.pre", "mlp_out"}),
        qkv_groups=sizes.n_heads,
        junk=["attention.bias", "attention.masked_bias", "attention.rotary_emb.inv_freq"],
    )
