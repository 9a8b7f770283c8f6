"""The mixtures of Qwen2 and Qwen3. Qwen2's has a shared expert with a gate of its own."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    common,
    llama,
    mixtures,
)
from llmlab.models.architecture.layout import QKV, Layout
from llmlab.models.architecture.spec import (
    Experts,
    Spec,
)

_NAMES = {
    "moe.logits": "mlp.gate",
    "mlp.gate": "mlp.shared_expert_gate",
    **mixtures.shared("mlp.shared_expert"),
}


def with_experts(
    config: Config, spec: Spec, layout: Layout, *, shared: bool
) -> tuple[Spec, Layout]:
    """In place of the MLP, in the blocks that the config does not keep dense."""
    experts = Experts(
        router=mixtures.router(config, renormalise=config.flag("norm_topk_prob", default=False)),
        expert=mixtures.gated(config, "moe_intermediate_size"),
        shared=mixtures.gated(config, "shared_expert_intermediate_size") if shared else None,
        shared_gate=shared,
    )
    dense = common.block_numbers(config, "mlp_only_layers") or ()
    step = config.size("decoder_sparse_step", default=1)
    parts = [
        block.feed_forward if index in dense or (index + 1) % step else experts
        for index, block in enumerate(spec.blocks)
    ]
    kinds = {**layout.kinds, Experts: _NAMES}
    layout = replace(layout, kinds=kinds, experts=mixtures.stored("mlp.experts"))
    return spec.with_blocks(feed_forward=parts), layout


def describe_qwen2(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        num_key_value_heads=16, sliding_window=4096, max_position_embeddings=32_768
    )
    spec, last = llama.base_spec(config), config.size("max_window_layers", default=28, least=0)
    windows = common.windows(
        config, spec.n_blocks, lambda block: block % 2 == 0 and block < last, has_switch=True
    )
    layout = replace(llama.LAYOUT, biased=QKV if config.flag("qkv_bias", default=True) else ())
    return with_experts(config, spec.with_mixers(window=windows), layout, shared=True)


def describe_qwen3(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        num_key_value_heads=4, sliding_window=4096, max_position_embeddings=32_768
    )
    spec = llama.base_spec(config)
    windows = common.windows(config, spec.n_blocks, has_switch=True)
    if config.flag("use_sliding_window", default=False):  # transformers then windows every block
        config.only("layer_types", [common.SLIDING] * spec.n_blocks)
    inner = {**llama.LAYOUT.inner, **llama.QK_NORM_NAMES}
    layout = replace(llama.LAYOUT, inner=inner, biased=llama.attention_biases(config))
    spec = spec.with_mixers(window=windows, qk_norm="head")
    return with_experts(config, spec, layout, shared=False)
