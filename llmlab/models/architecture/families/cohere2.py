"""Command R7B and A: parallel blocks, with rotary positions only in those that have a window."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama, rotary
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Norm, Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("use_qk_norm", False)
    config.only("use_parallel_block", True)
    config.only("order_of_interleaved_layers", "local_attn_first")
    config = config.defaulting(
        sliding_window=4096, max_position_embeddings=8192, tie_word_embeddings=True
    )
    config.size("sliding_window")  # without one, no block would have positions
    spec = llama.base_spec(config).with_blocks(parallel=True, shared_norm=True)
    period = config.size("sliding_window_pattern", default=4)
    windows = common.windows(config, spec.n_blocks, lambda block: (block + 1) % period > 0)
    turning = rotary.interleaved(spec)
    return replace(
        spec.with_mixers(window=windows, rotary=[turning if each else None for each in windows]),
        norm=Norm("layer_norm", config.number("layer_norm_eps", default=1e-5)),
        logit_scale=config.positive("logit_scale", default=0.0625),
    ), replace(llama.LAYOUT, biased=llama.attention_biases(config))
