"""gpt-oss: attention with sinks, a window in every other block, and experts with biases."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    common,
    llama,
    mixtures,
    rotary,
)
from llmlab.models.architecture.layout import Layout, Module, bare
from llmlab.models.architecture.spec import (
    Experts,
    Spec,
)

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def describe(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        attention_bias=True,
    )
    options = rotary.options_of(config)
    spec = llama.base_spec(
        config, rotary_options=options if options.values else options.overriding(**_YARN)
    )
    limits = (
        config.positive("swiglu_alpha", default=1.702),
        config.positive("swiglu_limit", default=7),
    )
    expert = replace(mixtures.gated(config, "intermediate_size"), clamped=limits)
    experts = Experts(router=mixtures.router(config, renormalise=True), expert=expert)
    windows = common.windows(config, spec.n_blocks, lambda block: block % 2 == 0)
    spec = spec.with_blocks(feed_forward=experts).with_mixers(window=windows, sinks=True)

    down = Module("mlp.experts.down_proj", weight="", bias="_bias", biased=True, transposed=True)
    gate_up = replace(down, name="mlp.experts.gate_up_proj", groups=expert.width)  # rows alternate
    return replace(spec, norm=replace(spec.norm, cast_first=False)), replace(
        llama.LAYOUT,
        inner={
            **llama.LAYOUT.inner,
            "attn.sinks": bare("self_attn.sinks"),
            "moe.logits": "mlp.router",
        },
        experts=[{mixtures.GATE_UP: gate_up, "moe.out": down}],
        biased=[*llama.attention_biases(config), "moe.logits"],
    )
