"""GLM-4.5 to 5: DeepSeek V3's experts. GLM-4.7-Flash and GLM-5 have its latent attention too."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import deepseek, llama, mixtures
from llmlab.models.architecture.layout import QKV, Layout
from llmlab.models.architecture.spec import Spec

_LATENT = {
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 202_752,
    "rms_norm_eps": 1e-5,
}


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("sliding_window")
    config = config.defaulting(
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        first_k_dense_replace=1,
        topk_group=1,
    )
    spec = llama.base_spec(config, share=0.5)
    if config.flag("use_qk_norm", default=False):
        spec = spec.with_mixers(qk_norm="head")
    layout = replace(
        llama.LAYOUT,
        inner={**llama.LAYOUT.inner, **llama.QK_NORM_NAMES},
        biased=QKV if config.flag("attention_bias", default=False) else (),
    )
    return deepseek.with_experts(config, spec, layout, mixtures.deepseek_router(config))


def describe_lite(config: Config) -> tuple[Spec, Layout]:
    if config.values.get("mlp_layer_types") is None:  # transformers then has one dense block
        config.only("first_k_dense_replace", 1)
    return deepseek.describe(
        config.defaulting(
            **_LATENT, q_lora_rank=768, routed_scaling_factor=1.8, first_k_dense_replace=1
        )
    )


def describe_sparse(config: Config) -> tuple[Spec, Layout]:
    return deepseek.describe_sparse(config.defaulting(**_LATENT, q_lora_rank=2048))
