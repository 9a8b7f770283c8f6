"""The text models of Qwen3-VL: Qwen3 and its mixture, without windows."""

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import qwen3, qwen_moe, rotary
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec


def _text(config: Config) -> Config:
    config.only("use_sliding_window", False)
    return rotary.for_text(config.defaulting(max_position_embeddings=128_000, rope_theta=5e5))


def describe(config: Config) -> tuple[Spec, Layout]:
    return qwen3.describe(_text(config))


def describe_moe(config: Config) -> tuple[Spec, Layout]:
    config.only("norm_topk_prob", True)  # transformers renormalises whatever it says
    config = _text(config).defaulting(num_key_value_heads=16).overriding(norm_topk_prob=True)
    return qwen_moe.describe_qwen3(config)
