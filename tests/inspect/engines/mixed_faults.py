"""Faults to plant in transformers' mixtures and hybrids, each with its site and explanation."""

import sys

import torch
from torch.nn import functional


def block(module, index=1):
    return module.model.layers[index]


def setting(path, value):
    def plant(module, patch):
        owner, _, name = path.rpartition(".")
        setattr(module.model.layers.get_submodule(owner), name, value)

    return plant


def routing(path, route):
    """`route(router, logits)` gives the weights and the experts."""

    def plant(module, patch):
        router = module.model.layers.get_submodule(path)

        def forward(x, *args):
            logits = functional.linear(x.flatten(0, -2).to(router.weight.dtype), router.weight)
            weights, chosen = route(router, logits.float(), *args)
            return logits, weights.to(logits.dtype), chosen

        router.forward = forward

    return plant


def normalised(weights, chosen, eps=1e-6):  # LFM2's
    return weights / (weights.sum(-1, keepdim=True) + eps), chosen


def sigmoid_for_softmax(router, logits):
    return normalised(*logits.sigmoid().topk(3), eps=0)


def softmax_for_sigmoid(router, logits, bias):
    chosen = (logits.softmax(-1) + bias).topk(3).indices
    return normalised(logits.softmax(-1).gather(-1, chosen), chosen)


def biased_weights(router, logits, bias):
    return normalised(*(logits.sigmoid() + bias).topk(3))


def unbiased_choice(router, logits, bias):
    return normalised(*logits.sigmoid().topk(3))


def second_best_skipped(router, logits):
    chosen = logits.topk(4).indices[:, [0, 2, 3]]
    return logits.gather(-1, chosen).softmax(-1), chosen


def no_shared_expert(module, patch):
    mixture = block(module).mlp

    def forward(x):
        _, weights, chosen = mixture.gate(x)
        return mixture.experts(x.flatten(0, 1), chosen, weights).view(x.shape)

    mixture.forward = forward


def no_shared_gate(module, patch):
    mixture = block(module).mlp

    def forward(x):
        _, weights, chosen = mixture.gate(flat := x.flatten(0, 1))
        return (mixture.experts(flat, chosen, weights) + mixture.shared_expert(flat)).view(x.shape)

    mixture.forward = forward


def experts_by_hand(formula):
    """`formula(expert, gate, up)` is what the down projection takes."""

    def plant(module, patch):
        experts = block(module).mlp.experts

        def forward(x, chosen, weights):
            both = (experts.gate_up_proj[chosen] @ x[:, None, :, None])[..., 0]
            hidden = formula(chosen[..., None], *both.chunk(2, -1))
            out = (experts.down_proj[chosen] @ hidden[..., None])[..., 0]
            return (out * weights[..., None]).sum(1).to(x.dtype)

        experts.forward = forward

    return plant


def replacing(name, change):
    """`change(original, *args, **kwargs)` runs in place of a function of the model's file."""

    def plant(module, patch):
        file = sys.modules[type(module).__module__]
        original = getattr(file, name)
        patch.setattr(file, name, lambda *args, **kwargs: change(original, *args, **kwargs))

    return plant


def both_scans(change):
    def plant(module, patch):
        for kind in ("chunk", "recurrent"):
            replacing(f"torch_{kind}_gated_delta_rule", change)(module, patch)

    return plant


def tiled(scan, q, k, v, **options):
    return scan(q.repeat(1, 1, 2, 1), k.repeat(1, 1, 2, 1), v, **options)


def state_not_kept(scan, *args, **options):
    out, state = scan(*args, **options)
    return out, torch.zeros_like(state)


def empty_conv_state(update, x, state, *args, **options):
    return update(x, torch.zeros_like(state), *args, **options)


def gate_first(module, patch):
    norm = block(module).linear_attn.norm

    def forward(y, z):
        gated = y.float() * functional.silu(z.float())
        return norm.weight * functional.rms_norm(gated, [20], eps=norm.variance_epsilon).to(y.dtype)

    norm.forward = forward


def norm_first(module, patch):
    norm = block(module, 0).mixer.norm
    original = norm.forward
    norm.forward = lambda y, z: original(y) * functional.silu(z)


def no_sinks(attend, attention, *args, **options):
    sinks, attention.sinks = attention.sinks, torch.nn.Parameter(attention.sinks - 1e4)
    try:
        return attend(attention, *args, **options)
    finally:
        attention.sinks = sinks


def halves_rotated(module, patch):
    module.config.rope_interleave = False


def wrong_layer_input(module, patch):
    block(module, 2).register_forward_pre_hook(lambda _, args: (args[0], args[1] + 0.3))


