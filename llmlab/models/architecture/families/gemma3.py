"""Gemma 3's text model, alone or within the multimodal checkpoint."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, gemma2, llama, rotary
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("attn_logit_softcapping")  # transformers ignores it, and other runtimes apply it
    config = config.defaulting(
        **gemma2.DEFAULTS, vocab_size=262_208, max_position_embeddings=131_072, rope_theta=1e6
    )
    config = config.overriding(original_max_position_embeddings=None)  # each layer type has its own
    full, sliding = rotary.options_by_layer_type(config)
    spec, layout = gemma2.base(config, full)

    local = config.overriding(rope_theta=config.positive("rope_local_base_freq", default=1e4))
    period = config.size("sliding_window_pattern", default=6)
    windows = common.windows(config, spec.n_blocks, lambda block: (block + 1) % period > 0)
    spec = rotary.with_windows(spec, windows, local, sliding).with_mixers(qk_norm="head")
    return spec, replace(layout, inner={**layout.inner, **llama.QK_NORM_NAMES})


def describe_nested(config: Config) -> tuple[Spec, Layout]:
    config.only("final_logit_softcapping")  # here transformers ignores this one too
    return describe(config)
