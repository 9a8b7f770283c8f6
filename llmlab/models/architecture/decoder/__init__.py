"""The forward pass, which is the only description of it.

The sites, their graph, the shapes of the weights, the memory that a pass needs and the fused path
are all derived by running this code. It computes only through `m`; see `machine.py`.

This file has the three kinds of unit. A block's mixer is in `attention.py` or `recurrent.py`, and
its feed-forward part in `feed_forward.py`.
"""

from llmlab.models.architecture.decoder import attention, recurrent, stream
from llmlab.models.architecture.decoder.feed_forward import mixture, mlp
from llmlab.models.architecture.decoder.layers import linear, norm
from llmlab.models.architecture.machine import At, Machine, V
from llmlab.models.architecture.spec import (
    Attention,
    Block,
    DeltaRule,
    Experts,
    LatentAttention,
    Mamba,
    Mixer,
    ShortConv,
    Spec,
)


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
    if spec.embed_norm:
        x = norm(m, spec.norm, At("embed_ln", "residual"), x)
    return stream.with_layer_inputs(m, spec, spec.layer_inputs, x) if spec.layer_inputs else x


def block(m: Machine[V], spec: Spec, block: Block, x: V) -> V:
    x, riders = stream.unpacked(m, spec, block, x)
    if spec.layer_inputs or block.output_gain:
        x = _sublayers(m, spec, block, x, riders, "resid_mlp")
        x = stream.finished(m, spec, block, x, riders)
    else:
        x = _sublayers(m, spec, block, x, riders, "resid_post")
    return stream.packed(m, block, x, riders)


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


def _sublayers(m: Machine[V], spec: Spec, block: Block, x: V, riders: dict[str, V], end: str) -> V:
    """The residual stream after them, at the site `end`."""

    def entering(name: str, x: V) -> V:
        return norm(m, spec.norm, At(name, "normed"), x) if block.pre_norms else x

    def leaving(name: str, out: V, into: str) -> V:
        if block.post_norms:
            out = norm(m, spec.norm, At(f"{name}_post"), out)
        if block.update_scale is None:
            return out
        return m.run(At(f"{name}_scaled", part_of=into), "scale", out, block.update_scale)

    def joined(name: str, out: V) -> V:
        return m.run(At(name, "residual"), "add", out, normed if block.residual_from_norm else x)

    if block.mixer:
        into = "resid_mid" if block.feed_forward and not block.parallel else end
        normed = entering("ln1", x)
        mixed = _mixed(m, spec, block.mixer, normed, riders)
        mixed = leaving("ln1", linear(m, At("attn_out", "update"), mixed, spec.d_model), into)
        if not block.parallel:
            x = joined(into, mixed)
    if block.feed_forward is None:
        return x
    if not block.shared_norm:
        normed = entering("ln2", x)
    if isinstance(block.feed_forward, Experts):
        out = mixture(m, spec, block.feed_forward, normed, x)
    else:
        out = mlp(m, spec, block.feed_forward, normed, At("mlp_out", "update"))
    out = leaving("ln2", out, end)
    if block.parallel:
        out = m.run(At("branches", part_of=end, words="attention plus MLP"), "add", out, mixed)
    return joined(end, out)


def _mixed(m: Machine[V], spec: Spec, mixer: Mixer, x: V, riders: dict[str, V]) -> V:
    """What the mixer's output projection takes."""
    match mixer:
        case Attention():
            return attention.ordinary(m, spec, mixer, x, riders)
        case LatentAttention():
            return attention.latent(m, mixer, x)
        case DeltaRule():
            return recurrent.delta_rule(m, mixer, x)
        case Mamba():
            return recurrent.mamba(m, spec, mixer, x)
        case ShortConv():
            return recurrent.short_conv(m, spec, mixer, x)
