"""Gemma 4: heads that differ by block, shared keys and values, per-layer inputs, and experts."""

from dataclasses import replace
from math import inf

from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    common,
    gemma2,
    llama,
    mixtures,
    rotary,
)
from llmlab.models.architecture.layout import Layout, bare
from llmlab.models.architecture.spec import (
    LAYER_INPUTS,
    Attention,
    Experts,
    LayerInputs,
    Mlp,
    Riders,
    Spec,
)

_ROTARY = {
    common.SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    common.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_APART, _STACKED, _ = mixtures.stored("experts")
_LAYOUT = replace(
    llama.LAYOUT,
    outer={
        **llama.LAYOUT.outer,
        "layer_embed": "embed_tokens_per_layer",
        "layer_proj": "per_layer_model_projection",
        "layer_proj_norm": "per_layer_projection_norm",
    },
    inner={
        **llama.LAYOUT.inner,
        **llama.QK_NORM_NAMES,
        **gemma2.NORM_NAMES,
        "moe.router_in": bare("router.scale"),
        "moe.logits": "router.proj",
        "moe.weights": bare("router.per_expert_scale"),
        "moe.ln": "pre_feedforward_layernorm_2",
        "moe.ln_post": "post_feedforward_layernorm_2",
        "mlp.out": "mlp.down_proj",
        "mlp.ln_post": "post_feedforward_layernorm_1",
        "layer_input.gate": "per_layer_input_gate",
        "layer_input.out": "per_layer_projection",
        "layer_input.norm": "post_per_layer_input_norm",
        "resid_post": bare("layer_scalar"),
    },
    experts=[_STACKED, _APART],
)


def describe(config: Config) -> tuple[Spec, Layout]:
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.error("use_bidirectional_attention", common.NOT_CAUSAL)
    config.only("attn_logit_softcapping")  # transformers ignores it
    config.only("rope_scaling")
    config = config.defaulting(
        **gemma2.DEFAULTS | {"num_hidden_layers": 30, "sliding_window": 512},
        vocab_size=262_144,
        max_position_embeddings=131_072,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262_144,
    )
    if config.values.get("rope_parameters") is None:
        config = config.overriding(rope_parameters=_ROTARY)
    activation = config.activation("hidden_activation", default="gelu_pytorch_tanh")
    full, sliding = rotary.options_by_layer_type(config)
    for options in (full, sliding):
        options.positive("rope_theta")  # neither type has a default
    spec = llama.base_spec(config, activation=activation, rotary_options=sliding)

    mixers = _sharing(config, _attentions(config, spec))
    dense = Mlp(width=config.size("intermediate_size"), activation=activation, gated=True)
    doubled = config.flag("use_double_wide_mlp", default=False)
    mlps = [
        replace(dense, width=2 * dense.width) if doubled and each.borrows else dense
        for each in mixers
    ]
    inputs = _layer_inputs(config, spec, activation)
    riders = [_riders(mixers, inputs, index) for index in range(spec.n_blocks + 1)]
    spec = spec.with_blocks(
        mixer=mixers,
        feed_forward=[_with_experts(config, each) for each in mlps],
        post_norms=True,
        output_gain=True,
        riders_in=riders[:-1],
        riders_out=riders[1:],
    )
    unused = [f"*layers.{i}.self_attn.[kv]_*" for i, each in enumerate(mixers) if each.borrows]
    return replace(
        spec,
        norm=replace(spec.norm, cast_first=False),
        embed_scale=spec.d_model**0.5,
        embed_scale_rounded=True,
        layer_inputs=inputs,
        logit_softcap=config.positive("final_logit_softcapping", default=0) or None,
    ), replace(_LAYOUT, biased=llama.attention_biases(config), skipped=unused)


def describe_unified(config: Config) -> tuple[Spec, Layout]:
    """It has neither per-layer inputs nor experts."""
    config.only("hidden_size_per_layer_input", 0)
    config.only("enable_moe_block", False)
    config = config.defaulting(sliding_window=1024, max_position_embeddings=262_144)
    return describe(config.overriding(hidden_size_per_layer_input=0))


def _attentions(config: Config, spec: Spec) -> list[Attention]:
    """The last block never has a window. Blocks without one have heads of their own size."""
    windows = [*common.windows(config, spec.n_blocks, lambda block: (block + 1) % 6 > 0)[:-1], None]
    keys_as_values = config.flag("attention_k_eq_v", default=False)
    full, sliding = rotary.options_by_layer_type(config)
    plain, found = spec.attentions[0], []
    for index, window in enumerate(windows):
        own = _own_config(config, index, window is None, keys_as_values)
        d_head = common.small(own, "head_dim", default=plain.d_head)
        attention = replace(
            plain,
            n_kv_heads=own.size("num_key_value_heads", default=plain.n_kv_heads),
            d_head=d_head,
            scale=1.0,
            window=window,
            rotary=_rotary(config, d_head, sliding if window else full),
            qk_norm="head",
            v_norm=True,
            keys_as_values=keys_as_values and window is None,
        )
        found.append(attention)
    return found


def _own_config(config: Config, index: int, is_full: bool, keys_as_values: bool) -> Config:
    """What one block has in place of the model's values, in either spelling."""
    if "per_layer_config" in config.values:
        by_block = config.section("per_layer_config")
        for key in by_block.values:
            if not key.isdecimal() or len(key) > 9:
                raise by_block.error(key, "must be under a block's number")
        own = by_block.section(next((key for key in by_block.values if int(key) == index), ""))
        for key in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            own.only(key)
        return own
    own = config.section("per_layer_config")
    if is_full:
        kv_heads = config.size("num_global_key_value_heads", default=0) if keys_as_values else 0
        d_head = common.small(config, "global_head_dim", default=512)
        return own.overriding(head_dim=d_head, num_key_value_heads=kv_heads or None)
    return own


def _rotary(config: Config, d_head: int, options: Config) -> Rotary:
    """`proportional` keeps the pairs and frequencies of the whole head, and stills the slowest."""
    if options.values.get("rope_type") != "proportional":
        return rotary.read(config, d_head, options=options).rotary
    turning = int(options.number("partial_rotary_factor", default=1) * d_head // 2)
    factor = options.positive("factor", default=1)
    whole = options.overriding(rope_type="default", partial_rotary_factor=None, factor=None)
    divisors = tuple(factor if pair < turning else inf for pair in range(d_head // 2))
    return replace(rotary.read(config, d_head, options=whole).rotary, divisors=divisors)


def _sharing(config: Config, mixers: list[Attention]) -> list[Attention]:
    """The last few blocks take the keys and values of the last block of their kind before them."""
    key = "num_kv_shared_layers"
    first = len(mixers) - config.size(key, default=0, least=0, most=len(mixers) - 1)
    kinds, mixers = ["window" if each.window else "full" for each in mixers], list(mixers)
    lenders = {kind: index for index, kind in enumerate(kinds[:first])}
    for index, kind in enumerate(kinds[first:], first):
        if kind not in lenders or replace(mixers[lenders[kind]], lends=None) != mixers[index]:
            raise config.error(key, f"leaves block {index} no earlier block like it to share with")
        mixers[lenders[kind]] = replace(mixers[index], lends=kind)
        mixers[index] = replace(mixers[index], borrows=kind)
    return mixers


def _layer_inputs(config: Config, spec: Spec, activation: str) -> LayerInputs | None:
    if not (width := common.small(config, "hidden_size_per_layer_input", default=0, least=0)):
        return None
    rows = config.size(
        "vocab_size_per_layer_input", least=spec.vocab_size, most=common.MOST_CHANNELS
    )
    return LayerInputs(spec.n_blocks, width, rows, activation)


def _riders(mixers: list[Attention], inputs: LayerInputs | None, index: int) -> Riders:
    """What enters a block beside the residual stream."""
    wanted = {each.borrows for each in mixers[index:] if each.borrows}
    riders = [
        (f"{each.lends}_{part}", each.n_kv_heads * each.d_head)
        for each in mixers[:index]
        if each.lends in wanted
        for part in "kv"
    ]
    if inputs and index < len(mixers):
        riders.append((LAYER_INPUTS, (len(mixers) - index) * inputs.width))
    return tuple(riders)


def _with_experts(config: Config, dense: Mlp) -> Mlp | Experts:
    if not config.flag("enable_moe_block", default=False):
        return dense
    return Experts(
        router=mixtures.router(config, renormalise=True, expert_scales=True),
        expert=replace(
            dense, width=config.size("moe_intermediate_size", most=common.MOST_CHANNELS)
        ),
        shared=dense,
        own_norms=True,
    )
