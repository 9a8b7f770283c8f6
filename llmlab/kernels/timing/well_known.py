"""The calls that `bench` times when it is given no model. The shapes are published models'."""

from llmlab.kernels.timing.workloads import Usage, Workload

_ROW, _QUERY, _KEY = (1, 1, 576), (1, 9, 1, 64), (1, 3, 1, 64)
_SMOLLM2: dict[str, tuple[Usage, ...]] = {
    "linear": (
        Usage("attn.q, attn_out", (_ROW, (576, 576), ())),
        Usage("attn.k, attn.v", (_ROW, (192, 576), ())),
        Usage("mlp.pre, mlp.pre_linear", (_ROW, (1536, 576), ())),
        Usage("mlp_out", ((1, 1, 1536), (576, 1536), ())),
        Usage("logits", (_ROW, (49_152, 576), ()), last_token_only=True),
    ),
    "rms_norm": (Usage("ln1, ln2", (_ROW, (576,), ())),),
    "rope": (
        Usage("attn.rot_q", (_QUERY, (1, 1, 32), (1, 1, 32))),
        Usage("attn.rot_k", (_KEY, (1, 1, 32), (1, 1, 32))),
    ),
    "attention": (Usage("attn.z", (_QUERY, _KEY, _KEY)),),
    "softmax": (Usage("attn.pattern", (_QUERY, _KEY, _KEY)),),
    "activation": (Usage("mlp.post", ((1, 1, 1536), (1, 1, 1536))),),
    "add": (Usage("resid_mid, resid_post", (_ROW, _ROW)),),
    "copy": (Usage("transfer", (_ROW, _ROW)),),
}

_CHOICE, _HEADS, _BY_HEAD = (1, 1, 8), (1, 16, 1, 128), (1, 1, 32)
_GROUPS, _BY_MAMBA_HEAD = (1, 8, 1, 128), (1, 1, 64)
# The shapes of a recurrent op's two states follow from the others, and are left out.
_MODELS: dict[str, dict[str, tuple[Usage, ...]]] = {
    "SmolLM2-135M": _SMOLLM2,
    "GPT-2": {"layer_norm": (Usage("ln1, ln2", ((1, 1, 768), (768,), (768,), ())),)},
    "Granite 3.1 1B-A400M": {
        "top_k": (Usage("moe.chosen", ((1, 1, 32), (), (8,))),),
        "router": (Usage("moe.weights", ((1, 1, 32), _CHOICE, ()), {"renormalise": True}),),
        "expert_linear": (
            Usage("moe.pre, moe.pre_linear", ((1, 1, 1024), _CHOICE, (32, 512, 1024), ())),
            Usage("moe.out", ((1, 8, 1, 512), _CHOICE, (32, 1024, 512), ()), routed=True),
        ),
        "expert_sum": (Usage("mlp_out", ((1, 8, 1, 1024), _CHOICE), routed=True),),
    },
    "Qwen3.5-35B-A3B": {
        "conv": (
            Usage("delta.conv_q, delta.conv_k", ((1, 1, 2048), (2048, 4), ()), {"silu": True}),
            Usage("delta.conv_v", ((1, 1, 4096), (4096, 4), ()), {"silu": True}),
        ),
        "normalize": (Usage("delta.q_norm, delta.k_norm", (_HEADS, (), ())),),
        "sigmoid": (
            Usage("delta.beta", (_BY_HEAD, ())),
            Usage("mlp.gated", ((1, 1, 1), (1, 1, 2048))),
            Usage("attn.gated", ((1, 16, 1, 256),) * 2),
        ),
        "time_step": (Usage("delta.dt", (_BY_HEAD, (32,))),),
        "decay": (Usage("delta.decay", (_BY_HEAD, (32,)), wide=True),),
        "delta_rule": (Usage("delta.y", (_HEADS, _HEADS, (1, 32, 1, 128), _BY_HEAD, _BY_HEAD)),),
    },
    "Nemotron 3 Nano": {
        "ssm_scan": (
            Usage(
                "mamba.y", ((1, 64, 1, 64), _GROUPS, _GROUPS, _BY_MAMBA_HEAD, _BY_MAMBA_HEAD, (64,))
            ),
        ),
        "gated_norm": (
            Usage("mamba.norm", ((1, 1, 4096), (1, 1, 4096), (4096,), ()), {"groups": 8}),
        ),
        "multiply": (
            Usage("moe.post", ((1, 6, 1, 1856),) * 2, routed=True),
            Usage("mlp.post", ((1, 1, 3712),) * 2),
        ),
    },
    "DeepSeek-V3": {
        "head_linear": (
            Usage("attn.q_latent", ((1, 128, 1, 128), (128, 512, 128))),
            Usage("attn.z", ((1, 128, 1, 512), (128, 128, 512))),
        ),
        "router_linear": (Usage("moe.logits", ((1, 1, 7168), (256, 7168))),),
    },
    "gpt-oss-20b": {
        "clamped_swiglu": (
            Usage("moe.post", ((1, 4, 1, 2880), (1, 4, 1, 2880), (), ()), routed=True),
        ),
    },
    "Gemma 4 26B-A4B": {
        "gain": (
            Usage("moe.router_in", ((1, 1, 2816), (2816,))),
            Usage("resid_post", ((1, 1, 2816), (1,))),
        ),
    },
}


def well_known(op: str) -> Workload:
    """Each op's calls are small enough to time on a laptop, even where the whole model is not."""
    return next(Workload(model, ops[op]) for model, ops in _MODELS.items() if op in ops)
