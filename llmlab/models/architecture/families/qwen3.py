"""Qwen3: Qwen2 with a norm on each head of q and k in place of the biases."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import llama, qwen2
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    spec, layout = qwen2.describe(config.defaulting(head_dim=128))
    return spec.with_mixers(qk_norm="head"), replace(
        layout,
        inner={**layout.inner, **llama.QK_NORM_NAMES},
        biased=llama.attention_biases(config),
    )
