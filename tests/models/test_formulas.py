"""Options for which transformers is no oracle, against the formulas written out in float64."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from llmlab.models.positions import alibi_slopes
from llmlab.models.tiny import CONFIGS, write_checkpoint
from tests.support import assert_logits_match, load, random_ids

TWELVE_HEADS = torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5], dtype=torch.float64)


class Formula:
    def __init__(self, folder):
        tensors = load_file(folder / "model.safetensors")
        self.w = {name.removeprefix("transformer."): t.double() for name, t in tensors.items()}

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def norm(self, x, name):
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        return x * self.w[f"{name}.weight"] + self.w.get(f"{name}.bias", 0)

    def attend(self, q, k, v, slopes):
        """Each is [tokens, heads, 8]."""
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        ahead = torch.arange(len(q)) - torch.arange(len(q))[:, None]
        scores = torch.einsum("qhd,khd->hqk", q, k) / 8**0.5 + slopes[:, None, None] * ahead
        pattern = scores.masked_fill(ahead > 0, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", pattern, v).flatten(1)


def check(folder, ids, expected):
    for backend in ("eager", "sdpa", "numba"):
        assert_logits_match(load(folder, kernels=backend)(ids[None])[0], expected.float())


def test_slopes_of_six_heads():
    assert alibi_slopes(6, 8).log2().tolist() == [-2, -4, -6, -8, -1, -3]


def test_falcon_alibi_past_the_positions_that_bfloat16_can_count(tmp_path):
    write_checkpoint(tmp_path, {**CONFIGS["falcon_rw"], "num_attention_heads": 12}, seed=1)
    f, ids = Formula(tmp_path), random_ids(1, 600)[0]
    x = f.w["word_embeddings.weight"][ids]
    for h in (f"h.{block}." for block in range(4)):
        qkv = f.linear(f.norm(x, h + "input_layernorm"), h + "self_attention.query_key_value")
        z = f.attend(*qkv.view(-1, 12, 3, 8).unbind(2), 2**-TWELVE_HEADS / 8**0.5)
        x = x + f.linear(z, h + "self_attention.dense")
        up = f.linear(f.norm(x, h + "post_attention_layernorm"), h + "mlp.dense_h_to_4h")
        x = x + f.linear(functional.gelu(up), h + "mlp.dense_4h_to_h")
    check(tmp_path, ids, f.linear(f.norm(x, "ln_f"), "word_embeddings"))


@pytest.mark.parametrize(
    ("options", "attention", "kv_heads", "bias_max"),
    [
        ({}, {"alibi_bias_max": 16, "clip_qkv": 1, "attn_pdrop": 0.0}, 12, 16),
        ({"expansion_ratio": 1.5, "no_bias": False}, {}, 12, 8),
        ({}, {"alibi": False}, 12, None),
        ({"auto_map": {}}, {"attn_type": "multiquery_attention"}, 1, None),
        ({}, {"attn_type": "grouped_query_attention", "kv_n_heads": 3}, 3, 8),
    ],
)
def test_mpt_options(tmp_path, options, attention, kv_heads, bias_max):
    config = {**CONFIGS["mpt"], "n_heads": 12, **options, "attn_config": attention}
    write_checkpoint(tmp_path, config, seed=2)
    f, ids = Formula(tmp_path), random_ids(1, 40)[0]
    assert len(f.w["blocks.0.ffn.up_proj.weight"]) == 96 * options.get("expansion_ratio", 4)
    assert ("blocks.0.attn.Wqkv.bias" in f.w) == ("no_bias" in options)
    slopes = 2 ** (-TWELVE_HEADS * bias_max / 8) if bias_max else 0 * TWELVE_HEADS
    x = f.w["wte.weight"][ids] + (0 if bias_max else f.w["wpe.weight"][:40])
    clip = attention.get("clip_qkv", torch.inf)
    for b in (f"blocks.{block}." for block in range(4)):
        qkv = f.linear(f.norm(x, b + "norm_1"), b + "attn.Wqkv").clamp(-clip, clip)
        z = f.attend(*qkv.view(40, -1, 8).split([12, kv_heads, kv_heads], 1), slopes)
        x = x + f.linear(z, b + "attn.out_proj")
        up = f.linear(f.norm(x, b + "norm_2"), b + "ffn.up_proj")
        x = x + f.linear(functional.gelu(up), b + "ffn.down_proj")
    check(tmp_path, ids, f.linear(f.norm(x, "norm_f"), "wte"))
