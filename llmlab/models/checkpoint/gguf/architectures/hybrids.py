"""The `config.json` of the families with recurrent blocks. The tensors show which those are."""

from llmlab.models.architecture.families.common import FULL, LINEAR
from llmlab.models.checkpoint.gguf.architectures import dense, mixtures
from llmlab.models.checkpoint.gguf.architectures.stated import EPS, RMS_EPS, Stated, Values

_RECURRENT = "ssm_conv1d.weight"


def qwen35(file: Stated) -> Values:
    n_heads, d_head = _heads(file)
    return dense.llama(file) | {
        "model_type": "qwen3_5_text",
        "layer_types": [LINEAR if has else FULL for has in file.having(_RECURRENT)],
        "linear_num_key_heads": file.options.size("ssm.group_count"),
        "linear_num_value_heads": n_heads,
        "linear_key_head_dim": file.options.size("ssm.state_size"),
        "linear_value_head_dim": d_head,
        "linear_conv_kernel_dim": file.options.size("ssm.conv_kernel"),
    }


def qwen35moe(file: Stated) -> Values:
    experts = mixtures.qwen_experts(file, shared=True, renormalised=True)
    return qwen35(file) | experts | {"model_type": "qwen3_5_moe_text"}


def qwen3next(file: Stated) -> Values:
    return qwen35moe(file) | {"model_type": "qwen3_next"}


def lfm2(file: Stated) -> Values:
    file.options.only("attention.sliding_window", 0)
    return dense.llama(file) | {
        "model_type": "lfm2",
        "norm_eps": file.options.positive(RMS_EPS),
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv" if has else FULL for has in file.having("shortconv.conv.weight")],
        "conv_L_cache": file.options.size("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
    }


def lfm2moe(file: Stated) -> Values:
    return {
        **lfm2(file),
        **mixtures.counts(file),
        "model_type": "lfm2_moe",
        "moe_intermediate_size": mixtures.expert_width(file),
        "num_dense_layers": file.having(mixtures.ROUTER).count(False),
    }


def nemotron_h(file: Stated) -> Values:
    marks = {"M": _RECURRENT, "E": mixtures.ROUTER, "-": "ffn_down.weight"}
    pattern = "".join(
        next((letter for letter, name in marks.items() if f"blk.{i}.{name}" in file.tensors), "*")
        for i in range(file.n_blocks)
    )
    n_heads, d_head = _heads(file)
    file.ignore("rope.dimension_count", "rope.freq_base")  # the model has no positions
    values = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "num_key_value_heads": file.n_kv_heads,
        "intermediate_size": file.d_mlp if "-" in pattern else 1,
        "layer_norm_epsilon": file.options.positive(RMS_EPS, default=0)
        or file.options.positive(EPS),
        "mamba_num_heads": n_heads,
        "mamba_head_dim": d_head,
        "n_groups": file.options.size("ssm.group_count"),
        "ssm_state_size": file.options.size("ssm.state_size"),
        "conv_kernel": file.options.size("ssm.conv_kernel"),
        "mlp_bias": file.has("ffn_down.bias"),
    }
    if "E" not in pattern:
        return values
    latent = "ffn_latent_up.weight"
    return {
        **values,
        **mixtures.deepseek_router(file),
        "moe_shared_expert_intermediate_size": file.width(mixtures.SHARED),
        "moe_latent_size": file.width(latent) if file.has(latent) else None,
    }


def granite(file: Stated) -> Values:
    """Granite 3 and 4. The converter names a model after what it has, and not after its family."""
    options, has_experts = file.options, file.has(mixtures.ROUTER)
    values = dense.llama(file) | {
        "model_type": "granitemoe" if has_experts else "granite",
        "embedding_multiplier": options.number("embedding_scale", default=0) or 1,
        "residual_multiplier": options.number("residual_scale", default=0) or 1,
        "attention_multiplier": options.number("attention.scale", default=0) or file.d_head**-0.5,
        "logits_scaling": options.number("logit_scale", default=0) or 1,
    }
    values |= mixtures.local_experts(file) if has_experts else {"num_local_experts": 0}
    rotates = options.flag("rope.scaling.finetuned", default=True)  # Granite's switch for rotary
    if rotates and not file.has(_RECURRENT) and not file.has(mixtures.SHARED):
        return values
    values |= {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if rotates else "nope",
        "layer_types": [LINEAR if has else FULL for has in file.having(_RECURRENT)],
        "shared_intermediate_size": file.width(mixtures.SHARED) if has_experts else file.d_mlp,
    }
    if "ssm.inner_size" not in options.values:
        return values
    n_heads, d_head = _heads(file)
    problem = "the embedding length must divide ssm.inner_size"
    return values | {
        "mamba_expand": options.quotient(n_heads * d_head, file.d_model, problem),
        "mamba_n_heads": n_heads,
        "mamba_d_head": d_head,
        "mamba_n_groups": options.size("ssm.group_count"),
        "mamba_d_state": options.size("ssm.state_size"),
        "mamba_d_conv": options.size("ssm.conv_kernel"),
    }


def _heads(file: Stated) -> tuple[int, int]:
    """The number and the size of a recurrent block's heads."""
    n_heads, width = (file.options.size(f"ssm.{key}") for key in ("time_step_rank", "inner_size"))
    return n_heads, file.options.quotient(width, n_heads, "the heads must divide ssm.inner_size")
