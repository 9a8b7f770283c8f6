"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama
from llmlab.models.architecture.layout import QKV, Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        num_key_value_heads=32, sliding_window=4096, max_position_embeddings=32_768
    )
    spec, first = llama.base_spec(config), config.size("max_window_layers", default=28, least=0)
    windows = common.windows(config, spec.n_blocks, lambda block: block >= first, has_switch=True)
    return spec.with_mixers(window=windows), replace(llama.LAYOUT, biased=QKV)


def describe_mimo(config: Config) -> tuple[Spec, Layout]:
    """MiMo-7B is Qwen2 with a layer for draft tokens."""
    config.only("use_mrope", False)
    config.only("attention_bias", True)
    spec, layout = describe(config)
    return spec, replace(layout, skipped=["model.mtp_layers.*"])