# By name: the layout, what plants it, the first wrong site, and the explanation's kind.
FAULTS = {
    "sigmoid for softmax": (
        *("granitemoe", routing("1.block_sparse_moe.router", sigmoid_for_softmax)),
        *("blocks.1.moe.weights", "router_score"),
    ),
    "softmax for sigmoid": (
        *("lfm2_moe", routing("1.feed_forward.gate", softmax_for_sigmoid)),
        *("blocks.1.moe.chosen", "router_score"),
    ),
    "not renormalised": (
        *("qwen3_moe", setting("1.mlp.gate.norm_topk_prob", False)),
        *("blocks.1.moe.weights", "router_norm"),
    ),
    "sigmoids not renormalised": (
        *("deepseek_v3", setting("1.mlp.gate.norm_topk_prob", False)),
        *("blocks.1.moe.weights", "router_norm"),
    ),
    "bias in the weights": (
        *("lfm2_moe", routing("1.feed_forward.gate", biased_weights)),
        *("blocks.1.moe.weights", "router_bias"),
    ),
    "bias not in the choice": (
        *("lfm2_moe", routing("1.feed_forward.gate", unbiased_choice)),
        *("blocks.1.moe.chosen", "bias_dropped"),
    ),
    "groups ignored": (
        *("deepseek_v3", setting("1.mlp.gate.topk_group", 4)),
        *("blocks.1.moe.chosen", "router_groups"),
    ),
    "second best skipped": (
        *("qwen3_moe", routing("1.mlp.gate", second_best_skipped)),
        *("blocks.1.moe.chosen", None),
    ),
    "routed scale dropped": (
        *("deepseek_v3", setting("1.mlp.gate.routed_scaling_factor", 1.0)),
        *("blocks.1.moe.weights", "scale_factor"),
    ),
    "routed scale dropped in a latent": (
        *("nemotron_h", setting("1.mixer.gate.routed_scaling_factor", 1.0)),
        *("blocks.1.moe.weights", "scale_factor"),
    ),
    "shared expert dropped": ("deepseek_v3", no_shared_expert, "blocks.1.mlp_out", "shared_expert"),
    "shared gate dropped": ("qwen2_moe", no_shared_gate, "blocks.1.mlp_out", "gate_dropped"),
    "gate and up swapped": (
        *("qwen2_moe", experts_by_hand(lambda expert, gate, up: functional.silu(up) * gate)),
        *("blocks.1.moe.sum", "gate_up_swapped"),
    ),
    "one expert negated": (
        "qwen3_moe",
        experts_by_hand(lambda e, gate, up: functional.silu(gate) * up.where(e != 5, -up)),
        *("blocks.1.mlp_out", None),
    ),
    "no limit in the activation": (
        *("gpt_oss", setting("1.mlp.experts.limit", 1e4)),
        *("blocks.1.mlp_out", "activation"),
    ),
    "no sinks": (
        *("gpt_oss", replacing("eager_attention_forward", no_sinks)),
        *("blocks.0.attn.z", "sinks"),
    ),
    "key heads tiled": ("qwen3_5", both_scans(tiled), "blocks.0.delta.y", "kv_head_order"),
    "scan's state lost": (
        *("qwen3_5", replacing("torch_chunk_gated_delta_rule", state_not_kept)),
        *("blocks.0.delta.y", "state_lost"),
    ),
    "Mamba's state lost": (
        *("nemotron_h", replacing("mamba2_chunk_scan", state_not_kept)),
        *("blocks.0.mamba.y", "state_lost"),
    ),
    "convolution's state lost": (
        *("qwen3_5", replacing("causal_conv1d_update", empty_conv_state)),
        *("blocks.0.delta.conv_q", "state_lost"),
    ),
    "short convolution's state lost": (
        *("lfm2", replacing("causal_conv1d_update", empty_conv_state)),
        *("blocks.0.conv.gated", "state_lost"),
    ),
    "gate before the norm": ("qwen3_5", gate_first, "blocks.1.delta.gated", "gate_order"),
    "gate after the norm": ("nemotron_h", norm_first, "blocks.0.mamba.norm", "gate_order"),
    "one norm for all groups": (
        *("nemotron_h", setting("0.mixer.norm.group_size", 120)),
        *("blocks.0.mamba.norm", "norm_groups"),
    ),
    "latent's rotary pairs": ("deepseek_v3", halves_rotated, "blocks.0.attn.rot_q", "rope_pairing"),
    "latent's scale": (
        *("deepseek_v3", setting("2.self_attn.scaling", 36**-0.5)),
        *("blocks.2.attn.pattern", "attention_scale"),
    ),
    "scaled scores over shared keys": (
        *("gemma4", setting("3.self_attn.scaling", 24**-0.5)),
        *("blocks.3.attn.pattern", "attention_scale"),
    ),
    "layer input shifted": ("gemma4", wrong_layer_input, "blocks.2.layer_input", None),
}
