"""The names and the order that the converter gives a family's tensors."""

from llmlab.errors import CheckpointError
from llmlab.models.architecture.layout import Layout, Module, Names, bare
from llmlab.models.architecture.spec import (
    Attention,
    DeltaRule,
    Experts,
    LatentAttention,
    Mamba,
    Mlp,
    ShortConv,
    Spec,
)
from llmlab.models.checkpoint.gguf.architectures import ARCHITECTURES
from llmlab.models.checkpoint.gguf.architectures.stated import Stated

_OUTER = {
    "embed": "token_embd",
    "pos_embed": "position_embd",
    "embed_ln": "token_embd_norm",
    "layer_embed": "per_layer_token_embd",
    "layer_proj": "per_layer_model_proj",
    "layer_proj_norm": "per_layer_proj_norm",
    "ln_final": "output_norm",
}
_INNER: Names = {
    "ln1": "attn_norm",
    "attn_out": "attn_output",
    "ln1_post": "post_attention_norm",
    "ln2": "ffn_norm",
    "mlp_out": "ffn_down",
    "ln2_post": "post_ffw_norm",
    "layer_input.gate": "inp_gate",
    "layer_input.out": "proj",
    "layer_input.norm": "post_norm",
    "resid_post": "layer_output_scale",
}
_MIXTURE: Names = {
    "moe.router_in": bare("ffn_gate_inp.scale"),
    "moe.logits": "ffn_gate_inp",
    "moe.chosen": bare("exp_probs_b.bias"),
    "moe.weights": bare("ffn_down_exps.scale"),
    "moe.ln": "pre_ffw_norm_2",
    "moe.ln_post": "post_ffw_norm_2",
    "moe.latent_in": "ffn_latent_down",
    "moe.latent_out": "ffn_latent_up",
    "mlp.gate": "ffn_gate_inp_shexp",
    "mlp.ln_post": "post_ffw_norm_1",
}
_STEPS: Names = {"dt": bare("ssm_dt.bias"), "decay": bare("ssm_a"), "norm": "ssm_norm"}
_QKV = "delta.q+delta.k+delta.v"


def converted(file: Stated, spec: Spec, original: Layout, *, quantised: bool) -> Layout:
    """The layout in GGUF, where matrices are `[out, in]` and a fused QKV has all queries first."""
    inner = {**_INNER, **_norms(file, spec)}
    kinds: dict[type, Names] = {}
    experts: Names = {}
    for index, block in enumerate(spec.blocks):
        match block.mixer:
            case mixer if type(mixer) in kinds:
                pass
            case Attention() as attn:
                fused = "qkv" in original.inner
                if not fused and f"blk.{index}.attn_qkv.weight" in file.tensors:
                    raise CheckpointError(
                        f"{file.path} has Q, K and V in one matrix, which llmlab does not read for "
                        f"{file.architecture}. Convert the model again, without --fuse-qkv."
                    )
                kinds[Attention] = _attention(attn, fused=fused)
            case LatentAttention() as attn:
                kinds[LatentAttention] = _latent(file, attn)
            case DeltaRule() as rule:
                kinds[DeltaRule] = _delta_rule(file, rule)
            case Mamba():
                kinds[Mamba] = _mamba(file)
            case ShortConv():
                kinds[ShortConv] = _short_conv(file)
        if part := block.experts:
            if Experts not in kinds:
                suffix = "" if part.own_norms else "_shexp"  # Gemma 4's counts as its dense MLP
                shared = _mlp("mlp", suffix, gated=part.expert.gated)
                kinds[Experts], experts = {**_MIXTURE, **shared}, _experts(file, part)
        elif isinstance(mlp := block.feed_forward, Mlp):
            fused = file.architecture == "phi3"
            kinds[Mlp] = {"gate_up": "ffn_up"} if fused else _mlp("mlp", "", gated=mlp.gated)
    outer = dict(_OUTER)
    if file.architecture in ("lfm2", "lfm2moe"):
        outer["ln_final"] = outer.pop("embed_ln")
    return Layout(
        prefix="",
        block="blk.{}.",
        outer=outer,
        inner=inner,
        kinds=kinds,
        experts=[experts],
        head="output",
        biased=original.biased,
        paired=ARCHITECTURES[file.architecture].paired,
        widened=quantised,
        skipped=_unused(file, spec),
    )


def _norms(file: Stated, spec: Spec) -> Names:
    """Where the norms before the sublayers do not have their usual names."""
    first = spec.blocks[0]
    if file.architecture == "falcon" and not first.shared_norm:
        return {"ln1": "attn_norm_2", "ln2": "attn_norm"}
    if first.mixer is None or first.feed_forward is None:
        return {"ln2": "attn_norm"}
    if not first.post_norms and file.has("post_attention_norm.weight"):
        return {"ln2": "post_attention_norm"}
    return {}


