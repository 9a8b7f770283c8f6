"""Options for which transformers is no oracle, against the formulas written out in float64."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import llmlab
from llmlab.kernels.positions import Alibi, alibi_slopes
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.support import assert_logits_match, edit_weight, load, random_ids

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

    def rms_norm(self, x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.w[f"{name}.weight"]

    def rotate(self, x, base, stretch):
        angles = torch.arange(len(x))[:, None, None] / stretch / base ** (torch.arange(4) / 4)
        turned = torch.complex(*x.chunk(2, -1)) * (1j * angles.double()).exp()
        return torch.cat([turned.real, turned.imag], -1)

    def attend(self, q, k, v, slopes, cap=None, behind=torch.inf):
        """Each is [tokens, heads, 8]."""
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        ahead = torch.arange(len(q)) - torch.arange(len(q))[:, None]
        scores = torch.einsum("qhd,khd->hqk", q, k) / 8**0.5
        scores = (cap * (scores / cap).tanh() if cap else scores) + slopes[:, None, None] * ahead
        pattern = scores.masked_fill((ahead > 0) | (ahead < -behind), -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", pattern, v).flatten(1)


def check(folder, ids, expected, backends=("eager", "sdpa", "numba")):
    for backend in backends:
        assert_logits_match(load(folder, kernels=backend)(ids[None])[0], expected.float())


def test_slopes_of_six_heads():
    assert alibi_slopes(Alibi(8), 6).log2().tolist() == [-2, -4, -6, -8, -1, -3]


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


@pytest.mark.parametrize("option", ["qk_ln", "qk_gn"])
def test_mpt_norms_q_and_k_after_it_clips_them(tmp_path, option):
    attention = {option: True, "clip_qkv": 1, "attn_type": "grouped_query_attention"}
    options = {"n_heads": 12, "no_bias": False, "logit_scale": "inv_sqrt_d_model"}
    config = {**CONFIGS["mpt"], **options, "attn_config": {**attention, "kv_n_heads": 3}}
    write_checkpoint(tmp_path, config, seed=3)
    f, ids = Formula(tmp_path), random_ids(1, 20)[0]
    assert f.w["blocks.0.attn.k_ln.bias"].shape == (24 if option == "qk_ln" else 8,)
    x = f.w["wte.weight"][ids]
    for b in (f"blocks.{block}." for block in range(4)):
        qkv = f.linear(f.norm(x, b + "norm_1"), b + "attn.Wqkv").clamp(-1, 1)
        q, k, v = qkv.view(20, -1, 8).split([12, 3, 3], 1)
        q, k = (
            f.norm(t.flatten(1) if option == "qk_ln" else t, b + name).view(t.shape)
            for t, name in ((q, "attn.q_ln"), (k, "attn.k_ln"))
        )
        x = x + f.linear(f.attend(q, k, v, 2**-TWELVE_HEADS), b + "attn.out_proj")
        up = f.linear(f.norm(x, b + "norm_2"), b + "ffn.up_proj")
        x = x + f.linear(functional.gelu(up), b + "ffn.down_proj")
    check(tmp_path, ids, f.linear(f.norm(x, "norm_f"), "wte") / 96**0.5)

    model = load(tmp_path, dtype="float16")
    assert llmlab.compare(model, ["a", "longer"], max_new_tokens=2).first is None
    edit_weight(model, "transformer.blocks.1.attn.k_ln.weight", -1, torch.nan)
    onset = llmlab.trace(model, "abc").onset
    assert (onset.site, onset.cause) == ("blocks.1.attn.k_norm", "weights")
    assert f"k_ln.weight[{23 if option == 'qk_ln' else 7}]" in str(onset)


@pytest.mark.parametrize(
    ("rope", "stretch"),
    [
        ({"rope_hf_config": {"type": "linear", "factor": 3}}, 1),  # which rope_impl leaves unused
        ({"rope_impl": "hf", "rope_hf_config": {"type": "no_scaling", "factor": 3}}, 1),
        ({"rope_impl": "hf", "rope_hf_config": {"type": "linear", "factor": 3}}, 3),
    ],
)
def test_mpt_with_llamas_parts_and_gemmas_caps(tmp_path, rope, stretch):
    attention = {"alibi": False, "rope": True, "rope_theta": 500, "fused_qkv": False, **rope}
    options = {
        "n_heads": 12,
        "norm_type": "rmsnorm",
        "attention_bias": True,
        "final_logit_softcapping": 2,
        "ffn_config": {"ffn_type": "mptglu", "ffn_act_fn": {"name": "silu"}},
        "attn_config": {**attention, "sliding_window_size": 4, "attn_logit_softcapping": 1.5},
    }
    write_checkpoint(tmp_path, CONFIGS["mpt"] | options, seed=4)
    f, ids = Formula(tmp_path), random_ids(1, 20)[0]
    biased = {name.split(".")[-2] for name in f.w if name.endswith("bias")}
    assert biased == {"Wq", "Wk", "Wv"}
    x = f.w["wte.weight"][ids]
    for b in (f"blocks.{block}." for block in range(4)):
        normed = f.rms_norm(x, b + "norm_1")
        q, k, v = (f.linear(normed, f"{b}attn.W{name}").view(20, 12, 8) for name in "qkv")
        q, k = f.rotate(q, 500, stretch), f.rotate(k, 500, stretch)
        z = f.attend(q, k, v, 0 * TWELVE_HEADS, cap=1.5, behind=4)
        x = x + f.linear(z, b + "attn.out_proj")
        normed = f.rms_norm(x, b + "norm_2")
        gate, up = (f.linear(normed, f"{b}ffn.{name}_proj") for name in ("gate", "up"))
        x = x + f.linear(functional.silu(gate) * up, b + "ffn.down_proj")
    logits = f.linear(f.rms_norm(x, "norm_f"), "wte")
    check(tmp_path, ids, 2 * (logits / 2).tanh(), ("eager", "numba"))
