"""GPT-2."""

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common
from llmlab.models.architecture.layout import LINEARS, NORMS, Layout
from llmlab.models.architecture.spec import Block, Mlp, Norm, Spec

LAYOUT = Layout(
    prefix="transformer.",
    block="h.{}.",
    outer={"embed": "wte", "pos_embed": "wpe", "ln_final": "ln_f"},
    inner={
        "ln1": "ln_1",
        "qkv": "attn.c_attn",
        "attn_out": "attn.c_proj",
        "ln2": "ln_2",
        "mlp.pre": "mlp.c_fc",
        "mlp_out": "mlp.c_proj",
    },
    biased=LINEARS | NORMS,
    transposed=True,
    junk=["attn.bias", "attn.masked_bias"],
)


def base_spec(config: Config) -> Spec:
    """What GPT-2 shares with the families that took over its config."""
    sizes = common.sizes(config)
    scales = config.flag("scale_attn_weights", default=True)
    block = Block(
        mixer=sizes.attention(scale=sizes.d_head**-0.5 if scales else 1.0),
        feed_forward=Mlp(
            width=config.size("n_inner", default=4 * sizes.d_model, most=common.MOST_CHANNELS),
            activation=config.activation("activation_function", default="gelu_new"),
        ),
    )
    return sizes.spec(
        block,
        context=config.size("n_positions", "max_position_embeddings", default=1024),
        tied=config.flag("tie_word_embeddings", default=True),
        norm=Norm("layer_norm", config.number("layer_norm_epsilon", default=1e-5)),
        learned_positions=True,
    )


def describe(config: Config) -> tuple[Spec, Layout]:
    spec = base_spec(config)
    if config.flag("scale_attn_by_inverse_layer_idx", default=False):
        scales = [each.scale / depth for depth, each in enumerate(spec.attentions, 1)]
        spec = spec.with_mixers(scale=scales)
    return spec.with_mixers(upcast=config.flag("reorder_and_upcast_attn", default=False)), LAYOUT
