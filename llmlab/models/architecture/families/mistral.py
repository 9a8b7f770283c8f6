"""Mistral, which windows every block; Ministral, whose `layer_types` say which; Ministral 3."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama, rotary
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec

GROWTH = "llama_4_scaling_beta"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "mscale": 1,
    "mscale_all_dim": 1,
    rotary.TRAINED: 16_384,
    GROWTH: 0.1,
}


def describe(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131_072
    )
    spec = llama.base_spec(config)
    return spec.with_mixers(window=common.windows(config, spec.n_blocks)), llama.LAYOUT


def describe_ministral3(config: Config) -> tuple[Spec, Layout]:
    """Past the length that it was trained on, queries grow with the logarithm of their position."""
    config.only("layer_types")
    config = config.defaulting(head_dim=128, num_key_value_heads=8, max_position_embeddings=262_144)
    options = rotary.options_of(config)
    options = options if options.values else options.overriding(**YARN)
    spec = llama.base_spec(
        config.defaulting(rms_norm_eps=1e-5), rotary_options=options.overriding(**{GROWTH: None})
    )
    spec = spec.with_mixers(window=common.windows(config, spec.n_blocks))
    keys = spec.attentions[0].rotary
    if keys and (growth := query_growth(config, options)):
        spec = spec.with_mixers(query_rotary=replace(keys, growth=growth))
    return spec, llama.LAYOUT


def query_growth(config: Config, options: Config) -> tuple[float, int] | None:
    """The value of `Rotary.growth`."""
    if not (beta := options.number(GROWTH, default=0)):
        return None
    return beta, config.size(rotary.TRAINED, default=0) or options.size(rotary.TRAINED)
