"""`compare` on blocks that carry a state, and on values that ride with the residual stream."""

import pytest
import torch

import llmlab
from llmlab.inspect.comparing import calls, live
from llmlab.inspect.comparing.beside import Beside
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.inspect.comparing.log import Log
from llmlab.models.forward.state import RecurrentState
from tests.inspect import campaign_kernels
from tests.inspect.comparing.test_checking import assert_agrees_with_compare
from tests.support import MIXED_LAYOUTS, edit_weight, plant, random_ids, tiny, use

IDS = random_ids(1, 20)
RUN = {"max_new_tokens": 5, "stop_at_eos": False}
SCANS = [("qwen3_5", "delta_rule", "delta"), ("nemotron_h", "ssm_scan", "mamba")]


def place_of(fault):
    return fault.site, fault.cause, fault.step, fault.token


@pytest.fixture
def hybrid():
    return tiny("qwen3_5", kernels="eager")


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_a_sound_padded_run_passes_on_every_path(layout):
    model = tiny(layout, dtype="float16")
    result = llmlab.compare(model, ["a longer prompt than the other", "hi"], **RUN)
    assert result.passed
    assert result.table.total.quantile(0.95) < 0.05
    model.use_kernels("eager")
    assert_agrees_with_compare(model)


def test_how_passes_are_grouped_changes_no_error(hybrid, monkeypatch):
    hybrid.cast("bfloat16")
    prompts = ["a longer prompt", "hi"]
    whole = llmlab.compare(hybrid, prompts, **RUN)
    monkeypatch.setattr(calls, "_STATE_CELLS", 6000)  # two passes of the delta rule
    pieces = llmlab.compare(hybrid, prompts, **RUN)
    monkeypatch.setattr(live, "_MOST_BYTES", 1)
    alone = llmlab.compare(hybrid, prompts, **RUN)
    for site in ("blocks.1.delta.y", "blocks.1.delta.state", "blocks.1.delta.conv_k"):
        for other in (pieces, alone):
            found, wanted = other.by_token(site), whole.by_token(site)
            torch.testing.assert_close(found.own, wanted.own, equal_nan=True)
            torch.testing.assert_close(found.total[:, -1], wanted.total[:, -1], rtol=0.01, atol=0)
    known = whole.by_token("blocks.1.delta.state").own[0].isfinite().nonzero().flatten()
    assert known.tolist() == list(range(14, 19))


@pytest.mark.parametrize(("layout", "op", "prefix"), SCANS)
def test_a_kernel_that_mishandles_its_state(layout, op, prefix):
    model, right = tiny(layout, dtype="float16", kernels="eager"), llmlab.kernels.get(op)
    y, state = f"blocks.0.{prefix}.y", f"blocks.0.{prefix}.state"

    use(model, op, lambda *args: right(*args[:-1], None), 0)  # it leaves none
    result = llmlab.compare(model, IDS, **RUN)
    assert place_of(result.first) == (state, "kernel", 0, 19)
    assert "the state after that token is off by 100%" in str(result.first)
    assert not result.table.query("site == @y").wrong.any()
    assert not Beside.of(comparison_record(result), state, 0, 19).got.any()
    with pytest.raises(llmlab.LlmlabError, match="Choose token 19"):
        Beside.of(comparison_record(result), state, 0, 3)

    use(model, op, lambda *args: right(*args[:-2], None, args[-1]), 0)  # it ignores the one given
    first = llmlab.compare(model, IDS, **RUN).first
    assert place_of(first) == (y, "kernel", 1, 20)
    assert first.explanation.kind == "state_lost"


def test_a_convolutions_state_counts_for_its_site(hybrid):
    def kernel(*args, silu):
        out = llmlab.kernels.get("conv")(*args, silu=silu)
        args[-1].copy_(args[-1].flip(2))
        return out

    use(hybrid, "conv", kernel, 1)
    first = llmlab.compare(hybrid, IDS).first
    assert place_of(first) == ("blocks.1.delta.conv_q", "kernel", 0, 19)
    assert "the state after that token" in str(first)


def test_a_hook_that_resets_the_state(hybrid):
    steps = iter(range(9))
    with hybrid.hook("blocks.1.delta.state", lambda x, _: x * (next(steps) != 2)):
        result = llmlab.compare(hybrid, IDS, **RUN)
    assert place_of(result.first) == ("blocks.1.delta.state", "hook", 2, 21)
    assert result.table.wrong.sum() == 1


@pytest.mark.parametrize("kernels", ["eager"])
def test_a_state_that_is_not_what_the_pass_before_left(kernels, monkeypatch):
    model, commit, seen = tiny("nemotron_h", kernels=kernels), RecurrentState.commit, []

    def skipping(state):
        seen.append(state)
        if state is not seen[0] or len(seen) != 3:  # the live run's third pass is not committed
            commit(state)

    monkeypatch.setattr(RecurrentState, "commit", skipping)
    first = llmlab.compare(model, IDS, **RUN).first
    assert place_of(first) == ("blocks.0.mamba.conv_x", "cache", 3, 22)
    assert "a state that the pass before did not leave" in str(first)


