"""The `config.json` of DeepSeek V2 and the families that took over its latent attention."""

from llmlab.kernels.ops.top_k import Score
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.gguf.architectures import mixtures
from llmlab.models.checkpoint.gguf.architectures.stated import RMS_EPS, Stated, Values

_GLM_FLASH = {(47, 154_880), (48, 154_880)}  # its blocks and vocabulary
_SPARSE = {"deepseek32": "deepseek_v32", "glm-dsa": "glm_moe_dsa"}


def describe(file: Stated) -> Values:
    options = file.options
    rotated, rank = options.size("rope.dimension_count"), options.size("attention.kv_lora_rank")
    # Files whose `kv_b` is split in two give the size of the cached latent as that of a head.
    suffix = "_mla" * ("attention.key_length_mla" in options.values)
    if suffix:
        options.only("attention.key_length", rank + rotated)
        options.only("attention.value_length", rank)
    d_key = options.size(f"attention.key_length{suffix}", least=rotated + 1)
    values: Values = file.rotary(rotated) | {
        "head_dim": rotated,
        "num_key_value_heads": file.n_heads,
        "intermediate_size": file.d_mlp,
        "rms_norm_eps": options.positive(RMS_EPS),
        "q_lora_rank": options.size("attention.q_lora_rank", default=0, least=0) or None,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": d_key - rotated,
        "v_head_dim": options.size(f"attention.value_length{suffix}"),
    }
    # The converter stores a tenth of `mscale_all_dim`. Published models have `mscale` equal to it.
    all_dim = round(10 * options.number("rope.scaling.yarn_log_multiplier", default=0), 6)
    if all_dim and values["rope_scaling"]:
        values["rope_scaling"] |= {"mscale": all_dim, "mscale_all_dim": all_dim}
    return values | mixtures.deepseek_experts(file) | _family(file)


def with_router(spec: Spec, file: Stated) -> Spec:
    return mixtures.with_router(spec, file, _usual_score(file))


def _family(file: Stated) -> Values:
    if file.architecture in _SPARSE:
        return {
            "model_type": _SPARSE[file.architecture],
            "index_topk": file.options.size("attention.indexer.top_k"),
        }
    # V2 has no selection bias, and transformers never renormalises its weights.
    is_v3 = file.has(mixtures.SELECTION_BIAS) or file.options.values.get("expert_weights_norm")
    if is_v3:
        return {"model_type": "deepseek_v3"}
    return {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}


def _usual_score(file: Stated) -> Score:
    """What llama.cpp takes for a file that states none. It knows GLM-4.7-Flash by its sizes."""
    is_flash = (file.n_blocks, file.shape("token_embd.weight")[0]) in _GLM_FLASH
    return "sigmoid" if is_flash or file.architecture in _SPARSE else "softmax"
