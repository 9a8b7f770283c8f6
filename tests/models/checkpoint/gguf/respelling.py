"""Changes that make a draft of one of `models.MODELS` what an older or newer converter writes."""

import numpy as np


def merge(draft, name, parts, join):
    """Replaces some tensors of each block that has them by one."""
    for block in range(4):
        if f"blk.{block}.{parts[0]}.weight" in draft.tensors:
            pieces = [draft.tensors.pop(f"blk.{block}.{part}.weight") for part in parts]
            draft.tensors[f"blk.{block}.{name}.weight"] = np.ascontiguousarray(join(*pieces))


def below(*pieces):
    return np.concatenate(pieces, -2)


def merged_projections(draft):
    merge(draft, "attn_qkv_gate", ("attn_qkv", "attn_gate"), below)
    merge(draft, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), below)


def grouped_projections(draft):
    def by_key_head(qkv, z):
        parts = [*np.split(qkv, [32, 64]), z]
        return below(*(part.reshape(2, -1, 96) for part in parts)).reshape(-1, 96)

    merge(draft, "ssm_in", ("attn_qkv", "attn_gate"), by_key_head)


def whole_kv_b(draft):
    def whole(k, v):
        return below(k.swapaxes(1, 2), v).reshape(-1, 64)

    merge(draft, "attn_kv_b", ("attn_k_b", "attn_v_b"), whole)
    draft.set(attention__key_length=48, attention__value_length=48, attention__head_count_kv=6)
    draft.set(attention__key_length_mla=None, attention__value_length_mla=None)


def fused_experts(draft):
    merge(draft, "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), below)


def experts_apart(draft):
    for name in [name for name in draft.tensors if "_exps" in name]:
        for expert, matrix in enumerate(draft.tensors.pop(name)):
            draft.tensors[name.replace("_exps", f".{expert}")] = matrix


def quantiser_drops_axes(draft):
    for name, values in draft.tensors.items():
        draft.tensors[name] = values[0] if len(values) == 1 and values.ndim == 2 else values


def draft_block(draft):
    last = {name: v for name, v in draft.tensors.items() if name.startswith("blk.3.")}
    draft.tensors |= {name.replace("blk.3.", "blk.4."): v for name, v in last.items()}
    draft.tensors["blk.4.nextn.enorm.weight"] = np.ones(96, np.float32)
    draft.metadata = {
        key: [*v, v[-1]] if isinstance(v, list) and key.startswith(draft.architecture) else v
        for key, v in draft.metadata.items()
    }
    draft.set(block_count=5, nextn_predict_layers=1)


def unused_keys(draft):
    draft.tensors["blk.3.attn_k.weight"] = draft.tensors["blk.1.attn_k.weight"]
    draft.tensors["blk.3.attn_k_norm.weight"] = draft.tensors["blk.1.attn_k_norm.weight"]
