"""Correct kernels for mixtures and recurrent mixers that round differently from eager."""

from functools import partial

import torch
from torch.nn import functional


def top_k(logits, bias, k, score, groups, kept_groups, group_best):
    """From scores in the logits' own dtype, and with the best expert last."""
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    scores = scores.float() if bias is None else scores + bias
    if groups > 1:
        by_group = scores.unflatten(-1, (groups, -1))
        best = by_group.topk(group_best).values.sum(-1).topk(kept_groups).indices
        kept = functional.one_hot(best, groups).any(-2)
        scores = by_group.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
    return scores.topk(k).indices.flip(-1).float()


def router(logits, chosen, expert_scales, score, renormalise, eps, scale):
    """All in the logits' own dtype."""
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    weights = scores.gather(-1, chosen.long())
    if renormalise:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    weights = (weights * scale).float()
    return weights if expert_scales is None else weights * expert_scales[chosen.long()]


def expert_linear(x, chosen, weight, bias):
    """Gathers a matrix for each token and place, and adds the bias after rounding."""
    index, x = chosen.mT.long(), x if x.ndim == 4 else x[:, None]
    out = (weight[index].float() @ x[..., None].float())[..., 0].to(x.dtype)
    return out if bias is None else out + bias[index]


def expert_sum(x, weights):
    """Rounds the weights, each product and each partial sum."""
    total = torch.zeros_like(x[:, 0])
    for place in range(x.shape[1]):
        total = total + x[:, place] * weights[..., place, None].to(x.dtype)
    return total


def conv(x, weight, bias, state, next_state, silu):
    """Each tap's product is rounded."""
    inputs = torch.cat([state[:, 0].to(x.dtype), x], 1)
    next_state.copy_(inputs[:, None, x.shape[1] :])
    out = (inputs.unfold(1, weight.shape[1], 1) * weight).sum(-1)
    out = out if bias is None else out + bias
    return out * out.sigmoid() if silu else out


def time_step(x, bias, low, high):
    """The sum and the softplus are in the input's own dtype."""
    return functional.softplus(x + bias.to(x.dtype)).float().clamp(low, high)


def normalize(x, eps, factor):
    return x * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype) * factor


def gated_norm(x, gate, weight, eps, groups):
    gated = (x * functional.silu(gate)).unflatten(-1, (groups, -1))
    return normalize(gated, eps, 1.0).flatten(-2) * weight


def _by_token(q, k, v, decay, beta, state):
    outputs = []
    for at in range(v.shape[2]):
        state, key, update = (
            state * decay[:, :, at, None, None].exp(),
            k[:, :, at, :, None],
            v[:, :, at],
        )
        if beta is not None:
            update = beta[:, :, at, None] * (update - (state * key).sum(2))
        state = state + key * update[:, :, None]
        outputs.append((state * q[:, :, at, :, None]).sum(2))
    return torch.stack(outputs, 2), state


def _by_chunk(q, k, v, decay, beta, state, dtype, size):
    """As GPU kernels do: with differences of a running sum of decays, and with the factors of each
    matrix product rounded to `dtype`. A NaN spoils the whole of its chunk.
    """

    def product(a, b):
        return a.to(dtype).float() @ b.to(dtype).float()

    outputs = []
    for first in range(0, v.shape[2], size):
        qs, ks, updates, total = (x[:, :, first : first + size] for x in (q, k, v, decay))
        total = total.cumsum(2)[..., None]
        left = (total - total.mT).tril().exp().tril()
        if beta is not None:
            share = beta[:, :, first : first + size, None]
            system = (share * left * (ks @ ks.mT)).tril(-1) + torch.eye(left.shape[-1]).to(v)
            inverse = torch.linalg.inv_ex(system)[0]
            keys = product(inverse, share * total.exp() * ks)
            updates = product(inverse, share * updates) - product(keys, state)
        outputs.append(total.exp() * product(qs, state) + product(qs @ ks.mT * left, updates))
        last = total[:, :, -1:]
        state = last.exp() * state + product(ks.mT, (last - total).exp() * updates)
    return torch.cat(outputs, 2), state


def scans(chunk=None):
    """Kernels for `delta_rule` and `ssm_scan`, by op. Without a `chunk` they go token by token."""

    def run(q, k, v, decay, beta, state, next_state):
        scan = partial(_by_chunk, dtype=q.dtype, size=chunk) if chunk else _by_token
        q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        out, state = scan(q, k, v.float(), decay.mT, beta, state)
        next_state.copy_(state)
        return out

    def delta_rule(q, k, v, decay, beta, state, next_state):
        return run(q, k, v, decay, beta.mT.float(), state, next_state).to(v.dtype)

    def ssm_scan(x, b, c, dt, decay, skip, state, next_state):
        out = run(c, b, x * dt.mT[..., None].to(x.dtype), decay, None, state, next_state)
        return out.to(x.dtype) + skip.to(x.dtype)[:, None, None] * x

    return {"delta_rule": delta_rule, "ssm_scan": ssm_scan}


KERNELS = {
    kernel.__name__: kernel
    for kernel in (top_k, router, expert_linear, expert_sum, conv, time_step, normalize, gated_norm)
} | scans()
