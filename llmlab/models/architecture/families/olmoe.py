"""OLMoE: Llama with experts, and with one norm across all heads of q and of k."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import llama, mixtures
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Experts, Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("sliding_window")
    config = config.defaulting(max_position_embeddings=4096, rms_norm_eps=1e-5)
    experts = Experts(
        router=mixtures.router(config, renormalise=config.flag("norm_topk_prob", default=False)),
        expert=mixtures.gated(config, "intermediate_size"),
    )
    spec = llama.base_spec(config).with_blocks(feed_forward=experts)
    limit = config.positive("clip_qkv", default=0) or None
    return spec.with_mixers(
        qk_norm="projection", clip_qkv=limit, clip_last=limit is not None
    ), replace(
        llama.LAYOUT,
        inner={**llama.LAYOUT.inner, **llama.QK_NORM_NAMES, "moe.logits": "mlp.gate"},
        experts=mixtures.stored("mlp.experts"),
        biased=llama.attention_biases(config),
    )
