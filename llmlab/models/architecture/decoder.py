"""The one forward pass. `sites.py` lists the same steps as a graph."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llmlab.models.forward import tape
from llmlab.models.forward.cache import BlockCache
from llmlab.models.forward.dispatch import Pass, UnitPass
from llmlab.placement.units import Unit


def forward(run: Pass, caches: Mapping[Unit, BlockCache]) -> Tensor:
    """Logits `[batch, tokens, vocab]`."""
    x = embed(run.enter("embed"))
    index = 0
    while index < run.spec.n_blocks:
        p = run.enter(index)
        replayed, x = tape.replay(sublayers, p, p.receive(x), caches)
        if not replayed:
            x = sublayers(p, x, caches.get(index))
        index += replayed or 1
    return head(run.enter("head"), x)


def embed(p: UnitPass) -> Tensor:
    if p.spec.embed_scale is None:
        x = p.lookup("embed", p.batch.ids)
    else:  # transformers rounds this factor to the dtype
        factor = torch.tensor(p.spec.embed_scale, dtype=p.unit.dtype, device="cpu").item()
        x = p.step("embed", p.lookup("embed_raw", p.batch.ids), factor)
    if p.spec.learned_positions:
        x = p.op("embed_sum", x, p.lookup("pos_embed", p.batch.positions))
    return norm(p, "embed_ln", x) if p.spec.embed_norm else x


def block(p: UnitPass, x: Tensor, cache: BlockCache | None) -> Tensor:
    return sublayers(p, p.receive(x), cache)


def sublayers(p: UnitPass, x: Tensor, cache: BlockCache | None) -> Tensor:
    spec = p.spec
    x = p.show("resid_pre", x)
    normed = norm(p, "ln1", x)
    attn_out = attention(p, normed, cache)
    if spec.post_norms:
        attn_out = norm(p, "ln1_post", attn_out)
    if not spec.parallel:
        x = p.op("resid_mid", attn_out, normed if spec.residual_from_norm else x)
    if not spec.shared_norm:
        normed = norm(p, "ln2", x)
    out = mlp(p, normed)
    if spec.post_norms:
        out = norm(p, "ln2_post", out)
    if spec.parallel:
        out = p.op("branches", out, attn_out)
    return p.op("resid_post", out, normed if spec.residual_from_norm else x)


def head(p: UnitPass, x: Tensor) -> Tensor:
    x = norm(p, "ln_final", p.receive(x))
    if p.spec.logit_step is None:
        return linear(p, "logits", x)
    raw = p.op("logits_raw", x, p.weight("logits.weight"), p.weight("logits.bias"))
    return p.step("logits", raw, p.spec.logit_step.value)


def attention(p: UnitPass, x: Tensor, cache: BlockCache | None) -> Tensor:
    q, k, v = (project(p, site, x) for site in ("attn.q", "attn.k", "attn.v"))
    if p.spec.qk_norm:
        whole = p.spec.qk_norm == "projection"
        q = norm(p, "attn.q_norm", join_heads(p, q) if whole else q)
        k = norm(p, "attn.k_norm", join_heads(p, k) if whole else k)
    if p.spec.rotary:
        cos, sin = p.rotary_tables()
        q = p.op("attn.rot_q", q, cos, sin)
        k = p.op("attn.rot_k", k, cos, sin)
    padding = p.padding()
    if padding is not None and not p.batch.past:  # nothing at a pad token may reach a real one
        pads = padding[:, None, :, None]
        k, v = p.own(k.masked_fill(pads, 0)), p.own(v.masked_fill(pads, 0))
    if cache is not None:
        if p.batch.repeated:
            cache.length = 0
        k, v = cache.extend(k, v, p.memory)
    z = p.attend(q, k, v, padding)  # [batch, heads, tokens, d_head]
    return linear(p, "attn_out", join_heads(p, z))


def join_heads(p: UnitPass, x: Tensor) -> Tensor:
    return p.own(x.transpose(1, 2).flatten(2))


def project(p: UnitPass, site: str, x: Tensor) -> Tensor:
    out = linear(p, site, x)  # [batch, heads, tokens, d_head]
    clip = p.spec.clip_qkv
    return p.show(f"{site}_clipped", p.own(out.clamp(-clip, clip))) if clip else out


def mlp(p: UnitPass, x: Tensor) -> Tensor:
    pre = linear(p, "mlp.pre", x)
    gate = linear(p, "mlp.pre_linear", x) if p.spec.gated else None
    return linear(p, "mlp_out", p.op("mlp.post", pre, gate))


def linear(p: UnitPass, site: str, x: Tensor) -> Tensor:
    return p.op(site, x, p.weight(f"{site}.weight"), p.weight(f"{site}.bias"))


def norm(p: UnitPass, site: str, x: Tensor) -> Tensor:
    weight = p.weight(f"{site}.weight")
    if p.spec.norm == "rms_norm":
        return p.op(site, x, weight, p.spec.eps)
    return p.op(site, x, weight, p.weight(f"{site}.bias"), p.spec.eps)
