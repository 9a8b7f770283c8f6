"""Recognises quantised checkpoints and adapters, so that they are refused by name."""

import warnings
from collections.abc import Collection, Mapping

from llmlab.errors import CheckpointError
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config

ADAPTER_CONFIG = "adapter_config.json"
_METHODS = {
    "gptq": "GPTQ",
    "awq": "AWQ",
    "fp8": "FP8",
    "fbgemm_fp8": "FP8",
    "exl2": "EXL2",
    "mxfp4": "MXFP4",
    "modelopt": "ModelOpt",
}
MODELOPT_CONFIG = "hf_quant_config.json"
_SIDE_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
_MARKS = {  # parts of tensor names that reveal a quantisation, the most specific first
    "g_idx": "GPTQ",
    "qweight": "AWQ or GPTQ",
    "SCB": "bitsandbytes",
    "absmax": "bitsandbytes",
    "quant_state": "bitsandbytes",
    "weight_scale_inv": "FP8",
    "down_proj_blocks": "MXFP4",
    "weight_scale_2": "NVFP4",
    "weight_packed": "compressed-tensors",
    "weight_scale": "FP8 or compressed-tensors",
    "q_weight": "EXL2",
    "biases": "MLX",
}
_WIDENED_BY = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}  # by quant_method
_ADAPTER_MARKS = frozenset({"lora_A", "lora_B", "lora_embedding_A", "base_layer", "ia3_l"})


def check_config(config: Config, name: str) -> None:
    for values in (config.values, config.values.get("text_config")):
        for key in ("quantization_config", "compression_config", "quantization"):
            options = values.get(key) if isinstance(values, Mapping) else None
            if not options or not isinstance(options, dict):
                continue
            families.family_of(config)  # without that, an unquantised copy would not help
            method = options.get("quant_method")
            if isinstance(method, str):
                kind = _METHODS.get(method.lower(), method[:40])
                raise _quantised(name, kind, f"{key} in its config says {method!r:.40}", method)
            if options.get("load_in_8bit") or options.get("load_in_4bit"):
                raise _quantised(name, "bitsandbytes", f"its config has {key}")
            kind = "MLX" if "quantization" in config.values else "an unnamed method"
            raise _quantised(name, kind, f"its config has {key}")


def check_side_files(listing: Collection[str], name: str) -> None:
    """Refuse a folder by its quantiser's config file, when no weights have the usual names."""
    for file, kind in _SIDE_FILES.items():
        if file in listing:
            raise _quantised(name, kind, f"it has {file}")


def warn_of_modelopt(name: str) -> None:
    """For a caller that reads no tensors. ModelOpt may leave a model's config as it was."""
    warnings.warn(
        f"{name} has {MODELOPT_CONFIG}, so its weights are probably quantised, and llmlab.load "
        "will refuse them. This result is for the same model, unquantised.",
        stacklevel=4,
    )


def check_tensors(stored_as: Mapping[str, str], name: str) -> None:
    """`stored_as` gives each tensor's type, or `""` where only its name is known."""
    by_part = {part: tensor for tensor in reversed(list(stored_as)) for part in tensor.split(".")}
    if "weight_scale_2" not in by_part:  # NVFP4's scales are FP8
        for tensor, code in stored_as.items():
            if code.startswith(("F8", "float8")):
                raise _quantised(name, "FP8", f"{tensor} is {code}")
    for mark, kind in _MARKS.items():
        if mark in by_part:
            raise _quantised(name, kind, f"it has the tensor {by_part[mark]}")
    for mark in sorted(_ADAPTER_MARKS & by_part.keys()):
        raise adapter(f"{name}, with the tensor {by_part[mark]},")


def adapter(name: str, base: object = None) -> CheckpointError:
    model = f"its base model, {base[:200]}," if base and isinstance(base, str) else "its base model"
    return CheckpointError(
        f"{name} is a PEFT adapter, such as LoRA, and not a whole model. Merge it into {model} "
        "with peft's merge_and_unload(), then load what save_pretrained writes. To judge it as "
        "peft runs it, use llmlab.verify(module, checkpoint, prompt)."
    )


def _quantised(name: str, kind: str, evidence: str, method: str = "") -> CheckpointError:
    way_out = "Load an unquantised version or a GGUF file."
    if method in _WIDENED_BY:  # some models, such as gpt-oss and DeepSeek, were published only so
        way_out += (
            " If none was published, make one: load this in transformers with "
            f"quantization_config={_WIDENED_BY[method]}(dequantize=True), and call save_pretrained."
        )
    return CheckpointError(
        f"{name} is quantised with {kind} ({evidence}), which llmlab does not read. {way_out} To "
        "judge this one, load it in transformers: llmlab.verify(module, unquantised, prompt) "
        "compares it with such a version, and llmlab.watch(module) finds a NaN without one."
    )
