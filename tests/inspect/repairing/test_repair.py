"""`repair`, and `headroom`, the check that goes with it."""

import math
from dataclasses import replace

import pandas as pd
import pytest
import torch

import llmlab
from llmlab import progress
from llmlab.inspect.repairing.search import Search
from llmlab.kernels import eager, registry
from llmlab.models.model import engine_of
from tests.inspect.pictures import texts
from tests.support import DOWN, UP, edit_weight, overflow_qk, tiny, use


def overflow_mlp(model):
    """Block 1's MLP leaves float16's range inside, and comes back before its output."""
    model.weights[UP] *= 6e4
    model.weights[DOWN] /= 6e2


def calls(fix):
    return [repr(change) for change in fix.changes]


def test_a_healthy_model_needs_nothing(half):
    fix = llmlab.repair(half, "abc")
    assert (fix.changes, fix.settings, fix.extra_bytes) == ([], half.settings, 0)
    assert "Nothing to repair" in repr(fix)


def test_a_kernel_swap_comes_first_and_its_calls_apply_it(half):
    overflow_qk(half.weights)
    before = half.settings
    fix = llmlab.repair(half, ["hello", "hi"], max_new_tokens=3)
    assert calls(fix) == ['model.use_kernels("sdpa", op="attention", blocks="2")']
    assert (fix.kl_before, fix.extra_bytes, half.settings) == (math.inf, 0, before)
    exec(repr(fix), {"model": half})
    assert half.settings == fix.settings
    assert llmlab.trace(half, "hello", max_new_tokens=3).onset is None


def test_a_repair_holds_on_its_own_tokens_where_they_are_not_the_references(model):
    wanted = model.generate("abc", max_new_tokens=1).token_ids[0]
    odd = (wanted + 1) % 256

    def favour_the_odd_token(logits, site):
        return logits.index_add(-1, torch.tensor([odd]), torch.full((*logits.shape[:2], 1), 20.0))

    @llmlab.kernels.register("add", "mine")
    def add(a, b):
        return (a + b) * (torch.nan if torch.equal(b[0, -1], embedding) else 1)

    embedding = model.weights["model.embed_tokens.weight"][odd]
    model.use_kernels("mine", blocks=0)
    with model.hook("logits", favour_the_odd_token):
        assert llmlab.trace(model, "abc", max_new_tokens=2).onset.step == 1
        fix = llmlab.repair(model, "abc", max_new_tokens=2, max_kl=100)
        assert calls(fix) == ['model.use_kernels("eager", op="add", blocks="0")']
        assert fix.kl_before == math.inf


def test_a_faulty_kernel_is_taken_back_however_small_the_kl(model):
    use(model, "add", lambda a, b: (a + b) * 1.001, "1,3")
    llmlab.kernels.register("rope", "fine")(lambda x, cos, sin: eager.rope(x, cos, sin))
    model.use_kernels("fine")
    fix = llmlab.repair(model, "hello")
    assert fix.kl_before < 1e-4
    assert calls(fix) == ['model.use_kernels("eager", op="add", blocks="1,3")']
    assert "# It takes back a faulty kernel. Wrong at blocks.1.resid_mid" in repr(fix)


def test_a_faulty_kernel_behind_an_overflow_and_one_in_decoding_are_taken_back_too(half):
    overflow_qk(half.weights, 1, 200)
    use(half, "activation", lambda x, gate: eager.activation(x, gate) * 1.05, 3)
    use(half, "add", lambda a, b: (a + b) * (1.02 if a.shape[1] == 1 else 1), 0)
    half.apply(llmlab.repair(half, "hello", max_new_tokens=3, max_kl=100).settings)
    assert "bad" not in half.kernels.to_numpy()
    assert llmlab.compare(half, "hello", max_new_tokens=3).first is None


def test_a_faulty_kernel_that_nothing_can_replace_is_no_repair(model, monkeypatch):
    for backend in registry.backends("add"):
        wrong = replace(registry.find("add", backend), fn=lambda a, b: (a + b) * 1.001)
        monkeypatch.setitem(registry._kernels, ("add", backend), wrong)
    model.use_kernels("sdpa")  # which binds the kernels again
    monkeypatch.setattr(Search, "_swaps", lambda self, target: frozenset())  # spares a compiler
    fix = llmlab.repair(model, "hello")
    assert not fix.found
    assert "keep a faulty kernel. Wrong at blocks.0.resid_mid" in fix.reason


def test_it_says_what_it_holds_for_and_how_much_headroom_is_left(half):
    overflow_qk(half.weights, 1, 200)
    overflow_qk(half.weights, 2, 50)
    fix = llmlab.repair(half, "two\nlines", max_new_tokens=3)
    assert fix.holds_for == '"two\\nlines" (9 tokens) and 3 new tokens'
    exec(repr(fix), {"model": half})
    stats = llmlab.trace(half, "two\nlines", max_new_tokens=3).stats
    assert fix.headroom == pytest.approx(1 - stats.absmax.max() / 65_504)
    assert 0 < fix.headroom < 0.5
    assert "at blocks.2.attn.qk. Another prompt or a longer run may overflow." in repr(fix)


