"""Each family translates its `config.json` into a `Spec` and names its tensors in a `Layout`."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import (
    bloom,
    cohere2,
    common,
    deepseek,
    falcon,
    gemma2,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    gpt2,
    gpt_bigcode,
    gpt_neox,
    gpt_oss,
    gptj,
    granite,
    granite4,
    granitemoe,
    lfm2,
    llama,
    minimax_m2,
    mistral,
    mistral4,
    mixtral,
    mpt,
    nemotron_h,
    olmo2,
    olmoe,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_vl,
    qwen_moe,
    smollm3,
)
from llmlab.models.architecture.families.multimodal import Describe, Multimodal
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec

_LLAVA, _QWEN = ("vision_tower", "multi_modal_projector"), ("visual",)
_GEMMA4 = ("vision_tower", "audio_tower", "embed_vision", "embed_audio")
_MISTRALS = {
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "ministral3": mistral.describe_ministral3,
    "mistral4": mistral4.describe,
}
_KIMIS = dict.fromkeys(("deepseek_v3", "kimi_k2"), deepseek.describe)

FAMILIES: dict[str, Describe] = {
    "llama": llama.describe,
    **_MISTRALS,
    "mistral3": Multimodal(_MISTRALS, _LLAVA, llava_names=True),
    "qwen2": qwen2.describe,
    "mimo": qwen2.describe_mimo,
    "qwen3": qwen3.describe,
    "gemma2": gemma2.describe,
    "gemma3_text": gemma3.describe,
    "gemma3": Multimodal({"gemma3_text": gemma3.describe_nested}, _LLAVA, llava_names=True),
    "phi3": phi3.describe,
    "granite": granite.describe,
    "smollm3": smollm3.describe,
    "olmo2": olmo2.describe,
    "olmo3": olmo2.describe_olmo3,
    "glm4": glm4.describe,
    "cohere2": cohere2.describe,
    "granitemoe": granitemoe.describe,
    "granitemoehybrid": granite4.describe,
    "mixtral": mixtral.describe,
    "olmoe": olmoe.describe,
    "minimax_m2": minimax_m2.describe,
    "gpt_oss": gpt_oss.describe,
    "qwen2_moe": qwen_moe.describe_qwen2,
    "qwen3_moe": qwen_moe.describe_qwen3,
    "qwen3_vl": Multimodal({"qwen3_vl_text": qwen3_vl.describe}, _QWEN),
    "qwen3_vl_moe": Multimodal({"qwen3_vl_moe_text": qwen3_vl.describe_moe}, _QWEN),
    "qwen3_next": qwen3_5.describe_next,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5": Multimodal({"qwen3_5_text": qwen3_5.describe}, _QWEN),
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_5_moe": Multimodal({"qwen3_5_moe_text": qwen3_5.describe_moe}, _QWEN),
    "lfm2": lfm2.describe,
    "lfm2_moe": lfm2.describe_moe,
    "nemotron_h": nemotron_h.describe,
    "gemma4_text": gemma4.describe,
    "gemma4": Multimodal({"gemma4_text": gemma4.describe}, _GEMMA4),
    "gemma4_unified_text": gemma4.describe_unified,
    "gemma4_unified": Multimodal(
        {"gemma4_unified_text": gemma4.describe_unified},
        ("embed_vision", "embed_audio", "vision_embedder"),
    ),
    "deepseek_v2": deepseek.describe_v2,
    **_KIMIS,
    "kimi_k25": Multimodal(_KIMIS, ("vision_tower", "mm_projector"), llava_names=True),
    "deepseek_v32": deepseek.describe_sparse,
    "glm4_moe": glm4_moe.describe,
    "glm4_moe_lite": glm4_moe.describe_lite,
    "glm_moe_dsa": glm4_moe.describe_sparse,
    "gpt2": gpt2.describe,
    "gpt_bigcode": gpt_bigcode.describe,
    "gptj": gptj.describe,
    "gpt_neox": gpt_neox.describe,
    "falcon": falcon.describe,
    "RefinedWeb": falcon.describe_legacy_40b,
    "RefinedWebModel": falcon.describe_legacy_7b,
    "bloom": bloom.describe,
    "mpt": mpt.describe,
}
# These were published with their code, and that code is what their files here follow.
_PUBLISHED_WITH_CODE = ("phi3", "falcon", "RefinedWeb", "RefinedWebModel", "mpt")
# So were these. Other models borrow their model_type, so the class must be the makers' own.
_MAKERS_CODE = {
    "deepseek_v2": "modeling_deepseek.DeepseekV2",
    "deepseek_v3": "modeling_deepseek.DeepseekV3",
    "kimi_k2": "modeling_deepseek.DeepseekV3",
    "kimi_k25": "modeling_kimi_k25.KimiK25",
    "mimo": "modeling_mimo.MiMo",
    "minimax_m2": "modeling_minimax_m2.MiniMaxM2",
    "nemotron_h": "modeling_nemotron_h.NemotronH",
}
_SEVERAL_STREAMS = ("deepseek_v4", "qwen4", "glm5_next")  # how their model_types start


def family_of(config: Config) -> Describe:
    model_type = config.values.get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    if str(model_type).startswith(_SEVERAL_STREAMS) or "hc_mult" in config.values:
        raise config.error(
            "model_type",
            "is not implemented: this model has several residual streams, and llmlab's decoder "
            f"has one. Load it yourself: {common.OTHER_TOOLS}",
        )
    raise config.error(
        "model_type",
        f"is not implemented. llmlab has: {', '.join(sorted(FAMILIES))}. It never runs a "
        f"checkpoint's own code. Load any other model yourself: {common.OTHER_TOOLS}",
    )


def describe(config: Config) -> tuple[Spec, Layout]:
    family = family_of(config)
    common.check_is_causal_decoder(config)
    spec, layout = family(config)
    for attention in spec.attentions:
        problem = "the KV heads must divide the attention heads"
        config.quotient(attention.n_heads, attention.n_kv_heads, problem)
    return replace(spec, config=config.values), layout


def foreign_code(config: Config) -> str | None:
    """The class that a checkpoint wants to be run by, if that may differ from its family's."""
    classes, model_type = config.values.get("auto_map"), str(config.values.get("model_type"))
    if not isinstance(classes, dict) or model_type in _PUBLISHED_WITH_CODE:
        return None
    named = classes.get("AutoModelForCausalLM") or classes.get("AutoModel")
    endings = ("Model", "ForCausalLM", "ForConditionalGeneration")
    own = [_MAKERS_CODE[model_type] + end for end in endings] if model_type in _MAKERS_CODE else []
    return str(named) if named and str(named).rpartition("--")[2] not in own else None
