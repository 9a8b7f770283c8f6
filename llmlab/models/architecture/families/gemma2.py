"""Gemma 2: four norms in a block, a window in every other, and caps on scores and logits."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec

DEFAULTS = {  # a config that is nested in another leaves out every value that is one of these
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
NORM_NAMES = {
    "ln1_post": "post_attention_layernorm",  # in Llama, this name is the MLP's norm
    "ln2": "pre_feedforward_layernorm",
    "ln2_post": "post_feedforward_layernorm",
}


def base(config: Config, rotary_options: Config | None = None) -> tuple[Spec, Layout]:
    """What Gemma 2 and 3 share."""
    if config.flag("use_bidirectional_attention", default=False):
        raise config.error("use_bidirectional_attention", common.NOT_CAUSAL)
    activation = config.activation("hidden_activation", default="gelu_pytorch_tanh")
    spec = llama.base_spec(config, activation=activation, rotary_options=rotary_options)
    spec = replace(
        spec.with_blocks(post_norms=True),
        norm=replace(spec.norm, offset=1.0, cast_first=False),
        embed_scale=spec.d_model**0.5,
        embed_scale_rounded=True,
        logit_softcap=config.positive("final_logit_softcapping", default=0) or None,
    ).with_mixers(scale=config.positive("query_pre_attn_scalar", default=256) ** -0.5)
    inner = {**llama.LAYOUT.inner, **NORM_NAMES}
    return spec, replace(llama.LAYOUT, inner=inner, biased=llama.attention_biases(config))


def describe(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        **DEFAULTS,
        max_position_embeddings=8192,
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    )
    spec, layout = base(config)
    return spec.with_mixers(
        softcap=config.positive("attn_logit_softcapping", default=0) or None,
        window=common.windows(config, spec.n_blocks, lambda block: block % 2 == 0),
    ), layout
