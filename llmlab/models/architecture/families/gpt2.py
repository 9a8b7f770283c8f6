"""GPT-2."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common
from llmlab.models.architecture.layout import LINEARS, NORMS, Layout
from llmlab.models.architecture.spec import Spec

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
    return Spec(
        **sizes,
        n_kv_heads=sizes["n_heads"],
        d_mlp=config.size("n_inner", default=4 * sizes["d_model"], most=common.MOST_CHANNELS),
        context=config.size("n_positions", "max_position_embeddings", default=1024),
        tied=config.flag("tie_word_embeddings", default=True),
        eps=config.number("layer_norm_epsilon", default=1e-5),
        activation=config.activation("activation_function", default="gelu_new"),
        learned_positions=True,
        scale=None if config.flag("scale_attn_weights", default=True) else 1.0,
    )


def describe(config: Config) -> tuple[Spec, Layout]:
    spec = replace(
        base_spec(config),
        scale_by_depth=config.flag("scale_attn_by_inverse_layer_idx", default=False),
        upcast=config.flag("reorder_and_upcast_attn", default=False),
    )
    return spec, LAYOUT
