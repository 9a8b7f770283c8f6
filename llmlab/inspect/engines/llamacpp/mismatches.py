"""Where a GGUF file's metadata describes other mathematics than the reference's config."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from llmlab.inspect.engines.arithmetic import Mismatch
from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.outline import outline_of
from llmlab.models.architecture.spec import (
    Attention,
    Block,
    DeltaRule,
    Experts,
    LatentAttention,
    Mamba,
    Mlp,
    ShortConv,
    Spec,
)

Value = float | str | None
_TOLERANCE = 1e-5  # the file's numbers are float32, and some were computed in it
_KINDS: dict[type, str] = {
    type(None): "none",
    Attention: "attention",
    LatentAttention: "latent attention",
    DeltaRule: "the delta rule",
    Mamba: "Mamba-2",
    ShortConv: "a short convolution",
    Mlp: "an MLP",
    Experts: "a mixture of experts",
}


class _Setting(NamedTuple):
    site: str  # the first that it affects
    what: str
    value: Value
    key: str | None = None  # part of the name of every option or metadata key that overrides it


def mismatches(
    file: Spec, reference: Spec, length: int, overridden: Collection[str]
) -> list[Mismatch]:
    """Each differing setting once, where it first matters in a run of `length` tokens.

    One that is `overridden` is not what llama.cpp runs with, so the ops are left to show it.
    """
    theirs = {_key(each): each.value for each in _settings(file, reference, length)}
    found: dict[str, Mismatch] = {}
    for setting in _settings(reference, reference, length):
        site, what, right, key = setting
        value = theirs.get(_key(setting), right)
        if not _same(value, right) and not (key and any(key in name for name in overridden)):
            words = f"the file's {what} is {_shown(value)}, and the config says {_shown(right)}"
            found.setdefault(what.partition(" for pair")[0], Mismatch(site, words))
    return list(found.values())


def other_choice(reference: Spec, overrides: Mapping[str, object]) -> list[Mismatch]:
    """An overridden number of experts for a token. No op can show it: its sites change shape."""
    counts = [value for key, value in overrides.items() if key.endswith(".expert_used_count")]
    for index, block in enumerate(reference.blocks):
        if counts and block.experts and counts[0] != (k := block.experts.router.k):
            words = f"kv_overrides gives each token {counts[0]} experts, and the config says {k}"
            return [Mismatch(f"blocks.{index}.moe.chosen", words)]
    return []


def _key(setting: _Setting) -> tuple[str, str]:
    """Its block, since the site that it first affects may depend on other settings."""
    return ".".join(setting.site.split(".")[:2]), setting.what


def _settings(spec: Spec, reference: Spec, length: int) -> Iterator[_Setting]:
    """In the order of the forward pass, at sites that `reference` has."""
    yield _Setting("embed", "vocabulary size", spec.vocab_size)
    yield _Setting("embed", "hidden size", spec.d_model)
    yield _Setting("embed", "number of blocks", spec.n_blocks)
    yield _Setting("embed", "embedding scale", spec.embed_scale, "embedding_scale")
    per_layer = spec.layer_inputs.width if spec.layer_inputs else None
    yield _Setting("embed", "width of the per-layer inputs", per_layer, "per_layer_input")
    norm = _first_norm(reference)
    yield _Setting(norm, "kind of norm", spec.norm.op)
    yield _Setting(norm, "epsilon", spec.norm.eps, "epsilon")
    for index, block in enumerate(spec.blocks[: reference.n_blocks]):
        sites = outline_of(reference, index).nodes
        for setting in _block(block, length):
            # The first of the sites that it names and the reference has.
            site = next((s for s in setting.site.split() if s in sites), "resid_post")
            yield setting._replace(site=f"blocks.{index}.{site}")
    step = spec.logit_softcap or spec.logit_scale
    yield _Setting("logits", "logit scale or cap", step, "logit_s")


def _first_norm(spec: Spec) -> str:
    if spec.embed_norm:
        return "embed_ln"
    if spec.layer_inputs:
        return "layer_proj_norm"
    nodes = outline_of(spec, 0).nodes
    return next(f"blocks.0.{name}" for name, node in nodes.items() if node.site.op == spec.norm.op)


def _block(block: Block, length: int) -> Iterator[_Setting]:
    """Each setting's site is a list of local names, of which a block may lack some."""
    yield _Setting("ln1 ln2", "kind of mixer", _KINDS[type(block.mixer)])
    match block.mixer:
        case Attention() as attn:
            yield from _attention(attn, length)
        case LatentAttention() as attn:
            yield _Setting("attn.q", "number of heads", attn.n_heads, "head_count")
            yield _Setting("attn.kv_a", "width of the latent", attn.kv_rank, "kv_lora_rank")
            yield from _rotary("attn.rot_q", attn.rotary, length)
            pairs = "neighbours" if attn.rotary.interleaved else "halves"
            yield _Setting("attn.rot_q", "pairing of rotary dimensions", pairs)
            yield _Setting("attn.z_latent", "attention scale", attn.scale, "scal")
        case DeltaRule() as rule:
            yield _Setting("delta.conv_q", "number of key heads", rule.n_key_heads, "group_count")
            yield _Setting("delta.conv_v", "number of value heads", rule.n_heads, "time_step_rank")
        case Mamba() as mamba:
            yield _Setting("mamba.conv_x", "number of state heads", mamba.n_heads, "time_step_rank")
            yield _Setting("mamba.conv_b", "number of groups", mamba.n_groups, "group_count")
    yield _Setting("resid_mid", "residual scale", block.update_scale, "residual_scale")
    order = "parallel" if block.parallel else "sequential"
    yield _Setting("ln2 mlp.pre", "order of attention and MLP", order, "use_parallel_residual")
    yield _Setting("ln2 mlp.pre", "kind of feed-forward part", _KINDS[type(block.feed_forward)])
    if isinstance(block.feed_forward, Mlp):
        yield _Setting("mlp.pre", "MLP width", block.feed_forward.width)
    elif block.experts:
        yield from _experts(block.experts)


