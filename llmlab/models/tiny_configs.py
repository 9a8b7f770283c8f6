"""The config of each tiny model. Sizes differ, so that no axis can pass for another."""

from typing import Any

_LLAMA = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_hidden_layers": 4,
    "max_position_embeddings": 2048,
}
_GPT2 = {"n_embd": 96, "n_head": 6, "n_layer": 4, "n_positions": 2048}
_GROUPED = {**_LLAMA, "intermediate_size": 136, "num_key_value_heads": 2}
# Windows, caps and scaling are small enough to matter in a short prompt.
_WINDOWED = {**_GROUPED, "sliding_window": 6}
_GEMMA = {**_WINDOWED, "head_dim": 24, "query_pre_attn_scalar": 20}
_FALCON = {"model_type": "falcon", **_LLAMA}
_MPT = {
    "model_type": "mpt",
    "d_model": 96,
    "n_heads": 6,
    "n_layers": 4,
    "max_seq_len": 2048,
    "no_bias": True,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 40}
_QWEN_EXPERTS = {**_EXPERTS, "shared_expert_intermediate_size": 56}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_DELTA = {
    **_GROUPED,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 20,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
}
_LFM2 = {**_GROUPED, "layer_types": ["conv", "conv", "full_attention", "conv"]}
_GEMMA4 = {
    "model_type": "gemma4_text",
    **_WINDOWED,
    "head_dim": 16,
    "global_head_dim": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 6.0,
}
_MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,
    "logits_scaling": 0.75,
}
_GRANITE4 = {
    "model_type": "granitemoehybrid",
    **_GROUPED,
    **_MULTIPLIERS,
    "layer_types": ["mamba", "mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 56,
    "mamba_n_heads": 8,
    "mamba_d_head": 24,
    "mamba_d_state": 12,
}
_LATENT = {
    **_GROUPED,
    **_GROUPED_EXPERTS,
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "q_lora_rank": 44,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
_INDEXER = {"index_topk": 1024, "index_n_heads": 2, "index_head_dim": 16}

CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", **_GROUPED},
    "llama_mha": {"model_type": "llama", **_LLAMA, "intermediate_size": 136},
    "llama3": {
        "model_type": "llama",
        **_GROUPED,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {"model_type": "mistral", **_WINDOWED},
    "ministral": {
        "model_type": "ministral",
        **_WINDOWED,
        "head_dim": 16,
        "layer_types": ["full_attention", *["sliding_attention"] * 3],
    },
    "qwen2": {"model_type": "qwen2", **_GROUPED},
    "qwen3": {"model_type": "qwen3", **_GROUPED, "head_dim": 24},
    "gemma2": {
        "model_type": "gemma2",
        **_GEMMA,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 6.0,
    },
    "gemma3_text": {
        "model_type": "gemma3_text",
        **_GEMMA,
        "sliding_window_pattern": 3,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        "model_type": "phi3",
        **_WINDOWED,
        "partial_rotary_factor": 0.75,
        "pad_token_id": None,
    },
    "granite": {
        "model_type": "granite",
        **_GROUPED,
        **_MULTIPLIERS,
    },
    "smollm3": {
        "model_type": "smollm3",
        **_GROUPED,
        "no_rope_layer_interval": 3,
        "pad_token_id": None,
    },
    "olmo2": {"model_type": "olmo2", **_GROUPED},
    "olmo3": {
        "model_type": "olmo3",
        **_WINDOWED,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 256,
        },
    },
    "gpt2": {"model_type": "gpt2", **_GPT2},
    "gpt_bigcode": {"model_type": "gpt_bigcode", **_GPT2, "multi_query": True},
    "gptj": {"model_type": "gptj", **_GPT2, "rotary_dim": 8},
    "gpt_neox": {"model_type": "gpt_neox", **_LLAMA, "intermediate_size": 136, "rotary_pct": 0.25},
    "falcon": _FALCON,
    "falcon_40b": {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_rw": {
        **_FALCON,
        "alibi": True,
        "bias": True,
        "multi_query": False,
        "parallel_attn": False,
    },
    "bloom": {"model_type": "bloom", "hidden_size": 96, "n_head": 6, "n_layer": 4},
    "mpt": {**_MPT, "attn_config": {"alibi": True}},
    "mpt_clipped": {**_MPT, "attn_config": {"alibi": True, "clip_qkv": 1.5}},
    "granitemoe": {
        "model_type": "granitemoe",
        **_GROUPED,
        **_LOCAL_EXPERTS,
        **_MULTIPLIERS,
    },
    "qwen2_moe": {"model_type": "qwen2_moe", **_GROUPED, **_QWEN_EXPERTS, "mlp_only_layers": [0]},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **_GROUPED,
        **_EXPERTS,
        "head_dim": 24,
        "norm_topk_prob": True,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        **_WINDOWED,
        **_LOCAL_EXPERTS,
        "head_dim": 24,
        "swiglu_limit": 1.5,
    },
    "qwen3_5": {"model_type": "qwen3_5_text", **_DELTA},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **_DELTA, **_QWEN_EXPERTS},
    "qwen3_next": {"model_type": "qwen3_next", **_DELTA, **_QWEN_EXPERTS},
    "lfm2": {"model_type": "lfm2", **_LFM2, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"model_type": "lfm2_moe", **_LFM2, **_EXPERTS, "num_dense_layers": 1},
    "nemotron_h": {
        "model_type": "nemotron_h",
        **_GROUPED,
        **_GROUPED_EXPERTS,
        "hybrid_override_pattern": "ME*-",
        "head_dim": 24,
        "mamba_num_heads": 6,
        "mamba_head_dim": 20,
        "n_groups": 2,
        "ssm_state_size": 12,
        "moe_shared_expert_intermediate_size": 56,
        "moe_latent_size": 48,
    },
    "gemma4": {
        **_GEMMA4,
        "hidden_size_per_layer_input": 20,
        "vocab_size_per_layer_input": 257,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_moe": {
        **_GEMMA4,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 40,
    },
    "deepseek_v3": {"model_type": "deepseek_v3", **_LATENT},
    "mixtral": {"model_type": "mixtral", **_GROUPED, **_LOCAL_EXPERTS},
    "olmoe": {
        "model_type": "olmoe",
        **_GROUPED,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 40,
        "clip_qkv": 1.5,
    },
    "glm4_moe": {
        "model_type": "glm4_moe",
        **_GROUPED,
        **_GROUPED_EXPERTS,
        "head_dim": 24,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 1,
    },
    "minimax_m2": {
        "model_type": "minimax_m2",
        **_GROUPED,
        **_LOCAL_EXPERTS,
        "head_dim": 24,
        "rotary_dim": 12,
    },
    "granitemoehybrid": {**_GRANITE4, **_LOCAL_EXPERTS},
    "granitemoehybrid_dense": {**_GRANITE4, "num_local_experts": 0, "num_experts_per_tok": 0},
    "deepseek_v2": {
        "model_type": "deepseek_v2",
        **_LATENT,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "n_shared_experts": 2,
        "rope_scaling": {
            "type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 256,
            "mscale": 0.707,
            "mscale_all_dim": 0.707,
        },
    },
    "glm4_moe_lite": {"model_type": "glm4_moe_lite", **_LATENT, "n_group": 1, "topk_group": 1},
    "deepseek_v32": {"model_type": "deepseek_v32", **_LATENT, **_INDEXER},
    "glm_moe_dsa": {
        "model_type": "glm_moe_dsa",
        **_LATENT,
        **_INDEXER,
        "n_group": 1,
        "topk_group": 1,
    },
    "ministral3": {
        "model_type": "ministral3",
        **_GROUPED,
        "head_dim": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 256.0,
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
}
ALIASES = {
    "llama_gqa": "llama",
    "gemma3": "gemma3_text",
    "phi_3": "phi3",
    "starcoder": "gpt_bigcode",
    "gpt_j": "gptj",
    "falcon_7b": "falcon",
    "granite4": "granitemoehybrid",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "gemma4_text": "gemma4",
    # These have the same text model.
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "mimo": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "mistral3": "ministral3",
}


def unread_tensors(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that llmlab skips, and that other engines need: an indexer's."""
    if "index_n_heads" not in config:
        return {}
    heads, width, d_model = config["index_n_heads"], config["index_head_dim"], config["hidden_size"]
    shapes = {
        "wq_b.weight": (heads * width, config["q_lora_rank"]),
        "wk.weight": (width, d_model),
        "k_norm.weight": (width,),
        "k_norm.bias": (width,),
        "weights_proj.weight": (heads, d_model),
    }
    return {
        f"model.layers.{block}.self_attn.indexer.{name}": shape
        for block in range(config["num_hidden_layers"])
        for name, shape in shapes.items()
    }
