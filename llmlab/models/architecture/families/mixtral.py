"""Mixtral: Mistral with experts in every block."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama, mixtures
from llmlab.models.architecture.layout import Layout, Names, bare
from llmlab.models.architecture.spec import Experts, Spec


def _stored(module: str) -> list[Names]:
    router: Names = {
        "moe.logits": f"{module}.gate",
        "moe.chosen": bare(f"{module}.e_score_correction_bias"),  # MiniMax has one
    }
    return [{**router, **each} for each in mixtures.stored(f"{module}.experts", mixtures.NUMBERED)]


# transformers renames the module when it loads a file.
LAYOUT = replace(llama.LAYOUT, experts=[*_stored("block_sparse_moe"), *_stored("mlp")])


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("layer_types")
    config = config.defaulting(
        num_key_value_heads=8, max_position_embeddings=131_072, rms_norm_eps=1e-5, rope_theta=1e6
    )
    experts = Experts(
        router=mixtures.router(config, renormalise=True),
        expert=mixtures.gated(config, "intermediate_size"),
    )
    spec = llama.base_spec(config).with_blocks(feed_forward=experts)
    return spec.with_mixers(window=common.windows(config, spec.n_blocks)), LAYOUT
