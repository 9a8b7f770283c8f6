"""Phi-3, and the later Phi models that keep its `model_type`: Llama with fused projections."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama, rotary
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("layer_types")
    config = config.defaulting(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    options = rotary.options_of(config)
    if (options.values.get("rope_type") or options.values.get("type")) in ("su", "yarn"):
        options = options.overriding(rope_type="longrope")  # its earlier names
    spec = llama.base_spec(config, share=1.0, rotary_options=options)
    return spec.with_mixers(window=common.windows(config, spec.n_blocks)), replace(
        llama.LAYOUT,
        inner={
            "ln1": "input_layernorm",
            "qkv": "self_attn.qkv_proj",
            "attn_out": "self_attn.o_proj",
            "ln2": "post_attention_layernorm",
            "gate_up": "mlp.gate_up_proj",
            "mlp_out": "mlp.down_proj",
        },
    )
