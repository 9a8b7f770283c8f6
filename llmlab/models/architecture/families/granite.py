"""Granite 3, dense: Llama with four constant multipliers."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import llama
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    spec, layout = llama.describe(config)
    return with_multipliers(spec, config), layout


def with_multipliers(spec: Spec, config: Config) -> Spec:
    def factor(key: str, power: int = 1) -> float | None:
        value = config.positive(key, default=1)
        return None if value == 1 else value**power

    spec = spec.with_mixers(scale=config.positive("attention_multiplier", default=1))
    return replace(
        spec.with_blocks(update_scale=factor("residual_multiplier")),
        embed_scale=factor("embedding_multiplier"),
        logit_scale=factor("logits_scaling", -1),  # the logits are divided by it
    )
