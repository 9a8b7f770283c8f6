"""Configs of mixtures and hybrids, for transformers to build. No two of their sizes are equal."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
BASE = {
    "vocab_size": 101,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "hidden_size": 60,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "intermediate_size": 77,
}
WIDE = {**BASE, "head_dim": 16}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
SCALED = {"max_position_embeddings": 128, "rope_scaling": YARN}
LOCAL = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 22}
QWEN = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
SHARED = {**QWEN, "shared_expert_intermediate_size": 34}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
GROUPS = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7}
MULTIPLIERS = {
    "embedding_multiplier": 3.3,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.4,
    "logits_scaling": 6.0,
}
DELTA = {
    **WIDE,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "full_attention_interval": 2,
}
LFM2 = {**BASE, "layer_types": ["conv", FULL, "conv"]}
NEMOTRON = {
    **WIDE,
    "mamba_num_heads": 6,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 10,
    "chunk_size": 16,
}
NEMOTRON_MOE = {**NEMOTRON, **ROUTED, "moe_shared_expert_intermediate_size": 34}
GRANITE4 = {
    **BASE,
    **MULTIPLIERS,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 34,
    "mamba_n_heads": 6,
    "mamba_d_state": 10,
    "mamba_chunk_size": 16,
}
GEMMA4 = {
    **WIDE,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "layer_types": [SLIDING, SLIDING, FULL],
}
PER_LAYER = {"hidden_size_per_layer_input": 14, "vocab_size_per_layer_input": 105}
SHARED_KV = {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LATENT = {
    **BASE,
    **ROUTED,
    "num_key_value_heads": 6,
    "q_lora_rank": 26,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "rms_norm_eps": 0.01,  # which the two norms within attention ignore
}
DEEPSEEK = {**LATENT, **GROUPS, "first_k_dense_replace": 1}
MSCALE = {**SCALED, "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}}
INDEXER = {"index_topk": 80, "index_n_heads": 4, "index_head_dim": 16}
MINISTRAL3 = {
    **WIDE,
    "max_position_embeddings": 128,
    "rope_parameters": {**YARN, "rope_theta": 50.0, "llama_4_scaling_beta": 0.3},
}

GROWING = {**YARN, "original_max_position_embeddings": 80, "llama_4_scaling_beta": 0.3}

CASES = {
    "mixtral": ("mixtral", {**BASE, **LOCAL}),
    "mixtral-options": ("mixtral", {**WIDE, **LOCAL, "sliding_window": 5, "hidden_act": "gelu"}),
    "olmoe": ("olmoe", {**BASE, "num_experts": 7, "num_experts_per_tok": 1}),
    "olmoe-options": (
        "olmoe",
        {**BASE, **QWEN, "clip_qkv": 0.8, "norm_topk_prob": True, "attention_bias": True},
    ),
    "granitemoe": ("granitemoe", {**BASE, **LOCAL, **MULTIPLIERS, "tie_word_embeddings": True}),
    "granitemoe-all-chosen": (
        "granitemoe",
        {**BASE, **LOCAL, "num_experts_per_tok": 7, "attention_bias": True},
    ),
    "qwen2_moe": ("qwen2_moe", {**BASE, **SHARED}),
    "qwen2_moe-options": (
        "qwen2_moe",
        {**BASE, **SHARED, "norm_topk_prob": True, "qkv_bias": False, "decoder_sparse_step": 2}
        | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    ),
    "qwen3_moe": ("qwen3_moe", {**WIDE, **QWEN, "norm_topk_prob": True}),
    "qwen3_moe-options": (
        "qwen3_moe",
        {**BASE, **QWEN, **SCALED, "mlp_only_layers": [1], "attention_bias": True}
        | {"use_sliding_window": True, "sliding_window": 5},
    ),
    "glm4_moe": ("glm4_moe", {**WIDE, **ROUTED}),
    "glm4_moe-options": (
        "glm4_moe",
        {**WIDE, **ROUTED, **GROUPS, "use_qk_norm": True, "attention_bias": True}
        | {"n_shared_experts": 2, "norm_topk_prob": False, "first_k_dense_replace": 0},
    ),
    "minimax_m2": ("minimax_m2", {**WIDE, **LOCAL, "rotary_dim": 6}),
    "minimax_m2-whole-rotary": ("minimax_m2", {**WIDE, **LOCAL}),
    "gpt_oss": ("gpt_oss", {**WIDE, **LOCAL, "sliding_window": 5}),
    "gpt_oss-options": (
        "gpt_oss",
        {**WIDE, **LOCAL, **SCALED, "sliding_window": 5, "layer_types": [FULL, SLIDING, FULL]}
        | {"swiglu_limit": 0.9, "swiglu_alpha": 1.2, "attention_bias": False},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_5-options": (
        "qwen3_5_text",
        {**DELTA, **SCALED, "layer_types": [FULL, LINEAR, LINEAR], "linear_conv_kernel_dim": 3}
        | {"linear_num_key_heads": 6, "attention_bias": True, "partial_rotary_factor": 0.5}
        | {"tie_word_embeddings": True, "rms_norm_eps": 0.01},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**DELTA, **SHARED}),
    "qwen3_next": ("qwen3_next", {**DELTA, **SHARED}),
    "qwen3_next-options": (
        "qwen3_next",
        {**DELTA, **SHARED, "norm_topk_prob": False, "mlp_only_layers": [2]},
    ),
    "lfm2": ("lfm2", {**LFM2, "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3}),
    "lfm2-options": (
        "lfm2",
        {**BASE, "full_attn_idxs": [0], "conv_bias": True, "conv_L_cache": 5, "norm_eps": 0.01}
        | {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": False},
    ),
    "lfm2_moe": ("lfm2_moe", {**LFM2, **QWEN, "num_dense_layers": 1}),
    "lfm2_moe-options": (
        "lfm2_moe",
        {**LFM2, **QWEN, "use_expert_bias": False, "norm_topk_prob": False}
        | {"routed_scaling_factor": 1.7},
    ),
    "nemotron_h": ("nemotron_h", {**NEMOTRON, "hybrid_override_pattern": "M-*M"}),
    "nemotron_h-experts": ("nemotron_h", {**NEMOTRON_MOE, "hybrid_override_pattern": "ME*E"}),
    "nemotron_h-options": (
        "nemotron_h",
        {**NEMOTRON_MOE, **GROUPS, "hybrid_override_pattern": "EM*-", "moe_latent_size": 26}
        | {"use_bias": True, "use_conv_bias": False, "mlp_bias": True, "conv_kernel": 3}
        | {"time_step_limit": [0.1, 0.4], "mlp_hidden_act": "silu", "norm_topk_prob": False},
    ),
    "granite4": ("granitemoehybrid", {**GRANITE4, **LOCAL}),
    "granite4-dense": (
        "granitemoehybrid",
        {**GRANITE4, "num_local_experts": 0, "position_embedding_type": "rope"}
        | {"mamba_n_groups": 3, "mamba_proj_bias": True, "mamba_conv_bias": False}
        | {"mamba_expand": 1, "mamba_d_conv": 2, "attention_bias": True},
    ),
    "gemma4": (
        "gemma4_text",
        {**GEMMA4, **PER_LAYER, **SHARED_KV, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    ),
    "gemma4-experts": (
        "gemma4_text",
        {**GEMMA4, **KEYS_AS_VALUES, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 22},
    ),
    "gemma4-options": (
        "gemma4_text",
        {**GEMMA4, **PER_LAYER, **SHARED_KV, **KEYS_AS_VALUES, "num_kv_shared_layers": 3}
        | {"attention_bias": True, "tie_word_embeddings": False}
        | {
            "rope_parameters": {
                SLIDING: {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0},
                FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5}
                | {"factor": 3.0, "rope_theta": 50.0},
            }
        },
    ),
    "gemma4_unified": ("gemma4_unified_text", {**GEMMA4, **KEYS_AS_VALUES}),
    "deepseek_v2": ("deepseek_v2", {**LATENT, "q_lora_rank": None}),
    "deepseek_v2-groups": (
        "deepseek_v2",
        {**DEEPSEEK, **MSCALE, "topk_method": "group_limited_greedy", "attention_bias": True},
    ),
    "deepseek_v3": ("deepseek_v3", {**DEEPSEEK, **MSCALE}),
    "deepseek_v3-options": (
        "deepseek_v3",
        {**DEEPSEEK, **SCALED, "q_lora_rank": None, "rope_interleave": False}
        | {"n_shared_experts": 2, "norm_topk_prob": False, "attention_bias": True},
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        {**LATENT, "mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
    "deepseek_v32": ("deepseek_v32", {**DEEPSEEK, **MSCALE, **INDEXER}),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        {**LATENT, **INDEXER, "first_k_dense_replace": 1, "index_topk_pattern": "FSF"},
    ),
    "mistral4": ("mistral4", {**LATENT, "qk_nope_head_dim": 24}),
    "mistral4-options": (
        "mistral4",
        {**DEEPSEEK, "qk_nope_head_dim": 24, "norm_topk_prob": False, "rope_parameters": GROWING},
    ),
    "ministral3": ("ministral3", MINISTRAL3),
    "ministral3-window": ("ministral3", {**WIDE, "sliding_window": 5}),
}
