"""The names, shapes and values that llama.cpp's converter gives a checkpoint's tensors."""

import re

import gguf
import torch

from llmlab.models.architecture.spec import DeltaRule, LatentAttention, Mamba

_PAIRED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_PAIRED += ("nemotron_h", "nemotron_h_moe")
_RENAMED = {
    r"e_score_correction_bias$": "e_score_correction.bias",
    r"(expert_bias)$": r"\1.bias",
    r"dt_bias$": "dt_proj.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
}
# These are not in the gguf package's map, or not with the meaning that they have here.
_OWN = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "block_sparse_moe.input_linear.weight": "ffn_gate_up_exps.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
    **{f"mlp.experts.gate_up_proj.{x}": f"ffn_gate_up_exps.{x}" for x in ("weight", "bias")},
}
_EXPERT = re.compile(r".*\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight")
_ROLES = {"w1": "gate", "w3": "up", "w2": "down"}


def converted(tensors, architecture, spec, layout):
    """Yields each name and float32 tensor. It empties `tensors`, to keep little in memory."""
    like = "glm-dsa" if architecture == "deepseek32" else architecture
    member = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
    names, stacks = gguf.get_tensor_name_map(member, spec.n_blocks), {}
    for name in list(tensors):
        tensor = tensors.pop(name).float()
        if any(name.endswith(f".{buffer}") for buffer in layout.junk):
            continue
        if expert := _EXPERT.fullmatch(name):
            role = _ROLES.get(expert[3], expert[3].removesuffix("_proj"))
            stack = stacks.setdefault(f"blk.{expert[1]}.ffn_{role}_exps.weight", {})
            stack[int(expert[2])] = tensor
            continue
        new = _new_name(names, name.removeprefix("transformer." * (architecture == "bloom")))
        block = spec.blocks[int(new.split(".")[1])] if new.startswith("blk.") else None
        if "norm" in new and "ssm_norm" not in new:
            tensor = tensor + spec.norm.offset
        if block is None:
            yield new, tensor
        elif "gate_up_" in new or "_exps" in new or "_shexp" in new:
            yield from _experts(new, tensor, architecture, block)
        elif isinstance(block.mixer, DeltaRule):
            yield from _delta_rule(new, tensor, architecture, block.mixer)
        elif isinstance(block.mixer, Mamba):
            yield new, _mamba(new, tensor, block.mixer)
        elif isinstance(block.mixer, LatentAttention) and "kv_b" in new:
            heads = tensor.unflatten(0, (block.mixer.n_heads, -1))
            yield new.replace("kv_b", "k_b"), heads[:, : block.mixer.d_plain].mT
            yield new.replace("kv_b", "v_b"), heads[:, block.mixer.d_plain :]
        elif "shortconv.conv.weight" in new:
            yield new, tensor[:, 0]
        else:
            yield new, _attention(new, tensor, architecture, block.attention, layout)
    for name, stack in stacks.items():
        yield name, torch.stack([stack[expert] for expert in sorted(stack)])


def _new_name(names, name):
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    if (inner := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and inner[2] in _OWN:
        return f"blk.{inner[1]}.{_OWN[inner[2]]}"
    new = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert new, name
    return new


def _attention(name, tensor, architecture, attn, layout):
    if architecture in _PAIRED and re.search(r"attn_[qk]\.", name):
        halves = tensor.unflatten(0, (-1, attn.d_head)).chunk(2, 1)
        tensor = torch.stack(halves, 2).reshape(tensor.shape)
    if architecture == "gpt2":
        tensor = tensor.t()
    if "attn_qkv" in name:
        groups = tensor.unflatten(0, (layout.qkv_groups, -1))
        kv = attn.n_kv_heads * attn.d_head // layout.qkv_groups
        parts = groups.split([groups.shape[1] - 2 * kv, kv, kv], 1)
        tensor = torch.cat([part.flatten(0, 1) for part in parts])
    return tensor


def _experts(name, tensor, architecture, block):
    if block.experts is None:  # Granite 4's shared MLP is then an ordinary one
        name = name.replace("_shexp", "")
    if architecture == "gpt-oss" and tensor.ndim == 3:
        tensor = tensor.mT
    if "gate_up" not in name or architecture == "gemma4":
        yield name, tensor
        return
    alternating = tensor[:, ::2], tensor[:, 1::2]
    halves = alternating if architecture == "gpt-oss" else tensor.chunk(2, -2)
    for role, half in zip(("gate", "up"), halves, strict=True):
        yield name.replace("gate_up", role), half


def _delta_rule(name, tensor, architecture, rule):
    keys, values = rule.n_key_heads * rule.d_key, rule.n_heads * rule.d_value
    kind = name.split(".")[2]

    def tiled(x):
        by_key_head = x.unflatten(0, (rule.n_key_heads, rule.n_heads // rule.n_key_heads, -1))
        return by_key_head.transpose(0, 1).reshape(x.shape)

    if kind == "ssm_a":
        tensor = -tensor.exp()
    if kind == "ssm_conv1d":
        tensor = tensor[:, 0]
    if kind == "ssm_in":
        sizes = [width // rule.n_key_heads for width in (keys, keys, values, values)]
        parts = tensor.unflatten(0, (rule.n_key_heads, -1)).split(sizes, 1)
        *qkv, z = (part.flatten(0, 1) for part in parts)
        yield name.replace(kind, "attn_qkv"), torch.cat(qkv)
        yield name.replace(kind, "attn_gate"), z
        return
    if architecture == "qwen3next":
        pass
    elif kind in ("attn_qkv", "ssm_conv1d"):
        tensor = torch.cat([tensor[: 2 * keys], tiled(tensor[2 * keys :])])
    elif kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        tensor = tiled(tensor)
    elif kind == "ssm_out":
        tensor = tiled(tensor.T).T
    yield name, tensor


def _mamba(name, tensor, mamba):
    if name.endswith("ssm_a"):
        return -tensor.exp()[:, None]
    if name.endswith("ssm_d"):
        return tensor[:, None]
    if name.endswith("ssm_conv1d.weight"):
        return tensor[:, 0]
    return tensor.view(mamba.n_groups, -1) if "ssm_norm" in name else tensor