def _attention(attn: Attention, *, fused: bool) -> Names:
    names: dict[str, str | Module] = {
        f"attn.{x}": f"attn_{x}" for x in ("q_norm", "k_norm", "sinks")
    }
    if fused:
        return {"qkv": "attn_qkv", **names}
    if attn.gate:
        names["attn.q+attn.gate"] = Module("attn_q", groups=attn.n_heads)
    return {f"attn.{x}": f"attn_{x}" for x in ("kv" if attn.gate else "qkv")} | names


def _latent(file: Stated, attn: LatentAttention) -> Names:
    names: Names = {
        "attn.q_a": "attn_q_a",
        "attn.q_a_norm": "attn_q_a_norm",
        "attn.q+attn.q_pos": Module("attn_q_b" if attn.q_rank else "attn_q", groups=attn.n_heads),
        "attn.kv_a+attn.k_pos": "attn_kv_a_mqa",
        "attn.kv_a_norm": "attn_kv_a_norm",
    }
    if file.has("attn_k_b.weight"):
        halves = {"attn.q_latent": "attn_k_b", "attn.z": "attn_v_b"}
        return {**names, **{site: Module(name, by_head=True) for site, name in halves.items()}}
    whole = Module("attn_kv_b", groups=attn.n_heads, flipped=["attn.q_latent"])
    return {**names, "attn.q_latent+attn.z": whole}


def _delta_rule(file: Stated, rule: DeltaRule) -> Names:
    """Converters have fused its projections in several ways."""
    names: dict[str, str | Module] = {}
    if file.has("ssm_in.weight"):
        names[f"{_QKV}+delta.z"] = Module("ssm_in", groups=rule.n_key_heads)
    elif file.has("attn_qkv_gate.weight"):
        names[f"{_QKV}+delta.z"] = "attn_qkv_gate"
    else:
        names |= {_QKV: "attn_qkv", "delta.z": "attn_gate"}
    if file.has("ssm_ba.weight"):
        names["delta.b+delta.a"] = Module("ssm_ba", groups=rule.n_key_heads)
    elif file.has("ssm_beta_alpha.weight"):
        names["delta.b+delta.a"] = "ssm_beta_alpha"
    else:
        names |= {"delta.b": "ssm_beta", "delta.a": "ssm_alpha"}
    return {
        **names,
        "delta.conv_q+delta.conv_k+delta.conv_v": "ssm_conv1d",
        **{f"delta.{site}": name for site, name in _STEPS.items()},
        "attn_out": _module(file, "ssm_out"),
    }


def _mamba(file: Stated) -> Names:
    return {
        "mamba.z+mamba.x+mamba.b+mamba.c+mamba.dt_raw": _module(file, "ssm_in"),
        "mamba.conv_x+mamba.conv_b+mamba.conv_c": _module(file, "ssm_conv1d"),
        **{f"mamba.{site}": name for site, name in _STEPS.items()},
        "mamba.y": bare("ssm_d"),
        "attn_out": _module(file, "ssm_out"),
    }


def _short_conv(file: Stated) -> Names:
    names = {"conv.b+conv.c+conv.x": "in_proj", "conv.y": "conv", "attn_out": "out_proj"}
    return {site: _module(file, f"shortconv.{name}") for site, name in names.items()}


def _mlp(prefix: str, suffix: str, *, gated: bool) -> dict[str, str]:
    names = {"pre": "gate" if gated else "up", "pre_linear": "up", "out": "down"}
    return {f"{prefix}.{site}": f"ffn_{name}{suffix}" for site, name in names.items()}


def _experts(file: Stated, part: Experts) -> Names:
    if file.has("ffn_down.0.weight"):
        return _mlp("moe", ".*", gated=part.expert.gated)
    names = _mlp("moe", "_exps", gated=part.expert.gated)
    if file.has("ffn_gate_up_exps.weight"):
        names = {"moe.pre+moe.pre_linear": "ffn_gate_up_exps", "moe.out": names["moe.out"]}
    return {site: _module(file, name) for site, name in names.items()}


def _module(file: Stated, name: str) -> Module:
    return Module(name, biased=file.has(f"{name}.bias"))


def _unused(file: Stated, spec: Spec) -> list[str]:
    """Draft-token blocks, indexers, and the keys and values of blocks that take another's."""
    borrowers = (
        i for i, each in enumerate(spec.blocks) if each.attention and each.attention.borrows
    )
    return [
        *(f"blk.{spec.n_blocks + draft}.*" for draft in range(file.n_drafts)),
        *(["blk.*.indexer.*"] if "attention.indexer.top_k" in file.options.values else []),
        *(f"blk.{block}.attn_[kv][._]*" for block in borrowers),
    ]
