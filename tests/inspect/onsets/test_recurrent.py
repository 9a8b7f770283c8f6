"""Onsets in recurrent mixers, at the token where they go wrong."""

import pytest
import torch
from torch import inf, nan

import llmlab
from llmlab.inspect.onsets.tracker import Tracker
from llmlab.kernels import scans
from llmlab.kernels.ops import OPS
from tests.support import edit_weight, plant, random_ids, tiny, use

SCANS = [("qwen3_5_moe", "delta_rule", "delta"), ("nemotron_h", "ssm_scan", "mamba")]
LONG = random_ids(1, 150)


def chunked(op):
    """A correct kernel that never falls back to single tokens, so it spreads NaN backwards."""

    def kernel(*args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scans, "run", lambda scan, state: scans._in_pieces(scan, state, 64))
            return OPS[op].definition(*args)

    return kernel


def first_bad_token(run, site):
    stats = run.by_token(site)
    return int((stats.nan + stats.inf)[0].nonzero()[0])


@pytest.mark.parametrize(("layout", "op", "prefix"), SCANS)
def test_nan_in_an_input_is_not_blamed_on_the_kernel_that_spreads_it(layout, op, prefix):
    model, site = tiny(layout), f"blocks.0.{prefix}.{'v' if prefix == 'delta' else 'x'}"
    use(model, op, chunked(op), "0")
    with model.hook(site, plant((0, 12, 3), nan)):
        run = llmlab.trace(model, LONG[:, :20])
    assert first_bad_token(run, f"blocks.0.{prefix}.y") == 0
    assert [(o.site, o.token, o.cause) for o in run.onsets] == [(site, 12, "hook")]
    assert str(run.onset).endswith("spreads it back to token 0")


@pytest.mark.parametrize(("layout", "op", "prefix"), SCANS)
@pytest.mark.parametrize("spreads", [False, True])
def test_a_state_that_overflows_is_located_at_its_token(layout, op, prefix, spreads):
    model = tiny(layout, kernels="eager")
    if spreads:
        use(model, op, chunked(op), "0")
    with model.hook(f"blocks.0.{prefix}.decay", plant((0, slice(69, 71), 1), 60.0)):
        run = llmlab.trace(model, LONG)
    assert first_bad_token(run, f"blocks.0.{prefix}.y") <= 70
    (onset,) = run.onsets
    assert (onset.site, onset.token, onset.head) == (f"blocks.0.{prefix}.y", 70, 1)
    assert (onset.cause, onset.absorbed) == ("overflow", False)
    assert 1e45 < abs(onset.value) < 1e55
    assert "in the recurrent state" in str(onset)


def test_an_overflow_is_found_beside_a_nan_that_is_spread_over_it():
    model = tiny("qwen3_5_moe")
    use(model, "delta_rule", chunked("delta_rule"), "0")
    with (
        model.hook("blocks.0.delta.decay", plant((0, slice(69, 71), 1), 60.0)),
        model.hook("blocks.0.delta.conv_v", plant((0, 1, 100), nan)),
    ):
        run = llmlab.trace(model, LONG)
    assert first_bad_token(run, "blocks.0.delta.y") == 64
    assert [(o.token, o.cause) for o in run.onsets] == [(100, "hook"), (70, "overflow")]


def test_spreading_does_not_excuse_a_kernels_own_nan_in_another_head():
    model = tiny("qwen3_5_moe")
    use(model, "delta_rule", lambda *a: plant((0, 3, 5), nan)(chunked("delta_rule")(*a), ""), "0")
    with model.hook("blocks.0.delta.conv_v", plant((0, 1, 12), nan)):
        run = llmlab.trace(model, LONG[:, :20])
    assert [(o.token, o.head, o.cause) for o in run.onsets] == [(12, 1, "hook"), (5, 3, "kernel")]


@pytest.mark.parametrize(
    ("layout", "op", "site"),
    [
        ("qwen3_5_moe", "delta_rule", "delta.state"),
        ("nemotron_h", "ssm_scan", "mamba.state"),
        ("lfm2_moe", "conv", "conv.y"),
    ],
)
@pytest.mark.parametrize("simulated", [False, True])
def test_a_kernel_that_spoils_only_the_next_state_is_found_once(
    layout, op, site, simulated, tmp_path
):
    def faulty(*args, **options):
        out = OPS[op].definition(*args, **options)
        if out.shape[-2] > 1:
            args[-1][-1, -1, -1, 5] = nan
        return out

    model = tiny(layout, placement=llmlab.SimulatedDevice("t4", "1GiB") if simulated else "cpu")
    use(model, op, faulty, "0")
    for length in (0, 4):
        run = llmlab.trace(model, ["hello", "hi"], max_new_tokens=length)
        assert run.onsets == [run.onset]
        assert (run.onset.site, run.onset.cause) == (f"blocks.0.{site}", "kernel")
        assert (run.onset.step, run.onset.row, run.onset.token) == (0, 1, 4)
    assert run.by_token("logits").nan.nonzero().tolist() == [[1, 5]]
    assert ("channel 5 of the convolution's state" in str(run.onset)) == (op == "conv")
    run.onset.save(tmp_path / "call")
    assert [llmlab.replay(tmp_path / "call", b).passed for b in ("bad", "eager")] == [False, True]


