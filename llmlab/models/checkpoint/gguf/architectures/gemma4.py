"""The `config.json` of Gemma 4, whose blocks with a window have heads of another size."""

from llmlab.models.architecture.families.common import FULL, SLIDING
from llmlab.models.checkpoint.gguf.architectures import mixtures
from llmlab.models.checkpoint.gguf.architectures.stated import KV_HEADS, RMS_EPS, Stated, Values


def describe(file: Stated) -> Values:
    options = file.options
    values = file.windows(file.window(512), 6)
    full = [block for block, kind in enumerate(values["layer_types"]) if kind == FULL]
    if file.n_blocks - 1 not in full:
        problem = "gives the last block a window, which Gemma 4 does not have"
        raise options.error("attention.sliding_window_pattern", problem)
    kv_heads = file.by_block(KV_HEADS, default=file.n_heads)
    d_head = options.size("attention.key_length_swa")
    options.only("attention.value_length_swa", d_head)
    options.only("rope.dimension_count_swa", d_head)
    options.only("rope.dimension_count", file.d_head)
    options.only("rope.scaling.type", "none")
    last_mlp = file.shape(f"blk.{file.n_blocks - 1}.ffn_down.weight")[1]
    values |= {
        "model_type": "gemma4_text",
        "max_position_embeddings": file.context,
        "rms_norm_eps": options.positive(RMS_EPS),
        "head_dim": d_head,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(block): {
                "num_key_value_heads": heads,
                "head_dim": file.d_head if block in full else d_head,
            }
            for block, heads in enumerate(kv_heads)
        },
        "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in file.tensors,
        "attention_bias": file.has("attn_q.bias"),
        "num_kv_shared_layers": options.size("attention.shared_kv_layers", default=0, least=0),
        "intermediate_size": file.d_mlp,
        "use_double_wide_mlp": last_mlp != file.d_mlp,
        "hidden_size_per_layer_input": options.size(
            "embedding_length_per_layer_input", default=0, least=0
        ),
        "final_logit_softcapping": options.number("final_logit_softcapping", default=0) or None,
        # The pairs that stand still in the blocks without a window are in `rope_freqs`.
        "rope_parameters": {
            FULL: {"rope_theta": options.positive("rope.freq_base", default=1e4)},
            SLIDING: {"rope_theta": options.positive("rope.freq_base_swa", default=1e4)},
        },
    }
    if values["hidden_size_per_layer_input"]:
        values["vocab_size_per_layer_input"] = file.shape("per_layer_token_embd.weight")[0]
    if not file.has(mixtures.ROUTER):
        return values
    experts = {"enable_moe_block": True, "moe_intermediate_size": mixtures.expert_width(file)}
    return values | experts | mixtures.counts(file)
