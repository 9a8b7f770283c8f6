"""Writes a checkpoint as GGUF, with the changes that llama.cpp's converter makes.

The tensor names come from the gguf package's own map, and the file from its writer.
"""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

from llmlab.models.checkpoint.source import Source
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.gguf.converting_parts import add_parts
from tests.models.checkpoint.gguf.converting_tensors import converted

_ARCHITECTURES = {
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "gpt_bigcode": "starcoder",
    "gpt_neox": "gptneox",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "lfm2_moe": "lfm2moe",
    "granitemoehybrid": "granitehybrid",
    "gemma4_text": "gemma4",
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), "deepseek2"),
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
}
# Routers, convolutions and the like stay in float32, whatever the file's type.
_KEPT = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv|ssm_(a|d|norm)\b|indexer\.proj|\.bias")


@dataclass
class Draft:
    architecture: str
    metadata: dict
    tensors: dict  # arrays, or pairs of bytes and their type

    def set(self, **options):
        """Under the architecture's name, with `__` for a dot. `None` removes a key."""
        for key, value in options.items():
            self.metadata[f"{self.architecture}.{key.replace('__', '.')}"] = value
        return self

    def quantise(self, kind, where=""):
        for name, values in self.tensors.items():
            if where in name and isinstance(values, np.ndarray):
                self.tensors[name] = _quantised(name, values, kind)
        return self

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
            elif type(value) is int and 0 <= value < 2**32:
                writer.add_uint32(key, value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            values, kind = values if isinstance(values, tuple) else (values, None)
            writer.add_tensor(name, values, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _quantised(name, values, kind):
    if values.ndim < 2 or _KEPT.search(name):
        return values
    kind = gguf.GGMLQuantizationType[kind]
    return gguf.quantize(values, kind), kind


def checkpoint(parent, family="llama", **changes):
    """A folder, with widths that are whole blocks of 32."""
    folder, config = Path(tempfile.mkdtemp(dir=parent)), CONFIGS[family]
    wider = {"intermediate_size": 160} if "intermediate_size" in config else {}
    write_checkpoint(folder, config | wider | changes, 0)
    return folder


def convert(folder, *, vocabulary=True, kind=None):
    """With a `kind`, such as "F16", each matrix is quantised at once, which saves memory."""
    source = Source("", folder)
    (spec, layout), config = source.describe(), source.config().values
    architecture = _ARCHITECTURES.get(spec.family, spec.family)
    if architecture == "nemotron_h" and any(block.experts for block in spec.blocks):
        architecture = "nemotron_h_moe"
    attn = min(spec.attentions, key=lambda each: bool(each.window), default=spec.blocks[0].mixer)
    n_kv_heads = getattr(attn, "n_kv_heads", 1)
    draft = Draft(architecture, {"tokenizer.ggml.model": "none"}, {})
    if vocabulary:
        draft.metadata = vocabulary_of((folder / "tokenizer.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in converted(tensors, architecture, spec, layout):
        values = tensor.contiguous().numpy().copy()
        draft.tensors[name] = _quantised(name, values, kind) if kind else values

    rms = "rms_" * (spec.norm.op == "rms_norm")
    draft.set(
        block_count=spec.n_blocks,
        context_length=config.get("max_position_embeddings", spec.context or spec.d_model),
        embedding_length=spec.d_model,
        feed_forward_length=4 * spec.d_model,  # as some converters do, whatever it is
        attention__head_count=attn.n_heads,
        attention__head_count_kv=n_kv_heads if n_kv_heads != attn.n_heads else None,
        attention__key_length=config.get("head_dim"),
        attention__value_length=config.get("head_dim"),
        attn_logit_softcapping=config.get("attn_logit_softcapping"),
        final_logit_softcapping=config.get("final_logit_softcapping"),
        use_parallel_residual=spec.blocks[0].parallel if architecture == "gptneox" else None,
        **{f"attention__layer_norm_{rms}epsilon": spec.norm.eps},
    )
    if architecture in ("gemma2", "gemma3", "phi3"):
        draft.set(attention__sliding_window=config["sliding_window"] or 0)
    if architecture == "mpt":
        bias_max = attn.alibi.bias_max if attn.alibi else 0.0
        draft.set(attention__max_alibi_bias=bias_max, attention__clamp_kqv=attn.clip_qkv)
    if attn.rotary:
        _add_rotary(draft, attn.rotary, config)
    add_parts(draft, spec, config)
    return draft


def _add_rotary(draft, rotary, config):
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if draft.architecture == "gpt-oss" and not scaling:  # the family's default
        scaling = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        draft.set(rope__scaling__yarn_truncate=False)
    kind = scaling.get("rope_type") or scaling.get("type")
    draft.set(rope__dimension_count=rotary.dims, rope__freq_base=rotary.base)
    draft.set(rope__freq_base_swa=config.get("rope_local_base_freq"))
    if kind in ("linear", "yarn"):
        draft.set(
            rope__scaling__type=kind,
            rope__scaling__factor=scaling["factor"],
            rope__scaling__original_context_length=scaling.get("original_max_position_embeddings"),
            rope__scaling__yarn_beta_fast=scaling.get("beta_fast"),
        )
    elif kind == "llama3":
        draft.tensors["rope_freqs.weight"] = np.float32(rotary.divisors)
    elif kind == "longrope":
        draft.set(
            rope__scaling__attn_factor=rotary.amplitude,
            rope__scaling__original_context_length=rotary.threshold,
        )
        for length in ("short", "long"):
            draft.tensors[f"rope_factors_{length}.weight"] = np.float32(scaling[f"{length}_factor"])


def vocabulary_of(tokenizer_json, pre="gpt-2"):
    rules = json.loads(tokenizer_json)
    kinds = {token["content"]: 3 if token["special"] else 4 for token in rules["added_tokens"]}
    ids = rules["model"]["vocab"] | {t["content"]: t["id"] for t in rules["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kinds.get(token, 1) for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in rules["model"]["merges"]] or None,
        "tokenizer.ggml.bos_token_id": ids["<|endoftext|>"],
        "tokenizer.ggml.eos_token_id": ids["<|endoftext|>"],
    }
