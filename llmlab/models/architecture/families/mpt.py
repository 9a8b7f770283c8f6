"""MPT. Its options follow MosaicML's llm-foundry; transformers ignores most of them."""

from llmlab.kernels.positions import Alibi, Rotary
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, rotary
from llmlab.models.architecture.layout import LINEARS, NORMS, QKV, Layout
from llmlab.models.architecture.spec import Block, Mlp, Norm, Spec

_NORMS = ("layernorm", "low_precision_layernorm")
_RMS_NORMS = ("rmsnorm", "low_precision_rmsnorm", "triton_rmsnorm")
_HEADS = ("multihead_attention", "multiquery_attention", "grouped_query_attention")


def describe(config: Config) -> tuple[Spec, Layout]:
    attention, ffn = config.section("attn_config"), config.section("ffn_config")
    sizes = common.sizes(config)
    if attention.flag("prefix_lm", default=False):
        raise attention.error("prefix_lm", common.NOT_CAUSAL)
    attention.section("attn_temperature_tuning").only("attn_scale", 0)
    attention.only("kv_dim", sizes.d_model)
    config.only("head_dim", sizes.d_model // sizes.n_heads)
    config.only("block_overrides")

    # Two defaults are reversed in the original code, which a checkpoint names in auto_map.
    original = "auto_map" in config.values
    alibi = attention.flag("alibi", default=not original)
    no_bias = config.flag("no_bias", default=not original)
    context = config.size("max_seq_len", default=2048)
    rope = _rotary(attention.overriding(max_position_embeddings=context), sizes.d_head)
    heads = attention.choice("attn_type", _HEADS, default=_HEADS[0])
    n_kv_heads = {_HEADS[0]: sizes.n_heads, _HEADS[1]: 1}.get(heads)
    rms = config.choice("norm_type", _NORMS + _RMS_NORMS, default=_NORMS[0]) in _RMS_NORMS
    eps = config.number("layer_norm_epsilon", "norm_eps", default=1e-5)
    whole, by_head = (attention.flag(key, default=False) for key in ("qk_ln", "qk_gn"))
    if whole and by_head:
        raise attention.error("qk_gn", "contradicts qk_ln. Remove one of them")
    if (whole or by_head) and (rms or eps != 1e-5):  # those two norms do not follow the others
        problem = "is implemented only with the default norm_type and epsilon"
        raise attention.error("qk_ln" if whole else "qk_gn", problem)
    window = attention.size("sliding_window_size", default=-1, least=-1) + 1  # with its own key
    mixer = sizes.attention(
        n_kv_heads=n_kv_heads or attention.size("kv_n_heads"),
        scale=attention.number("softmax_scale", default=sizes.d_head**-0.5),
        window=window or None,
        rotary=rope,
        alibi=Alibi(attention.number("alibi_bias_max", default=8)) if alibi else None,
        qk_norm="projection" if whole else "head" if by_head else None,
        clip_qkv=attention.number("clip_qkv", default=0) or None,
        softcap=attention.positive("attn_logit_softcapping", default=0) or None,
        upcast="scores" if alibi else False,  # the float32 bias promotes them
    )
    mlp = Mlp(
        width=_mlp_width(config, ffn, sizes.d_model),
        activation=_activation(ffn.section("ffn_act_fn")),
        gated=ffn.choice("ffn_type", ("mptmlp", "mptglu"), default="mptmlp") == "mptglu",
    )
    spec = sizes.spec(
        Block(mixer=mixer, feed_forward=mlp),
        context=context,
        tied=config.flag("tie_word_embeddings", default=True),
        norm=Norm("rms_norm" if rms else "layer_norm", eps, cast_first=False),
        learned_positions=not (alibi or rope) and config.flag("learned_pos_emb", default=True),
        **_logit_features(config, sizes.d_model),
    )

    biased = set() if no_bias else set(LINEARS if rms else LINEARS | NORMS)
    if config.values.get("attention_bias") is not None:
        biased.difference_update(QKV)
        biased.update(QKV if config.flag("attention_bias", default=False) else ())
    return spec, _layout(spec, biased, fused=attention.flag("fused_qkv", default=True))


def _layout(spec: Spec, biased: set[str], *, fused: bool) -> Layout:
    inner = {"ln1": "norm_1"}
    inner |= {"qkv": "attn.Wqkv"} if fused else {f"attn.{x}": f"attn.W{x}" for x in "qkv"}
    inner |= {f"attn.{x}_norm": f"attn.{x}_ln" for x in "qk" if spec.attentions[0].qk_norm}
    inner |= {"attn_out": "attn.out_proj", "ln2": "norm_2", "mlp.pre": "ffn.up_proj"}
    if isinstance(mlp := spec.blocks[0].feed_forward, Mlp) and mlp.gated:
        inner |= {"mlp.pre": "ffn.gate_proj", "mlp.pre_linear": "ffn.up_proj"}
    positions = {"pos_embed": "wpe"} if spec.learned_positions else {}
    return Layout(
        prefix="transformer.",
        block="blocks.{}.",
        outer={"embed": "wte", **positions, "ln_final": "norm_f"},
        inner=inner | {"mlp_out": "ffn.down_proj"},
        biased=biased,
    )


def _rotary(attention: Config, d_head: int) -> Rotary | None:
    if not attention.flag("rope", default=False):
        return None
    scaling = attention.section("rope_hf_config")
    if attention.choice("rope_impl", ("dail", "hf"), default="dail") == "dail":
        attention.section("rope_dail_config").only("type", "original")
        scaling = scaling.overriding(type="default")
    elif scaling.values.get("type") == "no_scaling":
        scaling = scaling.overriding(type="default")
    return rotary.read(attention, d_head, options=scaling).rotary


def _mlp_width(config: Config, ffn: Config, d_model: int) -> int:
    width = int(config.positive("expansion_ratio", default=4) * d_model)
    width = ffn.size("ffn_hidden_size", default=width, most=common.MOST_CHANNELS)
    if not 1 <= width <= common.MOST_CHANNELS:
        raise config.error("expansion_ratio", f"must give 1 to {common.MOST_CHANNELS:,} channels")
    return width


def _activation(function: Config) -> str:
    name = function.choice("name", ("gelu", "silu", "relu"), default="gelu")
    tanh = function.choice("approximate", ("none", "tanh"), default="none") == "tanh"
    return "gelu_tanh" if name == "gelu" and tanh else name


def _logit_features(config: Config, d_model: int) -> dict[str, float]:
    if config.values.get("logit_scale") == "inv_sqrt_d_model":
        config = config.overriding(logit_scale=d_model**-0.5)
    scale = config.positive("logit_scale", default=1)
    if cap := config.positive("final_logit_softcapping", default=0):
        if scale != 1:
            raise config.error("final_logit_softcapping", "is not implemented with a logit_scale")
        return {"logit_softcap": cap}
    return {} if scale == 1 else {"logit_scale": scale}