def _attention(attn: Attention, length: int) -> Iterator[_Setting]:
    yield _Setting("attn.q", "number of heads", attn.n_heads, "head_count")
    yield _Setting("attn.q", "head size", attn.d_head, "key_length")
    yield _Setting("attn.k attn.z", "number of KV heads", attn.n_kv_heads, "head_count")
    yield from _rotary("attn.rot_q attn.z", attn.rotary, length)
    beta, trained = (attn.query_rotary and attn.query_rotary.growth) or (None, 0)
    growth = beta if length > trained else None
    yield _Setting("attn.rot_q attn.z", "growth of the queries", growth, "temperature")
    source = "an earlier block" if attn.borrows else "the block itself"
    yield _Setting("attn.z", "source of keys and values", source, "shared_kv_layers")
    yield _Setting("attn.z", "clamp on Q, K and V", attn.clip_qkv, "clamp_kqv")
    yield _Setting("attn.z", "attention scale", attn.scale, "attention.scale")
    yield _Setting("attn.z", "attention soft cap", attn.softcap, "attn_logit_softcapping")
    bias = attn.alibi.bias_max if attn.alibi else None
    yield _Setting("attn.z", "largest ALiBi bias", bias, "alibi")
    # A window that is longer than the run hides no key.
    window = attn.window if attn.window and attn.window < length else None
    yield _Setting("attn.z", "sliding window", window, "sliding_window")


def _experts(part: Experts) -> Iterator[_Setting]:
    router = part.router
    yield _Setting("moe.logits", "number of experts", router.n_experts, "expert_count")
    yield _Setting("moe.chosen", "number of experts for a token", router.k, "expert_used_count")
    # Without a bias or groups, either score ranks the experts alike.
    scored = "moe.chosen" if router.selection_bias or router.groups > 1 else "moe.weights"
    yield _Setting("moe.chosen", "number of groups of experts", router.groups, "expert_group")
    yield _Setting("moe.chosen", "number of groups kept", router.kept_groups, "expert_group")
    yield _Setting(scored, "score function", router.score, "expert_gating_func")
    norm = "renormalised" if router.renormalise else "not renormalised"
    yield _Setting("moe.weights", "weighting of the experts", norm, "expert_weights_norm")
    yield _Setting("moe.weights", "scale of the experts", router.scale, "expert_weights_scale")
    yield _Setting("moe.pre", "width of an expert", part.expert.width)
    shared = part.shared.width if part.shared else None
    yield _Setting("mlp.pre mlp_out", "shared expert's width", shared)


def _rotary(site: str, rotary: Rotary | None, length: int) -> Iterator[_Setting]:
    dims = rotary.dims if rotary else None
    yield _Setting(site, "number of rotary dimensions", dims, "dimension_count")
    if rotary is None:
        return
    yield _Setting(site, "rotary base", rotary.base, "freq_base")
    long = rotary.threshold is not None and length > rotary.threshold
    divisors = (long and rotary.long_divisors) or rotary.divisors or [1.0] * (rotary.dims // 2)
    for pair, divisor in enumerate(divisors):
        yield _Setting(site, f"rotary scaling for pair {pair}", divisor, "scal")
    yield _Setting(site, "rotary amplitude", rotary.amplitude, "scal")


def _same(a: Value, b: Value) -> bool:
    if isinstance(a, float) and isinstance(b, float | int):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return a == b


def _shown(value: Value) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if value == round(value) else f"{value:,.7g}"
    return value or "none"