def test_a_quiet_survey_keeps_its_parts_quiet(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    llmlab.survey(["gpt2"], dtypes="float32", kernels="eager", progress=False)
    assert capsys.readouterr().err == ""
    llmlab.trace(tiny(kernels="eager"), "hi", max_new_tokens=2)
    assert "trace" in capsys.readouterr().err


def test_a_large_residual_needs_every_unit_from_there_on(half):
    half.weights[DOWN] *= 1e5
    fix = llmlab.repair(half, "hello")
    assert calls(fix) == ['model.cast("bfloat16", blocks="1-3,head")']
    assert fix.extra_bytes == 0


def test_a_kernel_and_a_dtype_together_with_nothing_to_spare(half):
    overflow_mlp(half)
    use(half, "rope", lambda x, cos, sin: -eager.rope(x, sin, cos).flip(-1) * 3, 0)
    llmlab.kernels.register("add", "fine")(lambda a, b: b + a)
    half.use_kernels("fine")
    base, held = half.settings, engine_of(half).held().total()
    fix = llmlab.repair(half, "hello", max_kl=4e-6)
    assert calls(fix) == [
        'model.use_kernels("eager", op="rope", blocks="0")',
        'model.cast("float32", blocks="1")',
    ]
    for part in (base.with_dtype("float32", 1), base.with_kernels("eager", op="rope")):
        half.apply(part)
        assert llmlab.compare(half, "hello").kl > 4e-6
    half.apply(fix.settings)
    assert llmlab.compare(half, "hello").kl == pytest.approx(fix.kl, rel=1e-9)
    assert engine_of(half).held().total() - held == fix.extra_bytes > 0


def test_a_kernel_that_raises_is_replaced(model):
    use(model, "activation", lambda x, gate: 1 / 0, 3)
    fix = llmlab.repair(model, "abc")
    assert calls(fix) == ['model.use_kernels("eager", op="activation", blocks="3")']


def test_no_setting_helps_a_nan_weight(half):
    edit_weight(half, UP, (3, 4), math.nan)
    fix = llmlab.repair(half, "abc")
    assert (fix.found, fix.settings, fix.changes) == (False, None, [])
    assert "No setting helps" in repr(fix)
    assert f"{UP}[3, 4] is NaN" in repr(fix)


def test_it_proposes_nothing_that_a_device_cannot_run(half):
    overflow_mlp(half)
    half.place({1: llmlab.SimulatedDevice("old", "1GiB", lacks=["bfloat16", "float32"])})
    fix = llmlab.repair(half, "hello")
    assert not fix.found
    assert "old (simulated) lacks" in fix.reason


def test_it_shows_progress_and_an_interrupt_changes_nothing(half, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    overflow_mlp(half)
    before, seen = half.settings, []

    def interrupt(x, site):
        if x.dtype != torch.float16:
            raise KeyboardInterrupt
        seen.append(site)

    with half.hook("blocks.1.ln1", interrupt), pytest.raises(KeyboardInterrupt):
        llmlab.repair(half, "hello")
    assert seen
    assert "repair" in capsys.readouterr().err
    assert half.settings == before
    assert llmlab.trace(half, "hello").onset.block == 1


@pytest.mark.parametrize("max_kl", [-1, math.nan, math.inf, "0.1", True])
def test_a_bad_target(model, max_kl):
    with pytest.raises(llmlab.LlmlabError, match="max_kl"):
        llmlab.repair(model, "a", max_kl=max_kl)


def test_headroom_forecasts_the_onset(model):
    overflow_qk(model.weights)
    stats = llmlab.trace(model, ["hello", "hi"], max_new_tokens=3).stats
    model.apply(model.settings.with_dtype("float16").with_kernels("sdpa"))
    room = llmlab.headroom(model, ["hello", "hi"], max_new_tokens=3)
    assert list(room) == ["site", "block", "absmax", "used"]
    assert isinstance(room, pd.DataFrame)
    assert room.absmax.tolist() == stats.groupby("site", sort=False).absmax.max().tolist()
    assert room.used.tolist() == (room.absmax / 65_504).tolist()
    model.use_kernels("eager")
    assert room[room.used > 1].site.tolist() == [llmlab.trace(model, "hello").onset.site]
    assert "Overflows at blocks.2.attn.qk" in texts(room.plot())
    wide = llmlab.headroom(model, "hello", dtype="bfloat16")
    assert wide.used.max() < 1e-30
    assert "Nothing overflows" in wide._repr_html_()


def test_headroom_knows_which_sites_stay_in_float32():
    model = tiny("gptj", dtype="float16", kernels="eager")
    for name in ("q_proj", "k_proj"):
        model.weights[f"transformer.h.2.attn.{name}.weight"] *= 300
    room = llmlab.headroom(model, "hello")
    assert room.absmax.max() > 65_504
    assert room.used.max() < 1
    assert llmlab.trace(model, "hello").onsets == []


def test_headroom_needs_a_finite_run(model):
    edit_weight(model, UP, (3, 4), math.nan)
    with pytest.raises(llmlab.LlmlabError, match=r"pre_linear is not finite even in float32"):
        llmlab.headroom(model, "a")
