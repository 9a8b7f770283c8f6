"""Writes a checkpoint as GGUF, with the changes that llama.cpp's converter makes.

The tensor names come from the gguf package's own map, and the file from its writer.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from llmlab.models.checkpoint.source import Source
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS

_ARCHITECTURES = {
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "gpt_bigcode": "starcoder",
    "gpt_neox": "gptneox",
}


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
        kind = gguf.GGMLQuantizationType[kind]
        for name, values in self.tensors.items():
            if where in name and isinstance(values, np.ndarray) and values.ndim == 2:
                raw = gguf.quantize(values, kind)
                self.tensors[name] = (raw, kind)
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


def checkpoint(parent, family="llama", **changes):
    """A folder, with widths that are whole blocks of 32."""
    folder, config = Path(tempfile.mkdtemp(dir=parent)), CONFIGS[family]
    wider = {"intermediate_size": 160} if "intermediate_size" in config else {}
    write_checkpoint(folder, config | wider | changes, 0)
    return folder


def convert(folder, *, vocabulary=True):
    source = Source("", folder)
    (spec, layout), config = source.describe(), source.config().values
    architecture = _ARCHITECTURES.get(spec.family, spec.family)
    attn = min((block.mixer for block in spec.blocks), key=lambda each: bool(each.window))
    member = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, spec.n_blocks)
    draft = Draft(architecture, {"tokenizer.ggml.model": "none"}, {})
    if vocabulary:
        draft.metadata = vocabulary_of((folder / "tokenizer.json").read_text())
    for name, tensor in load_file(folder / "model.safetensors").items():
        short = name.removeprefix("transformer.") if architecture == "bloom" else name
        new = names.get_name(short, try_suffixes=(".weight", ".bias"))
        if any(name.endswith(f".{buffer}") for buffer in layout.junk):
            continue
        tensor = tensor.float()
        if architecture == "llama" and ("attn_q" in new or "attn_k" in new):
            halves = tensor.unflatten(0, (-1, attn.d_head)).chunk(2, 1)
            tensor = torch.stack(halves, 2).reshape(tensor.shape)
        if architecture == "gpt2" and new.startswith("blk"):
            tensor = tensor.t()
        if "attn_qkv" in new:
            groups = tensor.unflatten(0, (layout.qkv_groups, -1))
            kv = attn.n_kv_heads * attn.d_head // layout.qkv_groups
            parts = groups.split([groups.shape[1] - 2 * kv, kv, kv], 1)
            tensor = torch.cat([part.flatten(0, 1) for part in parts])
        if "gemma" in architecture and "norm" in new:
            tensor = tensor + 1
        draft.tensors[new] = tensor.contiguous().numpy().copy()

    rms = "rms_" * (spec.norm.op == "rms_norm")
    draft.set(
        block_count=spec.n_blocks,
        context_length=config.get("max_position_embeddings", spec.context or spec.d_model),
        embedding_length=spec.d_model,
        feed_forward_length=4 * spec.d_model,  # as some converters do, whatever it is
        attention__head_count=attn.n_heads,
        attention__head_count_kv=attn.n_kv_heads if attn.n_kv_heads != attn.n_heads else None,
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
    return draft


def _add_rotary(draft, rotary, config):
    scaling = config.get("rope_scaling") or {}
    kind = scaling.get("rope_type")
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
