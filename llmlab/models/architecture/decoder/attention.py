"""The mixers that have a KV cache. Each gives its heads' results side by side."""

from llmlab.kernels.ops.attention import INNER_RESULTS
from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.decoder.layers import linear, norm
from llmlab.models.architecture.machine import At, Machine, V
from llmlab.models.architecture.spec import Attention, LatentAttention, Spec

_INNER = tuple(At(f"attn.{result}", result) for result in INNER_RESULTS)


def ordinary(m: Machine[V], spec: Spec, attn: Attention, x: V, riders: dict[str, V]) -> V:
    q, k, v = _borrowed(m, spec, attn, x, riders) if attn.borrows else _own(m, spec, attn, x)
    if attn.lends:
        riders[f"{attn.lends}_k"], riders[f"{attn.lends}_v"] = m.join_heads(k), m.join_heads(v)
    # A window that spans the whole context hides nothing, so the kernel need not have the option.
    spans_all = attn.window and spec.context and attn.window >= spec.context
    z = m.attend(
        *(At("attn.z", "z"), _INNER, q, *m.remember(k, v)),
        scale=attn.scale,
        window=None if spans_all else attn.window,
        slopes=attn.alibi,
        softcap=attn.softcap,
        upcast=attn.upcast,
        sinks=m.weight("attn.sinks.weight", attn.n_heads) if attn.sinks else None,
    )
    if attn.gate:
        gate = linear(m, At("attn.gate", "inner", attn.n_heads), x, attn.n_heads * attn.d_head)
        z = m.run(At("attn.gated"), "sigmoid", gate, z)
    return m.join_heads(z)


def _own(m: Machine[V], spec: Spec, attn: Attention, x: V) -> tuple[V, V, V]:
    """Queries, keys and values, each `[batch, heads, tokens, d_head]`."""

    def clipped(name: str, x: V) -> V:
        if attn.clip_qkv is None:
            return x
        return m.run(At(f"{name}_clipped", part_of=name), "clamp", x, attn.clip_qkv)

    def project(at: At, *, clip: bool) -> V:
        out = linear(m, at, x, (at.heads or 1) * attn.d_head)
        return clipped(at.name, out) if clip else out

    def normed(at: At, x: V) -> V:
        spanned = m.join_heads(x) if attn.qk_norm == "projection" else x
        out = norm(m, spec.norm, at, spanned)
        return clipped(at.name, out) if attn.clip_last else out

    q = project(At("attn.q", "queries", attn.n_heads), clip=not attn.clip_last)
    k = project(At("attn.k", "keys", attn.n_kv_heads), clip=not attn.clip_last)
    v = k if attn.keys_as_values else project(At("attn.v", "values", attn.n_kv_heads), clip=True)
    if attn.qk_norm:
        q = normed(At("attn.q_norm", heads=attn.n_heads), q)
        k = normed(At("attn.k_norm", heads=attn.n_kv_heads), k)
    if attn.v_norm:
        v = m.run(At("attn.v_norm", "values"), "normalize", v, spec.norm.eps, 1.0)
    if attn.rotary:
        q = _rotated(m, "attn.rot_q", q, attn.query_rotary or attn.rotary)
        k = _rotated(m, "attn.rot_k", k, attn.rotary)
    return q, k, v


def _borrowed(
    m: Machine[V], spec: Spec, attn: Attention, x: V, riders: dict[str, V]
) -> tuple[V, V, V]:
    """The block's own queries, with keys and values as an earlier block cached them."""
    q = linear(m, At("attn.q", "queries", attn.n_heads), x, attn.n_heads * attn.d_head)
    if attn.qk_norm:
        q = norm(m, spec.norm, At("attn.q_norm"), q)
    if attn.rotary:
        q = _rotated(m, "attn.rot_q", q, attn.rotary)
    heads, all_of_it = attn.n_kv_heads, (0, attn.n_kv_heads * attn.d_head)
    k = m.run(At("attn.shared_k", "keys", heads), "narrow", riders[f"{attn.borrows}_k"], *all_of_it)
    at = At("attn.shared_v", "values", heads)
    return q, k, m.run(at, "narrow", riders[f"{attn.borrows}_v"], *all_of_it)


def latent(m: Machine[V], attn: LatentAttention, x: V) -> V:
    """Attention runs on the latent itself, so no head's keys or values are ever made.

    The matrix that would make a head's keys is applied to its query instead, and the one that would
    make its values to its result. The scores are the same, and llama.cpp computes them this way.
    """
    heads, rank, rotated = attn.n_heads, attn.kv_rank, attn.rotary.dims
    source = x
    if attn.q_rank:
        source = linear(m, At("attn.q_a", "inner"), x, attn.q_rank)
        source = norm(m, attn.norm, At("attn.q_a_norm"), source)
    q = linear(m, At("attn.q", "queries", heads), source, heads * attn.d_plain)
    q_pos = linear(m, At("attn.q_pos", "queries", heads), source, heads * rotated)
    kv = linear(m, At("attn.kv_a", "keys", 1), x, rank)
    k_pos = linear(m, At("attn.k_pos", "keys", 1), x, rotated)
    kv = norm(m, attn.norm, At("attn.kv_a_norm"), kv)
    q_pos = _rotated(m, "attn.rot_q", q_pos, attn.rotary)
    k_pos = _rotated(m, "attn.rot_k", k_pos, attn.rotary)

    to_keys = m.weight("attn.q_latent.weight", heads, rank, attn.d_plain)
    q = m.run(At("attn.q_latent"), "head_linear", q, to_keys)
    q = m.run(At("attn.q_full"), "concat", q, q_pos)
    k = m.run(At("attn.k_full"), "concat", kv, k_pos)
    at = At("attn.z_latent", "z")
    z = m.attend(at, _INNER, q, *m.remember(k, k), scale=attn.scale, window=None, upcast=False)
    z = m.run(At("attn.z_narrow", "inner", part_of="attn.z"), "narrow", z, 0, rank)
    to_values = m.weight("attn.z.weight", heads, attn.d_value, rank)
    return m.join_heads(m.run(At("attn.z"), "head_linear", z, to_values))


def _rotated(m: Machine[V], name: str, x: V, rotary: Rotary) -> V:
    return m.run(At(name), "rope", x, *m.rotary_tables(rotary), interleaved=rotary.interleaved)
