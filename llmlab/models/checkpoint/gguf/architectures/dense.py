"""The `config.json` of the families that have attention and one MLP in every block."""

from llmlab.models.architecture.families.common import SLIDING
from llmlab.models.checkpoint.gguf.architectures.stated import EPS, RMS_EPS, Stated, Values

_TRAINED = "original_max_position_embeddings"


def llama(file: Stated) -> Values:
    return file.rotary() | {
        "model_type": "llama",
        "num_key_value_heads": file.n_kv_heads,
        "intermediate_size": file.d_mlp,
        "rms_norm_eps": file.options.positive(RMS_EPS),
        "attention_bias": file.has("attn_q.bias"),
        "mlp_bias": file.has("ffn_down.bias"),
    }


def qwen2(file: Stated) -> Values:
    return llama(file) | {"model_type": "qwen2"}


def qwen3(file: Stated) -> Values:
    return llama(file) | {"model_type": "qwen3"}


def smollm3(file: Stated) -> Values:
    key = "attention.rope_pattern"
    rotates = list(map(int, file.by_block(key, default=1))) if key in file.options.values else None
    return llama(file) | {"model_type": "smollm3", "no_rope_layers": rotates}


def olmo2(file: Stated) -> Values:
    """OLMo 3 is told by its window."""
    if not (window := file.window(0)):
        return llama(file) | {"model_type": "olmo2"}
    values: Values = llama(file) | file.windows(window, 4) | {"model_type": "olmo3"}
    base = file.options.positive("rope.freq_base_swa", default=values["rope_theta"])
    if values["rope_scaling"]:
        values["rope_scaling"][_TRAINED] = values[_TRAINED]
    return values | {"rope_parameters": {SLIDING: {"rope_theta": base}}}


def mistral3(file: Stated) -> Values:
    values = llama(file)
    scaling = values["rope_scaling"] or {}
    if all_dim := file.options.number("rope.scaling.yarn_log_multiplier", default=0):
        scaling |= {"mscale": 1.0, "mscale_all_dim": all_dim}
    if not (beta := file.options.number("attention.temperature_scale", default=0)):
        return values
    scaling |= {"llama_4_scaling_beta": beta, _TRAINED: values[_TRAINED]}
    return values | {"model_type": "ministral3", "rope_scaling": scaling, "sliding_window": None}


def _gemma(file: Stated, *, window: int | None, period: int, blocks_at_27b: int) -> Values:
    # The scale is not recorded. Only the 27B models do not take it from the head's size.
    scalar = file.d_model // file.n_heads if file.n_blocks == blocks_at_27b else file.d_head
    return llama(file) | file.windows(window, period) | {"query_pre_attn_scalar": scalar}


def gemma2(file: Stated) -> Values:
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    return _gemma(file, window=file.window(4096), period=2, blocks_at_27b=46) | {
        "model_type": "gemma2",
        **{key: file.options.positive(key, default=cap) for key, cap in caps.items()},
    }


def gemma3(file: Stated) -> Values:
    return _gemma(file, window=file.window(0), period=6, blocks_at_27b=62) | {
        "model_type": "gemma3_text",
        "rope_local_base_freq": file.options.positive("rope.freq_base_swa", default=1e4),
        "final_logit_softcapping": file.options.number("final_logit_softcapping", default=0)
        or None,
    }


def phi3(file: Stated) -> Values:
    return llama(file) | {"model_type": "phi3", "sliding_window": file.window(0)}


def gpt2(file: Stated) -> Values:
    return {
        "model_type": "gpt2",
        "n_inner": file.d_mlp,
        "n_positions": file.shape("position_embd.weight")[0],
        "layer_norm_epsilon": file.options.positive(EPS),
    }


def starcoder(file: Stated) -> Values:
    file.options.only("attention.head_count_kv", 1)
    return gpt2(file) | {"model_type": "gpt_bigcode", "multi_query": True}


def gptneox(file: Stated) -> Values:
    return file.rotary() | {
        "model_type": "gpt_neox",
        "intermediate_size": file.d_mlp,
        "layer_norm_eps": file.options.positive(EPS),
        "use_parallel_residual": file.options.flag("use_parallel_residual", default=True),
        "attention_bias": file.has("attn_qkv.bias"),
    }


def bloom(file: Stated) -> Values:
    return {"model_type": "bloom", "layer_norm_epsilon": file.options.positive(EPS)}


def falcon(file: Stated) -> Values:
    return file.rotary() | {
        "model_type": "falcon",
        "new_decoder_architecture": True,  # with one KV head and one norm, that is the 7B's
        "num_kv_heads": file.n_kv_heads,
        "num_ln_in_parallel_attn": 2 if file.has("attn_norm_2.weight") else 1,
        "ffn_hidden_size": file.d_mlp,
        "layer_norm_epsilon": file.options.positive(EPS),
    }


def mpt(file: Stated) -> Values:
    bias_max = file.options.number("attention.max_alibi_bias", default=0)
    return {
        "model_type": "mpt",
        "max_seq_len": file.context,
        "layer_norm_epsilon": file.options.positive(EPS),
        "no_bias": not file.has("attn_qkv.bias"),
        "learned_pos_emb": "position_embd.weight" in file.tensors,
        "ffn_config": {"ffn_hidden_size": file.d_mlp},
        "attn_config": {
            "attn_type": "grouped_query_attention",
            "kv_n_heads": file.n_kv_heads,
            "alibi": bias_max > 0,
            "alibi_bias_max": bias_max,
            "clip_qkv": file.options.number("attention.clamp_kqv", default=0),
            "qk_ln": file.has("attn_q_norm.weight"),
        },
    }
