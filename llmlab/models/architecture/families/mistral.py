"""Mistral, which windows every block, and Ministral, whose `layer_types` say which."""

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131_072
    )
    spec = llama.base_spec(config)
    return spec.with_mixers(window=common.windows(config, spec.n_blocks)), llama.LAYOUT
