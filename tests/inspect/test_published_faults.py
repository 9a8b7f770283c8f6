"""Failures of published weights, and healthy runs that other tools mistake for failures."""

import pytest

import llmlab
from tests.support import BANANA, GPT2, PYTHIA, SMOLLM, load

pytestmark = pytest.mark.slow


def test_pythia_overflows_in_qk_and_sdpa_cures_it():
    model = load(PYTHIA, dtype="float16", kernels="eager")
    onset = llmlab.trace(model, BANANA, max_new_tokens=16).onset
    assert str(onset) == (
        '+inf at blocks.5.attn.qk, step 0, token 9 ":", head 6, eager on cpu: '
        "about 69,400 exceeds float16's 65,504"
    )
    assert (onset.block, onset.cause, onset.dtype) == (5, "overflow", "float16")
    with pytest.raises(llmlab.NonFiniteError):
        model.generate(BANANA)

    negative = llmlab.trace(model, "Hello").onset
    assert (negative.site, negative.head, negative.token) == ("blocks.8.attn.qk", 1, 0)
    assert (negative.kind, negative.cause) == ("-inf", "overflow")

    model.use_kernels("sdpa", op="attention", blocks="5-")
    model.place({"0-5": "cpu", "6-": "disk"})
    cured = llmlab.trace(model, BANANA, max_new_tokens=16)
    assert cured.onsets == []
    assert "banana is a" in cured.text

    model.use_kernels("eager")
    model.cast("float32")
    stats = llmlab.trace(model, BANANA).stats.set_index("site")
    assert stats.absmax["blocks.5.attn.qk"] == pytest.approx(69_423, abs=1)
    qk = stats[stats.index.str.endswith("attn.qk")]
    assert qk[qk.absmax > 65_504].block.tolist() == [5, 6, 8, 9, 10, 11]


def test_smollm_overflows_while_decoding():
    model = load(SMOLLM, dtype="float16", kernels="eager")
    model.weights["model.layers.17.mlp.down_proj.weight"] *= 7000
    run = llmlab.trace(model, "The capital of France is", max_new_tokens=8)
    (onset,) = run.onsets
    assert (onset.step, onset.site, onset.channel) == (1, "blocks.17.mlp_out", 507)
    assert (onset.cause, onset.value) == ("overflow", pytest.approx(77_900, rel=0.01))
    assert run.by_token("blocks.29.attn.k").nan[0].nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("name", [SMOLLM, GPT2])
@pytest.mark.parametrize("prompt", [BANANA, ["Hi", BANANA]], ids=["alone", "padded"])
def test_a_healthy_float16_run_has_no_onset(name, prompt):
    model = load(name, dtype="float16", kernels="eager")
    assert llmlab.trace(model, prompt, max_new_tokens=4).onsets == []