@pytest.mark.parametrize(("layout", "op", "prefix"), SCANS)
def test_nan_is_located_where_it_begins_although_a_chunk_spreads_it(layout, op, prefix):
    model, chunked = tiny(layout, kernels="eager"), campaign_kernels.scans(chunk=8)[op]
    y, at = f"blocks.0.{prefix}.y", 2 if op == "delta_rule" else 0

    def kernel(*args):
        values = args[at].clone()
        values[1, 1, 13:14] = torch.nan
        return chunked(*args[:at], values, *args[at + 1 :])

    use(model, op, kernel, 0)
    ids = random_ids(2, 20)
    assert llmlab.trace(model, ids, keep=y)[y][1, 1, 8].isnan().all()
    result = llmlab.compare(model, ids)
    assert (*place_of(result.first), result.first.row) == (y, "kernel", 0, 13, 1)
    assert torch.from_numpy(Beside.of(comparison_record(result), y, 1, 8).got).isnan().any()

    use(model, op, chunked, 0)  # a right kernel is not blamed for spreading a NaN that it is given
    with model.hook("blocks.0.ln1", plant((1, 13, 5), torch.nan)):
        result = llmlab.compare(model, ids)
    assert result.table[result.table.wrong].site.tolist() == ["blocks.0.ln1"]
    assert result.first.token == 13


def test_what_padding_holds_is_ignored(hybrid):
    with hybrid.hook("blocks.0.delta.[qkv]", plant((1, slice(0, 3)), torch.nan)):
        assert llmlab.compare(hybrid, ["a longer prompt", "hi"]).passed


def test_a_changed_rate_is_found_in_float32(hybrid):
    hybrid.cast("bfloat16")
    hybrid.weights[name := "model.layers.1.linear_attn.A_log"] += 0.3
    first = llmlab.compare(hybrid, IDS, reference=hybrid.path).first
    assert (first.site, first.cause) == ("blocks.1.delta.decay", "weights")
    assert name in str(first)


def test_states_against_a_trace(hybrid):
    kept = llmlab.trace(hybrid, IDS, keep=["*.state", "logits"], **RUN)
    with hybrid.hook("blocks.3.delta.state", lambda x, _: x * 2):
        result = llmlab.compare(hybrid, IDS, reference=kept)
        beside = Beside.of(comparison_record(result), "blocks.3.delta.state", 0, 19)
    totals = result.by_token("blocks.3.delta.state").total[0]
    assert totals[:19].isnan().all()
    assert totals[19] == pytest.approx(1)
    assert (beside.got == 2 * beside.right).all()
    assert (result.by_token("blocks.1.delta.state").total[0, 19:] == 0).all()


def test_a_rider_that_a_transfer_spoils():
    model = tiny("gemma4", kernels="eager")
    model.place({"3": "disk"})

    def copy(src, dst):
        dst.copy_(src)[:, 4, -1] += 0.01

    use(model, "copy", copy, 3)
    assert place_of(llmlab.compare(model, IDS).first) == ("blocks.3.transfer", "transfer", 0, 4)

    model.use_kernels("eager")
    edit_weight(model, name := "model.embed_tokens_per_layer.weight", (int(IDS[0, 6]), 40), 3.0)
    first = llmlab.compare(model, IDS, reference=model.path).first
    assert place_of(first) == ("layer_embed", "weights", 0, 6)
    assert name in str(first)


@pytest.mark.parametrize("layout", ["qwen3_5_moe", "gemma4_moe", "deepseek_v3"])
def test_every_picture_and_every_sites_values(layout, tmp_path):
    model = tiny(layout, dtype="bfloat16", kernels="eager")
    result = llmlab.compare(model, "hello", max_new_tokens=2, stop_at_eos=False)
    for site in result.table.query("block == 3").site.unique():
        beside = Beside.of(comparison_record(result), site, 0, 4)
        assert beside.gaps.max() <= 0.05 * max(abs(beside.right).max(), 1), site
    assert "passed" in result.report(tmp_path / "report.html").path.read_text()


def test_what_is_logged_of_a_state_does_not_grow_with_the_prompt(hybrid, monkeypatch):
    """And a long run is judged before its states fill the memory."""
    sizes, take = [], Log.take

    def measured(log, unit):
        taken = take(log, unit)
        states = [e["blocks.0.delta.state"].value for e in taken.passes if unit == 0]
        sizes.extend([sum(state.numel() for state in states)] * bool(states))
        return taken

    monkeypatch.setattr(Log, "take", measured)
    llmlab.compare(hybrid, random_ids(1, 150))
    one = 4 * 16 * 20
    assert sizes == [one]
    monkeypatch.setattr(live, "_MOST_BYTES", 40 * 4 * one)
    assert llmlab.compare(hybrid, "a", max_new_tokens=12, stop_at_eos=False).passed
    assert one < max(sizes) < 6 * one


def test_a_long_run_of_one_token_is_no_false_alarm():
    """Its rounding errors all have one sign, in a state that forgets next to nothing."""
    model = tiny("nemotron_h", kernels="eager")
    model.use_kernels("sdpa")
    model.weights[next(name for name in model.weights if name.endswith("A_log"))] -= 10
    use(model, "ssm_scan", campaign_kernels.scans()["ssm_scan"], 0)
    assert llmlab.compare(model, torch.full((1, 400), 99)).first is None
