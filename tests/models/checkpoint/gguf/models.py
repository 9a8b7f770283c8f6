"""Tiny checkpoints of the newer families, with the options that a GGUF file can hold.

Widths are whole blocks of 32, so that they can be quantised. Where llama.cpp has a constant in
place of an option, such as gpt-oss's limit, the checkpoint has that value.
"""

import torch

from tests.models.checkpoint.gguf.converting import checkpoint
from tests.support import editing_tensors

_LOCAL = {"intermediate_size": 64}
_EXPERTS = {"moe_intermediate_size": 64}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_HEADS = {"head_dim": 32}
_DELTA = _HEADS | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_DELTA |= {"linear_num_value_heads": 6}
_LATENT = _EXPERTS | {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "rms_norm_eps": 1e-6,
}
_V3 = _LATENT | {"scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
_SPARSE = _V3 | {"index_head_dim": 64}
_GRANITE4 = {"shared_intermediate_size": 32, "mamba_d_state": 16}
_NEMOTRON = _HEADS | {"mamba_head_dim": 32, "ssm_state_size": 16, "mamba_num_heads": 4}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32}

# By name: the tiny layout, and the changes to its config.
MODELS = {
    "granite": ("granite", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 4}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {}),
    "ministral3": ("ministral3", _HEADS),
    "granitemoe": ("granitemoe", _LOCAL),
    "mixtral": ("mixtral", _LOCAL),
    "olmoe": ("olmoe", _LOCAL | {"clip_qkv": None, "num_key_value_heads": 6}),
    "qwen2_moe": ("qwen2_moe", _SHARED | {"mlp_only_layers": []}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | _HEADS),
    "gpt_oss": ("gpt_oss", _LOCAL | _HEADS | {"swiglu_limit": 7.0}),
    "glm4_moe": ("glm4_moe", _EXPERTS | _HEADS),
    "minimax_m2": ("minimax_m2", _LOCAL | _HEADS | {"rotary_dim": 16, "scoring_func": "sigmoid"}),
    "qwen3_5": ("qwen3_5", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe", _DELTA | _SHARED),
    "qwen3_next": ("qwen3_next", _DELTA | _SHARED),
    "lfm2": ("lfm2", {}),
    "lfm2_moe": ("lfm2_moe", _EXPERTS),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron_h_moe": (
        "nemotron_h",
        _NEMOTRON
        | _EXPERTS
        | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 160}
        | {"moe_latent_size": 32},
    ),
    "granitemoehybrid": ("granitemoehybrid", _GRANITE4 | _LOCAL),
    "granitemoehybrid_dense": ("granitemoehybrid_dense", _GRANITE4 | {"intermediate_size": 32}),
    "gemma4": ("gemma4", _GEMMA4 | {"hidden_size_per_layer_input": 32}),
    "gemma4_moe": ("gemma4_moe", _GEMMA4 | _EXPERTS),
    "deepseek_v2": ("deepseek_v2", _LATENT | {"n_group": 1, "topk_group": 1}),
    "deepseek_v3": ("deepseek_v3", _V3),
    "glm4_moe_lite": ("glm4_moe_lite", _V3),
    "deepseek_v32": ("deepseek_v32", _SPARSE),
    "glm_moe_dsa": ("glm_moe_dsa", _SPARSE),
}


def tiny_checkpoint(parent, name, **changes):
    family, own = MODELS[name]
    folder = checkpoint(parent, family, **own | changes)
    if "index_head_dim" in own:
        _add_indexers(folder, own["index_head_dim"], own["q_lora_rank"])
    return folder


def _add_indexers(folder, width, rank):
    """llmlab skips them, and so writes none. llama.cpp runs them."""
    shapes = {"wq_b.weight": (2 * width, rank), "wk.weight": (width, 96)}
    shapes |= {"k_norm.weight": (width,), "k_norm.bias": (width,), "weights_proj.weight": (2, 96)}
    generator = torch.Generator().manual_seed(0)
    with editing_tensors(folder) as tensors:
        for block in range(4):
            for name, shape in shapes.items():
                noise = torch.randn(shape, generator=generator)
                tensors[f"model.layers.{block}.self_attn.indexer.{name}"] = noise / 8
