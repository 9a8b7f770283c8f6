"""MiniMax M2: Mixtral's names, a sigmoid router, and one norm across all heads of q and of k."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama, mixtral, mixtures
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Experts, Spec

# The makers' code reads these, and transformers assumes the published values.
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


def describe(config: Config) -> tuple[Spec, Layout]:
    for key, value in _FIXED.items():
        config.only(key, value)
    config = config.defaulting(
        head_dim=128, num_key_value_heads=8, max_position_embeddings=196_608, rope_theta=5e6
    )
    sizes = common.sizes(config)
    config.only("attn_type_list", [1] * sizes.n_blocks)  # 0 is MiniMax M1's linear attention
    rotated = config.size("rotary_dim", default=sizes.d_head, most=sizes.d_head)
    if rotated % 2 and "rotary_dim" in config.values:
        raise config.error("rotary_dim", "must be even")
    spec = llama.base_spec(config, share=(rotated + 0.5) / sizes.d_head)  # it is rounded down
    rotary = spec.attentions[0].rotary
    if config.values.get("rotary_dim") is not None and rotary and rotary.dims != rotated:
        raise config.error("rotary_dim", "contradicts partial_rotary_factor. Remove one of them")

    router = mixtures.router(config, score="sigmoid", selection_bias=True, renormalise=True)
    experts = Experts(router=router, expert=mixtures.gated(config, "intermediate_size"))
    inner = {**llama.LAYOUT.inner, **llama.QK_NORM_NAMES}
    drafts = mixtures.drafts(config, spec.n_blocks, "num_mtp_modules", default=0)
    layout = replace(mixtral.LAYOUT, inner=inner, skipped=drafts)
    return spec.with_blocks(feed_forward=experts).with_mixers(qk_norm="projection"), layout
