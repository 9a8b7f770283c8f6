"""Granite 3's mixture of experts, with the multipliers of the dense model."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    granite,
    mixtures,
)
from llmlab.models.architecture.layout import Layout, Names
from llmlab.models.architecture.spec import (
    Experts,
    Spec,
)

# As it is published, and as transformers holds it.
STORED: list[Names] = [
    {
        "moe.logits": "block_sparse_moe.router.layer",
        mixtures.GATE_UP: "block_sparse_moe.input_linear",
        "moe.out": "block_sparse_moe.output_linear",
    },
    {"moe.logits": "block_sparse_moe.router", **mixtures.stored("block_sparse_moe.experts")[1]},
]


def experts(config: Config) -> Experts:
    return Experts(
        router=mixtures.router(config, renormalise=True),
        expert=mixtures.gated(config, "intermediate_size"),
    )


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("mlp_bias", False)
    spec, layout = granite.describe(config)
    return spec.with_blocks(feed_forward=experts(config)), replace(layout, experts=STORED)
