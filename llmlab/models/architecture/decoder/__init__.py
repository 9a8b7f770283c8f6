"""The forward pass, which is the only description of it.

The sites, their graph, the shapes of the weights, the memory that a pass needs and the fused path
are all derived by running this code. It computes only through `m`; see `machine.py`.
"""

from llmlab.kernels.ops.attention import INNER_RESULTS
from llmlab.models.architecture.machine import At, Machine, V
from llmlab.models.architecture.spec import Attention, Block, Mlp, Norm, Spec

_INNER = tuple(At(f"attn.{result}", result) for result in INNER_RESULTS)


def embed(m: Machine[V], spec: Spec) -> V:
    rows = m.rows("embed.weight", "ids", spec.vocab_size, spec.d_model)
    if spec.embed_scale is None:
        x = m.run(At("embed", "tokens"), "embedding", rows)
    else:
        factor = m.rounded(spec.embed_scale) if spec.embed_scale_rounded else spec.embed_scale
        x = m.run(At("embed_raw", "tokens", part_of="embed"), "embedding", rows)
        x = m.run(At("embed"), "scale", x, factor)
    if spec.learned_positions:
        rows = m.rows("pos_embed.weight", "positions", spec.context or 0, spec.d_model)
        positions = m.run(At("pos_embed", "positions"), "embedding", rows)
        words = "token plus position embedding"
        at = At("embed_sum", "residual", part_of="blocks.0.resid_pre", words=words)
        x = m.run(at, "add", x, positions)
    return norm(m, spec.norm, At("embed_ln", "residual"), x) if spec.embed_norm else x


def block(m: Machine[V], spec: Spec, block: Block, x: V) -> V:
    def entering(name: str, x: V) -> V:
        return norm(m, spec.norm, At(name, "normed"), x) if block.pre_norms else x

    def leaving(name: str, out: V, into: str) -> V:
        if block.post_norms:
            out = norm(m, spec.norm, At(f"{name}_post"), out)
        if block.update_scale is None:
            return out
        return m.run(At(f"{name}_scaled", part_of=into), "scale", out, block.update_scale)

    x = m.show(At("resid_pre", "residual"), x)
    normed = entering("ln1", x)
    mixed = attention(m, spec, block.mixer, normed)
    mixed = leaving("ln1", mixed, "resid_post" if block.parallel else "resid_mid")
    if not block.parallel:
        stream = normed if block.residual_from_norm else x
        x = m.run(At("resid_mid", "residual"), "add", mixed, stream)
    if not block.shared_norm:
        normed = entering("ln2", x)
    out = leaving("ln2", mlp(m, spec, block.feed_forward, normed), "resid_post")
    if block.parallel:
        at = At("branches", part_of="resid_post", words="attention plus MLP")
        out = m.run(at, "add", out, mixed)
    stream = normed if block.residual_from_norm else x
    return m.run(At("resid_post", "residual"), "add", out, stream)


def head(m: Machine[V], spec: Spec, x: V) -> V:
    x = norm(m, spec.norm, At("ln_final", "normed"), x)
    logits = At("logits", "logits")
    if spec.logit_scale is None and spec.logit_softcap is None:
        return linear(m, logits, x, spec.vocab_size)
    at = At("logits_raw", "raw logits", part_of="logits", words="the output projection")
    x = linear(m, at, x, spec.vocab_size, module="logits")
    if spec.logit_softcap is not None:
        return m.run(logits, "softcap", x, spec.logit_softcap)
    return m.run(logits, "scale", x, spec.logit_scale)


def attention(m: Machine[V], spec: Spec, attn: Attention, x: V) -> V:
    def project(at: At) -> V:
        out = linear(m, at, x, (at.heads or 1) * attn.d_head)  # [batch, heads, tokens, d_head]
        if attn.clip_qkv is None:
            return out
        return m.run(At(f"{at.name}_clipped", part_of=at.name), "clamp", out, attn.clip_qkv)

    q = project(At("attn.q", "queries", attn.n_heads))
    k = project(At("attn.k", "keys", attn.n_kv_heads))
    v = project(At("attn.v", "values", attn.n_kv_heads))
    if attn.qk_norm == "projection":
        q, k = m.join_heads(q), m.join_heads(k)
    if attn.qk_norm:
        q = norm(m, spec.norm, At("attn.q_norm", heads=attn.n_heads), q)
        k = norm(m, spec.norm, At("attn.k_norm", heads=attn.n_kv_heads), k)
    if attn.rotary:
        cos, sin = m.rotary_tables(attn.rotary)
        q = m.run(At("attn.rot_q"), "rope", q, cos, sin, interleaved=attn.rotary.interleaved)
        k = m.run(At("attn.rot_k"), "rope", k, cos, sin, interleaved=attn.rotary.interleaved)
    k, v = m.remember(k, v)
    # A window that spans the whole context hides nothing, so the kernel need not have the option.
    spans_all = attn.window and spec.context and attn.window >= spec.context
    z = m.attend(
        *(At("attn.z", "z"), _INNER, q, k, v),
        scale=attn.scale,
        window=None if spans_all else attn.window,
        slopes=attn.alibi,
        softcap=attn.softcap,
        upcast=attn.upcast,
    )
    return linear(m, At("attn_out", "update"), m.join_heads(z), spec.d_model)


def mlp(m: Machine[V], spec: Spec, part: Mlp, x: V) -> V:
    gate = linear(m, At("mlp.pre", "gate"), x, part.width)
    up = linear(m, At("mlp.pre_linear", "up"), x, part.width) if part.gated else None
    hidden = m.run(At("mlp.post", "hidden"), "activation", gate, up, kind=part.activation)
    return linear(m, At("mlp_out", "update"), hidden, spec.d_model)


def linear(m: Machine[V], at: At, x: V, features: int, module: str = "") -> V:
    module = module or at.name
    weight = m.weight(f"{module}.weight", features, m.width(x))
    return m.run(at, "linear", x, weight, m.weight(f"{module}.bias", features))


def norm(m: Machine[V], kind: Norm, at: At, x: V) -> V:
    weight = m.weight(f"{at.name}.weight", m.width(x))
    if kind.op == "layer_norm":
        return m.run(at, kind.op, x, weight, m.weight(f"{at.name}.bias", m.width(x)), kind.eps)
    return m.run(at, kind.op, x, weight, kind.eps, offset=kind.offset, cast_first=kind.cast_first)
