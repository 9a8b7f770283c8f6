"""Refuses by name the adapters and the quantisations that llmlab does not read."""

from collections.abc import Mapping

from llmlab.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
_UNREAD_MARKS = {  # parts of tensor names that reveal a quantisation which llmlab does not read
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "biases": "MLX",
    "W_q": "HQQ",
    "workspace": "Marlin's order",
    "bitmask": "compressed-tensors' sparsity",
    "pre_quant_scale": "scales that smooth the activations",
}
_MARKS = {  # and one that it reads if the config gives its options, the most specific first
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
}
_ADAPTER_MARKS = frozenset({"lora_A", "lora_B", "lora_embedding_A", "base_layer", "ia3_l"})


def check_tensors(stored_as: Mapping[str, str], name: str, *, stated: bool) -> None:
    """`stored_as` gives each tensor's type, or `""` where only its name is known.

    `stated` is whether the configs say how the checkpoint is quantised.
    """
    by_part = {part: tensor for tensor in reversed(list(stored_as)) for part in tensor.split(".")}
    for mark, kind in _UNREAD_MARKS.items():
        if mark in by_part:
            raise quantised(name, kind, f"it has the tensor {by_part[mark]}")
    for tensor, code in stored_as.items():
        if code.startswith(("F8", "float8")):
            if code.upper().endswith(("E5M2", "FNUZ")):
                raise quantised(name, f"FP8 as {code}", f"that is the type of {tensor}")
            if not stated and "weight_scale_2" not in by_part:  # NVFP4's scales are FP8
                raise _unstated(name, "FP8", f"{tensor} is {code}")
    for mark, kind in _MARKS.items():
        if mark in by_part and not stated:
            raise _unstated(name, kind, f"it has the tensor {by_part[mark]}")
    for mark in sorted(_ADAPTER_MARKS & by_part.keys()):
        raise adapter(f"{name}, with the tensor {by_part[mark]},")


def adapter(name: str, base: object = None) -> CheckpointError:
    model = f"its base model, {base[:200]}," if base and isinstance(base, str) else "its base model"
    return CheckpointError(
        f"{name} is a PEFT adapter, such as LoRA, and not a whole model. Merge it into {model} "
        "with peft's merge_and_unload(), then load what save_pretrained writes. To judge it as "
        "peft runs it, use llmlab.verify(module, checkpoint, prompt)."
    )


def quantised(name: str, kind: str, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is quantised with {kind} ({evidence}), which llmlab does not read. Load the "
        "unquantised model, or a version in GGUF, FP8, NVFP4, MXFP4, GPTQ, AWQ or bitsandbytes. If "
        "transformers loads this one, llmlab.verify(module, unquantised, prompt) compares it with "
        "the unquantised model, and llmlab.watch(module) finds a NaN without one."
    )


def _unstated(name: str, kind: str, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is quantised with {kind} ({evidence}), but its config does not say how. Restore "
        "quantization_config in config.json, or the hf_quant_config.json that came with it."
    )
