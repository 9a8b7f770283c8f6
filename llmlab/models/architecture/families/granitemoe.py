"""Granite 3's mixture of experts, with the multipliers of the dense model."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    granite,
    mixtures,
)
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import (
    Experts,
    Spec,
)

NAMES = {"moe.logits": "block_sparse_moe.router.layer"}
EXPERTS = {
    mixtures.GATE_UP: "block_sparse_moe.input_linear",
    "moe.out": "block_sparse_moe.output_linear",
}


def experts(config: Config) -> Experts:
    return Experts(
        router=mixtures.router(config, renormalise=True),
        expert=mixtures.gated(config, "intermediate_size"),
    )


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("mlp_bias", False)
    spec, layout = granite.describe(config)
    layout = replace(layout, kinds={Experts: NAMES}, experts=[EXPERTS])
    return spec.with_blocks(feed_forward=experts(config)), layout
