"""BLOOM."""

from llmlab.kernels.positions import Alibi
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common
from llmlab.models.architecture.layout import LINEARS, NORMS, Layout
from llmlab.models.architecture.spec import Block, Mlp, Norm, Spec

LINEAR_NAMES = {
    "qkv": "self_attention.query_key_value",
    "attn_out": "self_attention.dense",
    "mlp.pre": "mlp.dense_h_to_4h",
    "mlp_out": "mlp.dense_4h_to_h",
}
NORM_NAMES = {"ln1": "input_layernorm", "ln2": "post_attention_layernorm"}


def describe(config: Config) -> tuple[Spec, Layout]:
    sizes = common.sizes(config)
    block = Block(
        # The product, its scale and its bias are one fused call, which rounds once.
        mixer=sizes.attention(alibi=Alibi(), upcast="qk"),
        feed_forward=Mlp(width=4 * sizes.d_model, activation="gelu_tanh"),
        residual_from_norm=config.flag("apply_residual_connection_post_layernorm", default=False),
    )
    spec = sizes.spec(
        block,
        context=None,
        tied=config.flag("tie_word_embeddings", default=True),
        norm=Norm("layer_norm", config.number("layer_norm_epsilon", default=1e-5)),
        embed_norm=True,
    )
    return spec, Layout(
        prefix="transformer.",
        block="h.{}.",
        outer={
            "embed": "word_embeddings",
            "embed_ln": "word_embeddings_layernorm",
            "ln_final": "ln_f",
        },
        inner=NORM_NAMES | LINEAR_NAMES,
        biased=LINEARS | NORMS,
        qkv_groups=sizes.n_heads,
    )
