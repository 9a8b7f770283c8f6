"""Onsets at every kind of site and weight that a dense block lacks."""

import re
import sys

import pytest
import torch
from torch import inf, nan

import llmlab
from tests.gpu.cards import two_cards
from tests.support import MIXED_LAYOUTS, edit_weight, plant, tiny

PROMPTS = ["hi", "hello"]


def one_of_each(names):
    """The last of the names that differ only in their numbers."""
    return list({re.sub(r"\.\d+\.", ".", name): name for name in names}.values())


@pytest.mark.full
@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_nan_at_any_site_is_one_onset(layout):
    model = tiny(layout, dtype="float16")
    for site in one_of_each(site for site in model.sites if not site.endswith("chosen")):
        with model.hook(site, plant((1, ..., -1, -1), nan)):
            run = llmlab.trace(model, PROMPTS, max_new_tokens=2)
        found = {(onset.site, onset.cause, onset.row) for onset in run.onsets}
        assert (found, run.onsets[0].token) == ({(site, "hook", 1)}, 4)
        # Latent attention drops its result's last channels, which belong to the rotated key.
        assert (run.onset is None) == site.endswith("z_latent")


@pytest.mark.parametrize(
    ("layout", "name", "index", "site"),
    [
        ("gpt_oss", "model.layers.1.self_attn.sinks", (4,), "attn.pattern"),
        ("deepseek_v3", "model.layers.1.self_attn.kv_b_proj.weight", (33, 3), "attn.q_latent"),
        ("deepseek_v3", "model.layers.1.self_attn.kv_b_proj.weight", (95, 3), "attn.z"),
        ("qwen3_5_moe", "model.layers.1.linear_attn.conv1d.weight", (99, 0, 2), "delta.conv_v"),
        ("qwen3_5_moe", "model.layers.1.linear_attn.A_log", (2,), "delta.decay"),
        ("nemotron_h", "backbone.layers.0.mixer.D", (2,), "mamba.y"),
        ("nemotron_h", "backbone.layers.0.mixer.norm.weight", (9,), "mamba.norm"),
        ("gemma4", "model.layers.1.layer_scalar", (0,), "resid_post"),
        ("gemma4", "model.per_layer_model_projection.weight", (45, 3), "layer_proj"),
    ],
)
def test_a_bad_weight_is_named(layout, name, index, site):
    model = tiny(layout, kernels="eager")
    edit_weight(model, name, index, nan)
    (onset,) = llmlab.trace(model, PROMPTS).onsets
    assert (onset.site.endswith(site), onset.cause, onset.absorbed) == (True, "weights", False)
    assert f"the weight {name}{list(index)} is NaN" in str(onset)


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="uses stand-ins")
@pytest.mark.parametrize(
    "experts",
    ["cpu", *(pytest.param(d, marks=pytest.mark.full) for d in ("cuda:0", "disk->cuda:1"))],
)
@pytest.mark.parametrize(
    ("layout", "name", "index", "value"),
    [
        ("gpt_oss", "model.layers.1.self_attn.sinks", 4, nan),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj", (..., 3), nan),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias", 3, nan),
        ("qwen3_5_moe", "model.layers.1.linear_attn.conv1d.weight", 99, 60_000.0),
        ("qwen3_5_moe", "model.layers.1.mlp.gate.weight", 2, inf),
        ("nemotron_h", "backbone.layers.0.mixer.D", slice(None), 60_000.0),
    ],
)
def test_stand_in_cards_give_the_same_onsets(layout, name, index, value, experts, monkeypatch):
    def onsets():
        found = llmlab.trace(model, PROMPTS, max_new_tokens=2).onsets
        return [(o.site, o.cause, o.row, o.token, o.head, o.expert, o.absorbed) for o in found]

    model = tiny(layout, dtype="float16", kernels="eager")
    edit_weight(model, name, index, value)
    expected = onsets()
    with two_cards(monkeypatch, kernels=False):
        model.place({"*": "cuda:0", "*.experts": experts})
        assert onsets() == expected != []
        model.place({"*": "cpu", "*.experts": None})


def test_a_sink_absorbs_a_whole_row_of_minus_infinity():
    for layout, absorbed in (("gpt_oss", True), ("granitemoe", False)):
        model = tiny(layout, kernels="eager")
        with model.hook("blocks.1.attn.scores", plant((0, 2, 3), -inf)):
            assert [o.absorbed for o in llmlab.trace(model, "hello").onsets] == [absorbed]


def test_minus_infinity_in_a_masked_cell_of_the_pattern_is_the_onset():
    model = tiny(kernels="eager")
    with model.hook("blocks.1.attn.pattern", plant((0, 2, 1, 3), -inf)):
        assert [o.site for o in llmlab.trace(model, "hello").onsets] == ["blocks.1.attn.pattern"]


def test_latent_attention_overflows_at_its_head():
    model = tiny("deepseek_v3", dtype="float16", kernels="eager")
    with (
        model.hook("blocks.1.attn.rot_q", plant((0, 2, 3, 0), 300.0)),
        model.hook("blocks.1.attn.rot_k", plant((0, 0, 1, 0), 300.0)),
    ):
        (onset,) = llmlab.trace(model, "hello").onsets
    assert (onset.site, onset.token, onset.head) == ("blocks.1.attn.qk", 3, 2)
    assert onset.value == pytest.approx(90_000, rel=0.01)


def test_a_later_blocks_input_goes_wrong_only_in_that_block():
    model = tiny("gemma4")
    with model.hook("layer_inputs", plant((0, 2, -1), nan)):
        run = llmlab.trace(model, "hello")
        assert [(o.site, o.absorbed) for o in run.onsets] == [("layer_inputs", False)]
        assert run.by_token("blocks.2.resid_post").nan.sum() == 0
        (axes,) = [axes for axes in run.plot().axes if axes.get_xlabel().startswith("token")]
        assert [tuple(x.get_xydata()[0]) for x in axes.lines if x.get_label() == "onset"] == [
            (2, 0)
        ]
        with model.hook("blocks.3.layer_input", lambda x, site: x.nan_to_num()):
            model.cast("float16", blocks="2")  # a transfer carries it too
            run = llmlab.trace(model, "hello", max_new_tokens=1)
    assert [(o.site, o.absorbed) for o in run.onsets] == [("layer_inputs", True)]


def test_a_shared_key_is_followed_into_the_block_that_borrows_it():
    model = tiny("gemma4", kernels="eager")
    lender = next(site for site in model.sites if site.endswith("shared_k"))
    block = int(lender.split(".")[1])
    with model.hook(f"blocks.{block - 1}.stream", plant((0, 2, slice(96, None)), nan)):
        run = llmlab.trace(model, "hello")
    assert torch.equal(run.by_token(lender).nan[0] > 0, torch.arange(5) == 2)
    assert [(o.site, o.absorbed) for o in run.onsets] == [(f"blocks.{block - 1}.stream", False)]
