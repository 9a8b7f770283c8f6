"""The campaign's models, and the bugs that can be planted in each."""

from llmlab.models.tiny_configs import CONFIGS
from tests.inspect.verifying.port import ACTIVATIONS, Bug

# The port knows no defaults, so the configs spell out what a published one does.
_ROTARY = {"rms_norm_eps": 1e-5, "rope_theta": 100_000.0}
FAMILIES = {
    "llama": CONFIGS["llama"] | _ROTARY,
    "llama3": _ROTARY | CONFIGS["llama3"],
    "qwen2": CONFIGS["qwen2"] | {"rms_norm_eps": 1e-6, "rope_theta": 1e6},
    "qwen3": CONFIGS["qwen3"] | {"rms_norm_eps": 1e-6, "rope_theta": 1e6},
    "mistral": CONFIGS["mistral"] | _ROTARY,
    "gemma2": CONFIGS["gemma2"] | {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0},
    "gpt2": CONFIGS["gpt2"] | {"layer_norm_epsilon": 1e-5},
    "gpt_neox": CONFIGS["gpt_neox"]
    | {"layer_norm_eps": 1e-5, "rotary_emb_base": 10_000, "rotary_pct": 0.5},
    "bloom": CONFIGS["bloom"] | {"layer_norm_epsilon": 1e-5},
}
KINDS = (
    *("rope_pairing", "rope_base", "rope_scaling", "position_offset", "kv_head_order"),
    *("attention_scale", "not_causal", "window", "softcap", "stale_cache", "eps", "norm_offset"),
    *("activation", "gate_up_swapped", "bias_dropped", "weight_transposed", "scale_factor"),
)
# These are no known misreading, so any explanation of one is wrong.
UNEXPLAINED = (
    *("columns_reversed", "last_tile_skipped", "heads_rolled", "channels_negated"),
    *("one_token_zeroed", "softmax_plus_one"),
)
ROPE, SCORES = ("attn.rot_q", "attn.rot_k"), ("attn.scores",)
NORMS = ("embed_ln", "ln1", "attn.q_norm", "attn.k_norm", "ln1_post", "ln2", "ln2_post", "ln_final")


def possible_bugs(port):
    """Every bug that the port's architecture allows, each acting in all blocks."""
    arch = port.arch
    weights = {name.removeprefix("blocks.0."): weight for name, weight in port.weights.items()}
    if arch.rotary_dims:
        yield Bug("rope_pairing", ROPE)
        for base in {1_000.0, 10_000.0, 500_000.0} - {arch.base}:
            yield Bug("rope_base", ROPE, base)
        for factor in [None] if arch.scaling else [2.0, 8.0]:
            yield Bug("rope_scaling", ROPE, factor)
        yield Bug("position_offset", ROPE[:1], 1)
        yield Bug("position_offset", ROPE[1:], 3)
        yield from (Bug("position_offset", ROPE, offset, "in decoding") for offset in (-1, 1))
    if "pos_embed.weight" in weights:
        yield from (Bug("position_offset", ("pos_embed",), offset) for offset in (1, 2))
    if len(weights["attn.k.weight"]) < len(weights["attn.q.weight"]):
        yield Bug("kv_head_order", ("attn.qk",))
    for scale in (1.0, 1 / arch.d, 96**-0.5, arch.d**-0.5):
        if scale != arch.scale:
            yield Bug("attention_scale", SCORES, scale)
    yield Bug("not_causal", SCORES)
    window = arch.windows[0]
    for other in (None, window + 1, window - 1) if window else (4, 8):
        yield Bug("window", SCORES, other)
    if arch.cap:
        yield from (Bug("softcap", SCORES, cap) for cap in (None, 2.0))
        yield from (Bug("softcap", ("logits",), cap) for cap in (None, arch.cap))
    else:
        yield Bug("softcap", SCORES, 3.0)
    yield from (Bug("stale_cache", SCORES, how=how) for how in ("written late", "overwritten"))
    for sites in (NORMS, ("ln1",), ("ln2",), ("ln_final",)):
        yield from (Bug("eps", sites, eps) for eps in {1e-6, 1e-5, 1e-3, 0.1} - {arch.eps})
        if arch.rms:
            yield Bug("norm_offset", sites, 1 - arch.norm_offset)
    for name in set(ACTIVATIONS) - {arch.activation}:
        yield Bug("activation", ("mlp.post",), how=name)
    if arch.gated:
        yield from (Bug("gate_up_swapped", (site,)) for site in ("mlp.pre", "mlp.post"))
        yield Bug("scale_factor", ("mlp.pre", "mlp.pre_linear"), 4.0)
    for site in ("ln1", "attn.q", "attn.v", "attn_out", "mlp.pre", "mlp_out"):
        if f"{site}.bias" in weights:
            yield Bug("bias_dropped", (site,))
    if "attn.q.bias" in weights:
        yield Bug("bias_dropped", ("attn.q", "attn.k", "attn.v"))
    for site in ("attn.q", "attn.k", "attn.v", "attn_out"):
        if len(set(weights[f"{site}.weight"].shape)) == 1:
            yield Bug("weight_transposed", (site,))
    # Not q or k: where they are not dumped, a factor on them is the same as an attention scale.
    for site, factor in (("attn.v", 2.0), ("attn_out", 0.5), ("mlp_out", 1.4), ("logits", 0.125)):
        yield Bug("scale_factor", (site,), factor)
    yield Bug("scale_factor", ("embed",), 96**0.5 if arch.embed_scale == 1 else 96**-0.5)

    for site in ("attn.v", "attn_out", "mlp.pre", "mlp_out"):
        yield from (Bug(kind, (site,)) for kind in ("columns_reversed", "last_tile_skipped"))
    for site in ("ln1", "attn.q", "mlp.post", "resid_post"):
        yield from (Bug(kind, (site,)) for kind in ("channels_negated", "one_token_zeroed"))
    yield Bug("heads_rolled", ("attn.z",))
    yield Bug("softmax_plus_one", ("attn.pattern",))
