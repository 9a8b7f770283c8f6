"""What the NumPy port knows of each architecture: its config keys and its tensors' names."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

_GELUS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass
class Architecture:
    blocks: int
    heads: int
    d: int  # of a head
    eps: float
    activation: str
    rms: bool = False
    gated: bool = False
    parallel: bool = False
    post_norms: bool = False
    qk_norm: bool = False
    norm_offset: float = 0.0
    embed_scale: float = 1.0
    rotary_dims: int = 0
    base: float = 0.0
    scaling: dict | None = None  # Llama 3's
    slopes: np.ndarray | None = None
    scale: float | None = None
    cap: float | None = None
    final_cap: float | None = None
    windows: list | None = None

    def __post_init__(self):
        self.scale = self.scale or self.d**-0.5
        self.windows = self.windows or [None] * self.blocks
        self.activation = _GELUS.get(self.activation, self.activation)

    def scaled(self, frequency):
        """Llama 3 slows the long waves by a factor, keeps the short ones, and blends between."""
        if not self.scaling:
            return frequency
        low, high = self.scaling["low_freq_factor"], self.scaling["high_freq_factor"]
        turns = self.scaling["original_max_position_embeddings"] * frequency / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return frequency * (kept + (1 - kept) / self.scaling["factor"])


def read_checkpoint(folder):
    """The architecture, and its weights under the names of their sites. Matrices are [out, in]."""
    config = json.loads((Path(folder) / "config.json").read_text())
    family = {"gpt2": _gpt2, "gpt_neox": _neox, "bloom": _bloom}.get(config["model_type"], _llama)
    arch, modules = family(config)
    weights = {}
    for name, tensor in load_file(Path(folder) / "model.safetensors").items():
        name = re.sub(r"^(model|transformer|gpt_neox)\.", "", name)
        block, module, kind = re.fullmatch(r"(?:(?:layers|h)\.(\d+)\.)?(.*)\.(\w+)", name).groups()
        prefix = "" if block is None else f"blocks.{block}."
        if family is _gpt2 and block is not None:
            tensor = tensor.T
        if modules[module] != "qkv":
            weights[f"{prefix}{modules[module]}.{kind}"] = tensor
            continue
        # GPT-2 has all the queries first; the others have q, k and v side by side in each head.
        groups = tensor.reshape(1 if family is _gpt2 else arch.heads, 3, -1, *tensor.shape[1:])
        for index, letter in enumerate("qkv"):
            weights[f"{prefix}attn.{letter}.{kind}"] = np.concatenate(groups[:, index])
    weights.setdefault("logits.weight", weights["embed.weight"])
    return arch, weights


def _llama(config):
    """Also Qwen 2 and 3, Mistral and Gemma 2."""
    blocks, heads = config["num_hidden_layers"], config["num_attention_heads"]
    d, gemma = (
        config.get("head_dim", config["hidden_size"] // heads),
        config["model_type"] == "gemma2",
    )
    window = config.get("sliding_window")
    arch = Architecture(
        blocks,
        heads,
        d,
        config["rms_norm_eps"],
        "gelu_tanh" if gemma else "silu",
        rms=True,
        gated=True,
        qk_norm=config["model_type"] == "qwen3",
        rotary_dims=d,
        base=config["rope_theta"],
        scaling=config.get("rope_scaling"),
        windows=[None if gemma and block % 2 else window for block in range(blocks)],
    )
    modules = {f"self_attn.{x}_proj": f"attn.{x}" for x in "qkv"} | {
        "embed_tokens": "embed",
        "input_layernorm": "ln1",
        "self_attn.q_norm": "attn.q_norm",
        "self_attn.k_norm": "attn.k_norm",
        "self_attn.o_proj": "attn_out",
        "post_attention_layernorm": "ln1_post" if gemma else "ln2",
        "pre_feedforward_layernorm": "ln2",
        "mlp.gate_proj": "mlp.pre",
        "mlp.up_proj": "mlp.pre_linear",
        "mlp.down_proj": "mlp_out",
        "post_feedforward_layernorm": "ln2_post",
        "norm": "ln_final",
        "lm_head": "logits",
    }
    if gemma:
        arch.post_norms, arch.norm_offset = True, 1.0
        arch.embed_scale = config["hidden_size"] ** 0.5
        arch.scale = config["query_pre_attn_scalar"] ** -0.5
        arch.cap = config["attn_logit_softcapping"]
        arch.final_cap = config["final_logit_softcapping"]
    return arch, modules


def _gpt2(config):
    heads, eps = config["n_head"], config["layer_norm_epsilon"]
    arch = Architecture(config["n_layer"], heads, config["n_embd"] // heads, eps, "gelu_new")
    return arch, {
        "wte": "embed",
        "wpe": "pos_embed",
        "ln_1": "ln1",
        "attn.c_attn": "qkv",
        "attn.c_proj": "attn_out",
        "ln_2": "ln2",
        "mlp.c_fc": "mlp.pre",
        "mlp.c_proj": "mlp_out",
        "ln_f": "ln_final",
    }


def _megatron(attention):
    return {
        "input_layernorm": "ln1",
        f"{attention}.query_key_value": "qkv",
        f"{attention}.dense": "attn_out",
        "post_attention_layernorm": "ln2",
        "mlp.dense_h_to_4h": "mlp.pre",
        "mlp.dense_4h_to_h": "mlp_out",
    }


def _neox(config):
    heads = config["num_attention_heads"]
    d = config["hidden_size"] // heads
    arch = Architecture(config["num_hidden_layers"], heads, d, config["layer_norm_eps"], "gelu")
    arch.parallel, arch.base = True, config["rotary_emb_base"]
    arch.rotary_dims = int(d * config["rotary_pct"])
    ends = {"embed_in": "embed", "final_layer_norm": "ln_final", "embed_out": "logits"}
    return arch, _megatron("attention") | ends


def _bloom(config):
    heads, eps = config["n_head"], config["layer_norm_epsilon"]
    arch = Architecture(config["n_layer"], heads, config["hidden_size"] // heads, eps, "gelu_tanh")
    whole = 2 ** int(math.log2(heads))  # further heads take every other slope of twice as many
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    arch.slopes = 2 ** (-8 * steps / whole)
    ends = {"word_embeddings": "embed", "word_embeddings_layernorm": "embed_ln", "ln_f": "ln_final"}
    return arch, _megatron("self_attention") | ends
