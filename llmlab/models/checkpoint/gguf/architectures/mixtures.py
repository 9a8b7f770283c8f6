"""The `config.json` of the mixtures of experts, and the router that a file's metadata describes."""

from dataclasses import replace

from llmlab.kernels.ops.top_k import Score
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.gguf.architectures import dense
from llmlab.models.checkpoint.gguf.architectures.stated import Stated, Values

_GATING = "expert_gating_func"
_SCORES: dict[int, Score] = {1: "softmax", 2: "sigmoid"}
ROUTER, SELECTION_BIAS = "ffn_gate_inp.weight", "exp_probs_b.bias"
SHARED = "ffn_down_shexp.weight"


def counts(file: Stated, key: str = "num_experts") -> Values:
    """Each family has its own `key` for the number of experts."""
    n_experts = file.options.size("expert_count")
    return {
        key: n_experts,
        "num_experts_per_tok": file.options.size("expert_used_count", most=n_experts),
    }


def expert_width(file: Stated) -> int:
    if file.has("ffn_down.0.weight"):  # the first files of Mixtral have a tensor for each expert
        return file.width("ffn_down.0.weight")
    return file.width("ffn_down_exps.weight", 3)


def local_experts(file: Stated) -> Values:
    """As the families spell them whose `intermediate_size` is an expert's."""
    return counts(file, "num_local_experts") | {"intermediate_size": expert_width(file)}


def score(file: Stated, default: Score) -> Score:
    file.options.only(_GATING, 0, *_SCORES)
    return _SCORES.get(file.options.size(_GATING, default=0, least=0), default)


def with_router(spec: Spec, file: Stated, default: Score) -> Spec:
    """For the architectures whose files state their score. A config.json could not."""
    stated, biased = score(file, default), file.has(SELECTION_BIAS)
    parts = [
        replace(part, router=replace(part.router, score=stated, selection_bias=biased))
        if (part := block.experts)
        else block.feed_forward
        for block in spec.blocks
    ]
    return spec.with_blocks(feed_forward=parts)


def deepseek_router(file: Stated) -> Values:
    groups = file.options.size("expert_group_count", default=1, least=0) or 1
    return counts(file, "n_routed_experts") | {
        "moe_intermediate_size": expert_width(file),
        "n_group": groups,
        "topk_group": file.options.size("expert_group_used_count", default=0, least=0) or groups,
        "norm_topk_prob": file.options.flag("expert_weights_norm", default=False),
        "routed_scaling_factor": file.options.number("expert_weights_scale", default=0) or 1.0,
    }


def deepseek_experts(file: Stated) -> Values:
    """They follow some dense blocks, and have a shared expert as wide as a few of them."""
    shared = file.width(SHARED) if file.has(SHARED) else 0
    return deepseek_router(file) | {
        "first_k_dense_replace": file.having(ROUTER).count(False),
        "n_shared_experts": shared // expert_width(file),
    }


def qwen_experts(file: Stated, *, shared: bool, renormalised: bool) -> Values:
    """Whether the weights are renormalised is not recorded."""
    return counts(file) | {
        "moe_intermediate_size": expert_width(file),
        "shared_expert_intermediate_size": file.width(SHARED) if shared else None,
        "norm_topk_prob": renormalised,
        "mlp_only_layers": [block for block, has in enumerate(file.having(ROUTER)) if not has],
    }


def llama(file: Stated) -> Values:
    """Mixtral's files have Llama's architecture."""
    if not file.options.values.get("expert_count"):
        return dense.llama(file)
    values = local_experts(file) | {"model_type": "mixtral", "sliding_window": None}
    return dense.llama(file) | values


def qwen2moe(file: Stated) -> Values:
    values = dense.llama(file) | qwen_experts(file, shared=True, renormalised=False)
    return values | {"model_type": "qwen2_moe", "qkv_bias": file.has("attn_q.bias")}


def qwen3moe(file: Stated) -> Values:
    values = dense.llama(file) | qwen_experts(file, shared=False, renormalised=True)
    return values | {"model_type": "qwen3_moe"}


def olmoe(file: Stated) -> Values:
    values = {"model_type": "olmoe", "intermediate_size": expert_width(file)}
    return dense.llama(file) | counts(file) | values


def gpt_oss(file: Stated) -> Values:
    values = dense.llama(file) | local_experts(file) | file.windows(file.window(128), 2)
    file.options.only("rope.freq_base_swa", values["rope_theta"])
    # With no scaling at all, the family would assume its published one.
    scaling = values["rope_scaling"] or {"rope_type": "default"}
    return values | {"model_type": "gpt_oss", "rope_scaling": scaling}


def glm4moe(file: Stated) -> Values:
    values = {"model_type": "glm4_moe", "use_qk_norm": file.has("attn_q_norm.weight")}
    return dense.llama(file) | deepseek_experts(file) | values


def minimax_m2(file: Stated) -> Values:
    return dense.llama(file) | local_experts(file) | {"model_type": "minimax_m2"}
