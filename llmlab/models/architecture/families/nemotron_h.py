"""Nemotron-H and Nemotron 3. Each block is one sublayer: Mamba-2, attention, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace

from llmlab.models.architecture.config import MOST_BLOCKS, Config
from llmlab.models.architecture.families import (
    common,
    mamba2,
    mixtures,
)
from llmlab.models.architecture.layout import Layout, Names, bare
from llmlab.models.architecture.spec import (
    Block,
    Experts,
    Mamba,
    Mlp,
    Norm,
    Spec,
)

_LETTERS = {"M": common.LINEAR, "*": common.FULL, "-": "mlp", "E": "moe"}
_OLD_KEYS = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "time_step_limit": "mamba_dt_limit",
    "use_conv_bias": "mamba_conv_bias",
}
_LAYOUT = Layout(
    prefix="backbone.",
    nested_prefix="model.",
    block="layers.{}.",
    outer={"embed": "embeddings", "ln_final": "norm_f"},
    inner={
        "ln1": "norm",
        **{f"attn.{x}": f"mixer.{x}_proj" for x in "qkv"},
        "attn_out": "mixer.o_proj",
        "ln2": "norm",
        "mlp.pre": "mixer.up_proj",
        "mlp_out": "mixer.down_proj",
    },
    experts=[
        {"moe.pre": "mixer.experts.*.up_proj", "moe.out": "mixer.experts.*.down_proj"},
        {"moe.pre": bare("mixer.experts.up_proj"), "moe.out": bare("mixer.experts.down_proj")},
    ],
    skipped=["mtp.*"],
)
_EXPERT_NAMES: Names = {
    "moe.logits": "mixer.gate",
    "moe.chosen": bare("mixer.gate.e_score_correction_bias"),
    "moe.latent_in": "mixer.fc1_latent_proj",
    "moe.latent_out": "mixer.fc2_latent_proj",
    "mlp.pre": "mixer.shared_experts.up_proj",
    "mlp.out": "mixer.shared_experts.down_proj",
}


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("sliding_window")
    config.only("attention_bias", False)  # transformers ignores it, and other runtimes apply it
    config.only("residual_in_fp32", False)
    types = _types(config)
    d_head = common.small(config, "head_dim", "attention_head_dim", default=128)
    sizes = common.sizes(config.overriding(head_dim=d_head, num_hidden_layers=len(types)))
    kinds: dict[str, Callable[[], Block]] = {
        common.LINEAR: lambda: Block(mixer=_mamba(config), feed_forward=None),
        common.FULL: lambda: Block(
            mixer=sizes.attention(n_kv_heads=config.size("num_key_value_heads", default=8)),
            feed_forward=None,
        ),
        "mlp": lambda: Block(mixer=None, feed_forward=_mlp(config, "intermediate_size")),
        "moe": lambda: Block(mixer=None, feed_forward=_experts(config)),
    }
    made = {kind: kinds[kind]() for kind in dict.fromkeys(types)}
    blocks = tuple(made[kind] for kind in types)
    spec = sizes.spec(
        blocks[0],
        context=None,  # it has no positions
        tied=config.flag("tie_word_embeddings", default=False),
        norm=Norm("rms_norm", config.number("layer_norm_epsilon", default=1e-5), cast_first=False),
    )
    mamba = mamba2.names(
        "mixer",
        bias=config.flag("use_bias", default=False),
        conv_bias=config.flag(_key(config, "use_conv_bias"), default=True),
    )
    biased = ["mlp.pre", "mlp_out", "mlp.out", "moe.latent_in", "moe.latent_out"]
    return replace(spec, blocks=blocks), replace(
        _LAYOUT,
        kinds={Mamba: mamba, Experts: _EXPERT_NAMES},
        biased=biased if config.flag("mlp_bias", default=False) else (),
    )


def _key(config: Config, key: str) -> str:
    """An option's older spelling wins, as it does in transformers."""
    return _OLD_KEYS[key] if _OLD_KEYS[key] in config.values else key


def _types(config: Config) -> list[str]:
    for key in ("layers_block_type", "layer_types"):
        if (listed := config.values.get(key)) is None:
            continue
        if type(listed) is not list or not 0 < len(listed) <= MOST_BLOCKS:
            raise config.error(key, f"must list from 1 to {MOST_BLOCKS:,} blocks")
        known = [*_LETTERS.values(), *mamba2.OLD_TYPES]
        types = common.layer_types(config, len(listed), known, key) or []
        return [mamba2.OLD_TYPES.get(kind, kind) for kind in types]
    key = "hybrid_override_pattern"
    pattern = config.values.get(key)
    if not isinstance(pattern, str) or set(pattern) - _LETTERS.keys():
        raise config.error(key, f"must have one of {' '.join(_LETTERS)} for each block")
    if not 0 < len(pattern) <= MOST_BLOCKS:
        raise config.error(key, f"must list from 1 to {MOST_BLOCKS:,} blocks")
    return [_LETTERS[letter] for letter in pattern]


def _mamba(config: Config) -> Mamba:
    config.only("mamba_hidden_act", "silu", "swish")
    n_heads, groups_key = common.small(config, "mamba_num_heads"), _key(config, "n_groups")
    n_groups = common.small(config, groups_key, default=8)
    config.quotient(n_heads, n_groups, f"{groups_key} must divide mamba_num_heads")
    least, most = mamba2.step_limits(config, _key(config, "time_step_limit"))
    return Mamba(
        n_heads=n_heads,
        d_head=common.small(config, "mamba_head_dim"),
        n_groups=n_groups,
        d_state=common.small(config, "ssm_state_size", default=128),
        taps=common.taps(config, _key(config, "conv_kernel"), default=4),
        norm_groups=n_groups,
        least_step=least,
        most_step=most,
    )


def _mlp(config: Config, key: str) -> Mlp:
    squared = config.values.get("mlp_hidden_act") in (None, "relu2")
    activation = "relu" if squared else config.activation("mlp_hidden_act", default="relu")
    return Mlp(
        width=config.size(key, most=common.MOST_CHANNELS), activation=activation, squared=squared
    )


def _experts(config: Config) -> Experts:
    config.only("n_shared_experts", 1)
    return Experts(
        router=mixtures.deepseek_router(config.defaulting(topk_group=1)),
        expert=_mlp(config, "moe_intermediate_size"),
        shared=_mlp(config, "moe_shared_expert_intermediate_size"),
        latent=config.size("moe_latent_size", default=0, most=common.MOST_CHANNELS) or None,
    )
