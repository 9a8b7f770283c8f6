"""Small random checkpoints in each family's published layout."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

from llmlab.errors import one_of, unknown, whole_number
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import NORMS, parameters
from llmlab.models.load import load
from llmlab.models.model import Model, internals_of

_EOS = 256  # after the 256 bytes
_SHARED = {"vocab_size": _EOS + 1, "bos_token_id": _EOS, "eos_token_id": _EOS, "dtype": "float32"}
_LLAMA = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_hidden_layers": 4,
    "max_position_embeddings": 2048,
}
_GPT2 = {"n_embd": 96, "n_head": 6, "n_layer": 4, "n_positions": 2048}
_GROUPED = {**_LLAMA, "intermediate_size": 136, "num_key_value_heads": 2}
# Windows, caps and scaling are small enough to matter in a short prompt.
_WINDOWED = {**_GROUPED, "sliding_window": 6}
_GEMMA = {**_WINDOWED, "head_dim": 24, "query_pre_attn_scalar": 20}
_FALCON = {"model_type": "falcon", **_LLAMA}
_MPT = {
    "model_type": "mpt",
    "d_model": 96,
    "n_heads": 6,
    "n_layers": 4,
    "max_seq_len": 2048,
    "no_bias": True,
}

CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", **_GROUPED},
    "llama_mha": {"model_type": "llama", **_LLAMA, "intermediate_size": 136},
    "llama3": {
        "model_type": "llama",
        **_GROUPED,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {"model_type": "mistral", **_WINDOWED},
    "ministral": {
        "model_type": "ministral",
        **_WINDOWED,
        "head_dim": 16,
        "layer_types": ["full_attention", *["sliding_attention"] * 3],
    },
    "qwen2": {"model_type": "qwen2", **_GROUPED},
    "qwen3": {"model_type": "qwen3", **_GROUPED, "head_dim": 24},
    "gemma2": {
        "model_type": "gemma2",
        **_GEMMA,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 6.0,
    },
    "gemma3_text": {
        "model_type": "gemma3_text",
        **_GEMMA,
        "sliding_window_pattern": 3,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        "model_type": "phi3",
        **_WINDOWED,
        "partial_rotary_factor": 0.75,
        "pad_token_id": None,
    },
    "granite": {
        "model_type": "granite",
        **_GROUPED,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.125,
        "logits_scaling": 0.75,
    },
    "smollm3": {
        "model_type": "smollm3",
        **_GROUPED,
        "no_rope_layer_interval": 3,
        "pad_token_id": None,
    },
    "olmo2": {"model_type": "olmo2", **_GROUPED},
    "olmo3": {
        "model_type": "olmo3",
        **_WINDOWED,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 256,
        },
    },
    "gpt2": {"model_type": "gpt2", **_GPT2},
    "gpt_bigcode": {"model_type": "gpt_bigcode", **_GPT2, "multi_query": True},
    "gptj": {"model_type": "gptj", **_GPT2, "rotary_dim": 8},
    "gpt_neox": {"model_type": "gpt_neox", **_LLAMA, "intermediate_size": 136, "rotary_pct": 0.25},
    "falcon": _FALCON,
    "falcon_40b": {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_rw": {
        **_FALCON,
        "alibi": True,
        "bias": True,
        "multi_query": False,
        "parallel_attn": False,
    },
    "bloom": {"model_type": "bloom", "hidden_size": 96, "n_head": 6, "n_layer": 4},
    "mpt": {**_MPT, "attn_config": {"alibi": True}},
    "mpt_clipped": {**_MPT, "attn_config": {"alibi": True, "clip_qkv": 1.5}},
}
_ALIASES = {
    "llama_gqa": "llama",
    "gemma3": "gemma3_text",
    "phi_3": "phi3",
    "starcoder": "gpt_bigcode",
    "gpt_j": "gptj",
    "falcon_7b": "falcon",
}


def tiny(family: str, *, seed: int = 0, **load_options: Any) -> Model:
    """A random model of four blocks with a byte tokenizer. It needs no download.

        model = llmlab.tiny("falcon_40b", dtype="float16")

    Its checkpoint is in `model.path`, a temporary folder that is removed when Python exits.
    """
    name = layout_name(family)
    if name not in CONFIGS:
        raise unknown("family", family, CONFIGS)
    seed = whole_number("seed", seed, 0)
    for option in load_options:
        one_of("option", option, ["seed", *(load.__kwdefaults__ or ())])
    folder = Path(tempfile.mkdtemp(prefix=f"llmlab-{name}-"))
    atexit.register(_remove, folder, os.getpid())
    with torch.device("cpu"):
        write_checkpoint(folder, CONFIGS[name], seed)
    model = load(folder, **load_options)
    model.name = f"tiny {name}"
    internals_of(model).made_from.update(tiny=name, seed=str(seed))
    return model


def _remove(folder: Path, owner: int) -> None:
    """A forked child inherits its parent's exit handlers, and must leave the parent's files."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def layout_name(family: object) -> str:
    """The key in `CONFIGS` that a family's name stands for, if it stands for one."""
    name = str(family).lower().replace("-", "_")
    return _ALIASES.get(name, name)


def write_checkpoint(folder: Path, config: dict[str, Any], seed: int) -> None:
    config = _SHARED | config
    spec, layout = families.describe(Config(config, "the tiny config"))
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for unit in parameters(spec, layout).values():
        for role, param in unit.items():
            if param.name not in tensors:
                noise = torch.randn(param.stored_shape, generator=generator, dtype=torch.float32)
                site, kind = role.rsplit(".", 1)
                if kind == "bias":
                    tensors[param.name] = 0.1 * noise
                elif site in NORMS:
                    tensors[param.name] = 1 - spec.norm.offset + 0.2 * noise
                else:
                    tensors[param.name] = noise * param.shape[1] ** -0.5
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _byte_tokenizer().save(str(folder / "tokenizer.json"))


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """A token's id is its byte."""
    # The byte-level alphabet spells a printable byte as itself, and the others from U+0100 on.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(b) if chr(b) in alphabet else next(stand_ins): b for b in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer
