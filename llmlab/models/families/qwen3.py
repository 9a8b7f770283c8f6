"""Qwen3: Qwen2 with a norm on each head of q and k in place of the biases."""

from dataclasses import replace

from llmlab.models.config import Config
from llmlab.models.families import llama, qwen2
from llmlab.models.layout import Layout
from llmlab.models.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    spec, layout = qwen2.describe(config.defaulting(head_dim=128))
    return replace(spec, qk_norm="head"), replace(
        layout,
        inner={**layout.inner, **llama.QK_NORM_NAMES},
        biased=llama.attention_biases(config),
    )
