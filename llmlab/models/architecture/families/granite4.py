"""Granite 4: Mamba-2 in most blocks, and an MLP that may have routed experts beside it."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, granite, granitemoe, llama, mamba2, mixtures
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Mamba, Spec

_MLP_NAMES = {"gate_up": "shared_mlp.input_linear"} | dict.fromkeys(
    ("mlp_out", "mlp.out"), "shared_mlp.output_linear"
)


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("sliding_window")
    config.only("mlp_bias", False)
    config.only("normalization_function", "rmsnorm")
    config = config.defaulting(num_local_experts=8, num_experts_per_tok=2)
    spec = granite.with_multipliers(llama.base_spec(config), config)
    if config.choice("position_embedding_type", ("rope", "nope"), default="nope") == "nope":
        spec = replace(spec.with_mixers(rotary=None), context=None)

    key = "layers_block_type" if config.values.get("layer_types") is None else "layer_types"
    known = (common.LINEAR, common.FULL, *mamba2.OLD_TYPES)
    types = common.layer_types(config, spec.n_blocks, known, key) or [common.LINEAR] * spec.n_blocks
    mixers = [
        spec.attentions[0] if kind in (common.FULL, "attention") else _mamba(config, spec.d_model)
        for kind in types
    ]
    mlp = mixtures.gated(config, "shared_intermediate_size")
    routed = config.size("num_local_experts", default=0, least=0)
    part = replace(granitemoe.experts(config), shared=mlp) if routed else mlp

    mamba = mamba2.names(
        "mamba",
        bias=config.flag("mamba_proj_bias", default=False),
        conv_bias=config.flag("mamba_conv_bias", default=True),
    )
    inner = {site: name for site, name in llama.LAYOUT.inner.items() if "mlp" not in site}
    return spec.with_blocks(mixer=mixers, feed_forward=part), replace(
        llama.LAYOUT,
        inner=inner | _MLP_NAMES,
        kinds={Mamba: mamba},
        experts=granitemoe.STORED,
        biased=llama.attention_biases(config),
    )


def _mamba(config: Config, d_model: int) -> Mamba:
    config.only("hidden_act", "silu")  # it is the convolution's too
    n_heads = common.small(config, "mamba_n_heads", default=128)
    n_groups = common.small(config, "mamba_n_groups", default=1)
    config.quotient(n_heads, n_groups, "mamba_n_groups must divide mamba_n_heads")
    width = common.small(config, "mamba_expand", default=2) * d_model
    d_head = config.quotient(width, n_heads, "mamba_n_heads must divide mamba_expand × hidden_size")
    if config.values.get("mamba_d_head") not in (None, "auto", d_head):
        raise config.error("mamba_d_head", f"must be {d_head}, to agree with mamba_expand")
    least, most = mamba2.step_limits(config)
    return Mamba(
        n_heads=n_heads,
        d_head=d_head,
        n_groups=n_groups,
        d_state=common.small(config, "mamba_d_state", default=256),
        taps=common.taps(config, "mamba_d_conv", default=4),
        norm_groups=n_groups,
        least_step=least,
        most_step=most,
    )
