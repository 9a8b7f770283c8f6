"""Mistral Small 4: DeepSeek's latent attention and experts, with a softmax router."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import deepseek, mistral, mixtures, rotary
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec

_YARN = mistral.YARN | {"rope_theta": 1e4, "factor": 128, rotary.TRAINED: 8192}


def describe(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        q_lora_rank=1024,
        kv_lora_rank=256,
        qk_nope_head_dim=64,
        topk_group=1,
        num_nextn_predict_layers=0,
        max_position_embeddings=1_048_576,
    )
    options = rotary.options_of(config)
    options = options if options.values else options.overriding(**_YARN)
    # Its partial_rotary_factor only says again how much of a head qk_rope_head_dim is.
    plain = options.overriding(partial_rotary_factor=None, **{mistral.GROWTH: None}).values
    spec, layout = deepseek.with_latent_attention(
        config.overriding(rope_parameters=plain, rope_scaling=None, partial_rotary_factor=None)
    )
    router = mixtures.router(
        config,
        renormalise=config.flag("norm_topk_prob", default=True),
        scale=config.positive("routed_scaling_factor", default=1.0),
    )
    router = replace(router, **mixtures.groups(config, router, best=2))
    spec, layout = deepseek.with_experts(config, spec, layout, router)
    if growth := mistral.query_growth(config, options):
        reason = (
            f"Beyond {rotary.TRAINED} = {growth[1]} tokens, this model scales its queries by their "
            "position, and llmlab does not implement that for latent attention."
        )
        spec = deepseek.cut_short(spec, growth[1], reason)
    return spec, layout