def test_a_hook_on_the_state_is_the_onset_of_what_follows():
    model, steps = tiny("qwen3_5_moe"), iter(range(9))

    def at_step_2(x, site):
        return plant((0, 2, 0, 7), inf)(x, site) if next(steps) == 2 else x

    with model.hook("blocks.1.delta.state", at_step_2):
        run = llmlab.trace(model, "hello", max_new_tokens=8)
    assert [(o.step, o.token, o.head, o.cause) for o in run.onsets] == [(2, 6, 2, "hook")]
    assert first_bad_token(run, "logits") == 7


@pytest.mark.parametrize(
    ("layout", "source", "output"),
    [("lfm2_moe", "conv.bx", "conv.y"), ("qwen3_5_moe", "delta.k", "delta.y")],
)
def test_nan_that_a_state_carries_into_later_passes_is_no_new_onset(layout, source, output):
    model = tiny(layout)

    def in_prompt(x, site):
        return plant((0, -1, 3), nan)(x, site) if x.shape[1] > 1 else x

    seen = []

    def cleaned(x, site):
        seen.append(bool(x.isnan().any()))
        return x.nan_to_num(0.0)

    with model.hook(f"blocks.0.{source}", in_prompt), model.hook(f"blocks.0.{output}", cleaned):
        run = llmlab.trace(model, "hello", max_new_tokens=5)
    assert seen == [True] * 3 + [layout != "lfm2_moe"] * 2  # a convolution forgets
    assert [(o.site, o.token) for o in run.onsets] == [(f"blocks.0.{source}", 4)]


def test_a_state_that_goes_bad_between_passes_is_not_the_kernels_fault(monkeypatch):
    model, states, computed = tiny("qwen3_5_moe", kernels="eager"), [], Tracker.computed

    def spoiling(self, call, *args):
        if call.site.name == "blocks.0.delta.state":
            states.append(call.args[-1])
        elif call.site.name == "logits":
            states[-1][0, 1, 2, 3] = nan
        computed(self, call, *args)

    monkeypatch.setattr(Tracker, "computed", spoiling)
    (onset,) = llmlab.trace(model, "hello", max_new_tokens=3).onsets
    assert (onset.site, onset.step, onset.head, onset.cause) == ("blocks.0.delta.y", 1, 1, "cache")


def test_nan_in_padding_does_not_reach_the_state():
    model = tiny("qwen3_5_moe")
    with model.hook("blocks.0.ln1", plant((0, slice(-3)), nan)):
        assert llmlab.trace(model, ["hi", "hello"], max_new_tokens=3).onsets == []


def test_a_decay_of_minus_infinity_is_absorbed_and_hides_no_later_overflow():
    model = tiny("qwen3_5_moe", kernels="eager")
    with model.hook("blocks.0.delta.decay", plant((0, 3, 1), -inf)):
        assert [o.absorbed for o in llmlab.trace(model, LONG[:, :20]).onsets] == [True]
        with model.hook("blocks.0.delta.decay", plant((0, slice(9, 11), 1), 60.0)):
            onset = llmlab.trace(model, LONG[:, :20]).onset
    assert (onset.cause, onset.token) == ("overflow", 10)


def test_a_convolution_whose_sum_overflows_gives_that_sum():
    model = tiny("qwen3_5_moe", dtype="float16", kernels="eager")
    edit_weight(model, "model.layers.0.linear_attn.conv1d.weight", (3, 0), torch.eye(4)[2] * 300)
    with model.hook("blocks.0.delta.q", plant((0, 1, 3), -300.0)):
        onset = llmlab.trace(model, "hello").onset
    assert (onset.site, onset.token, onset.value) == ("blocks.0.delta.conv_q", 2, -90_000)
    assert "in the sum before its SiLU" in str(onset)


def test_a_rate_that_overflows_float32_is_named_in_a_float16_model():
    model = tiny("nemotron_h", dtype="float16")
    edit_weight(model, "backbone.layers.0.mixer.A_log", 2, 100.0)
    onset = llmlab.trace(model, "hello").onsets[0]
    assert (onset.site, onset.cause, onset.channel) == ("blocks.0.mamba.decay", "overflow", 2)
    assert "exceeds float32's" in str(onset)
