"""Onsets in routers and experts."""

import pytest
import torch
from torch import inf, nan

import llmlab
from llmlab.kernels.ops.expert_linear import expert_linear
from llmlab.kernels.ops.top_k import top_k
from tests.support import edit_weight, plant, tiny, use

PROMPT = "hello there"
GRANITE_UP = "model.layers.1.block_sparse_moe.input_linear.weight"


def first_tokens(model, prompt=PROMPT, **options):
    """By expert of block 1, the first token that chooses it."""
    routing = llmlab.trace(model, prompt, **options).routing
    return routing[routing.block == 1].groupby("expert").token.min()


def latest_expert(model):
    firsts = first_tokens(model)
    assert firsts.max() > 0
    return int(firsts.idxmax()), int(firsts.max())


@pytest.mark.parametrize(
    ("layout", "name", "index", "site", "channel"),
    [
        ("granitemoe", "block_sparse_moe.input_linear.weight", (47, 5), "pre_linear", 7),
        ("gpt_oss", "mlp.experts.gate_up_proj", (5, 15), "pre_linear", 7),
        ("gpt_oss", "mlp.experts.down_proj", (5, 7), "out", 7),
        ("gpt_oss", "mlp.experts.gate_up_proj_bias", (14,), "pre", 7),
        ("deepseek_v3", "mlp.experts.{}.down_proj.weight", (7, 5), "out", 7),
        ("gemma4_moe", "router.per_expert_scale", (), "weights", None),
    ],
)
def test_a_bad_weight_is_named_as_it_is_stored(layout, name, index, site, channel):
    model = tiny(layout)
    expert, token = latest_expert(model)
    index = index if "{}" in name else (expert, *index)
    name = f"model.layers.1.{name.format(expert)}"
    edit_weight(model, name, index, nan)
    (onset,) = llmlab.trace(model, PROMPT).onsets
    assert (onset.site, onset.cause) == (f"blocks.1.moe.{site}", "weights")
    assert (onset.expert, onset.token, onset.head) == (expert, token, None)
    assert channel in (None, onset.channel)
    assert f"the weight {name}{list(index)} is NaN" in str(onset)
    assert f'token {token} "{PROMPT[token]}", expert {expert}' in str(onset)
    assert "head" not in str(onset)


def test_an_expert_is_no_onset_until_a_token_chooses_it():
    model = tiny("granitemoe")
    firsts = first_tokens(model, "a", max_new_tokens=12)
    expert, token = int(firsts.idxmax()), int(firsts.max())
    edit_weight(model, GRANITE_UP, expert, nan)
    assert llmlab.trace(model, "a", max_new_tokens=token).onsets == []
    onset = llmlab.trace(model, "a", max_new_tokens=12).onset
    assert (onset.expert, onset.step, onset.token) == (expert, token, token)


def test_an_expert_that_only_padding_chose_is_no_onset_and_takes_no_blame():
    model = tiny("granitemoe")
    edit_weight(model, GRANITE_UP, 7, nan)

    def only_padding_takes_the_last(x, site):
        x = torch.arange(3.0).expand_as(x).clone()
        x[0, :-2, 0] = 7
        return x

    with model.hook("blocks.1.moe.chosen", only_padding_takes_the_last):
        run = llmlab.trace(model, ["hi", PROMPT])
        assert run.onsets == []
        assert 7 not in run.routing.expert[run.routing.block == 1].values
        model.cast("float16")
        edit_weight(model, GRANITE_UP, (2, 9), 60_000.0)
        onset = llmlab.trace(model, ["hi", PROMPT]).onset
    assert (onset.cause, onset.expert, onset.channel) == ("overflow", 2, 9)


def test_an_overflow_names_the_expert_and_its_true_value():
    model = tiny("granitemoe", dtype="float16")
    expert, token = latest_expert(model)
    name = "model.layers.1.block_sparse_moe.output_linear.weight"
    hidden = llmlab.trace(model, PROMPT, keep=["blocks.1.moe.post", "blocks.1.moe.chosen"])
    place = hidden["blocks.1.moe.chosen"][0, token].tolist().index(expert)
    inputs = hidden["blocks.1.moe.post"][0, place, token].double()
    edit_weight(model, name, (expert, 4), 60_000 * inputs.sign().float())
    onset = llmlab.trace(model, PROMPT).onset
    assert (onset.site, onset.cause, onset.kind) == ("blocks.1.moe.out", "overflow", "+inf")
    assert (onset.expert, onset.token, onset.channel) == (expert, token, 4)
    assert onset.value == pytest.approx(60_000 * float(inputs.abs().sum()))


def test_a_kernel_that_spoils_some_experts_is_blamed_and_its_call_replays(tmp_path):
    model = tiny("granitemoe")
    firsts = first_tokens(model).sort_values(kind="stable")
    early, late = map(int, firsts.index[[0, -1]])

    def faulty(x, chosen, weight, bias):
        hit = (chosen == early) | (chosen == late)
        return expert_linear(x, chosen, weight, bias).masked_fill(hit.mT[..., None], nan)

    use(model, "expert_linear", faulty, "1")
    onset = llmlab.trace(model, PROMPT).onset
    assert (onset.site, onset.cause, onset.expert) == ("blocks.1.moe.pre", "kernel", early)
    assert str(onset).endswith(f"expert {late} fails here too")
    onset.save(tmp_path / "call")
    assert llmlab.replay(tmp_path / "call").passed
    assert not llmlab.replay(tmp_path / "call", "bad").passed


@pytest.mark.parametrize(
    ("layout", "site", "value", "absorbed"),
    [
        ("granitemoe", "moe.logits", -inf, True),
        ("granitemoe", "moe.logits", inf, False),
        ("deepseek_v3", "moe.logits", inf, True),
        ("deepseek_v3", "moe.logits", nan, False),
        ("qwen3_5_moe", "mlp.gate", -inf, True),
        ("qwen3_5_moe", "mlp.gate", nan, False),
    ],
)
def test_a_score_of_0_or_1_absorbs_an_infinity(layout, site, value, absorbed):
    model = tiny(layout)
    with model.hook(f"blocks.1.{site}", plant((0, 3, 0), value)):
        (onset,) = llmlab.trace(model, PROMPT).onsets
    assert (onset.token, onset.absorbed, onset.expert) == (3, absorbed, None)


def test_a_harmless_logit_does_not_take_the_blame_for_a_bad_scale():
    model = tiny("gemma4_moe")
    expert = int(first_tokens(model).idxmin())
    edit_weight(model, "model.layers.1.router.per_expert_scale", expert, nan)
    with model.hook("blocks.1.moe.logits", plant((..., (expert + 1) % 8), -inf)):
        run = llmlab.trace(model, PROMPT)
    assert [(o.cause, o.absorbed) for o in run.onsets] == [("hook", True), ("weights", False)]


def test_nan_that_the_choice_passes_over_is_not_absorbed():
    model = tiny("granitemoe")
    use(model, "top_k", lambda x, bias, k, **o: top_k(x.nan_to_num(-inf), bias, k, **o), "1")
    edit_weight(model, "model.layers.1.block_sparse_moe.router.layer.weight", (5, 2), nan)
    run = llmlab.trace(model, PROMPT, keep="logits")
    assert run["logits"].isfinite().all()
    assert (run.onset.site, run.onset.cause) == ("blocks.1.moe.logits", "weights")
    assert "the logit of expert 5" in str(run.onset)
    assert "the choice of experts hides it" in str(run.onset)


@pytest.mark.parametrize("simulated", [False, True])
def test_a_selection_bias_that_no_site_shows_is_found(simulated):
    placement = llmlab.SimulatedDevice("t4", "1GiB") if simulated else "cpu"
    model = tiny("deepseek_v3", placement=placement)
    name = "model.layers.2.mlp.gate.e_score_correction_bias"
    edit_weight(model, name, 4, -inf)  # which only bars the expert
    assert llmlab.trace(model, PROMPT).onsets == []
    edit_weight(model, name, 7, nan)
    run = llmlab.trace(model, ["hi", PROMPT], max_new_tokens=3)
    assert run.stats.nan.sum() == 0
    assert run.onsets == [run.onset]
    assert (run.onset.site, run.onset.row, run.onset.token) == ("blocks.2.moe.chosen", 1, 0)
    assert f"the weight {name}[7] is NaN" in str(run.onset)


def test_a_float32_site_and_its_weight_are_held_to_float32s_limit():
    model, name = tiny("deepseek_v3", dtype="float16"), "model.layers.1.mlp.gate.weight"
    edit_weight(model, name, (3, 0), 1e6)
    run = llmlab.trace(model, PROMPT)
    assert run.onsets == []
    assert run.by_token("blocks.1.moe.logits").absmax.max() > 65_504
    edit_weight(model, name, 3, 3e38)
    onset = llmlab.trace(model, PROMPT).onsets[0]
    assert (onset.site, onset.cause, onset.dtype) == ("blocks.1.moe.logits", "overflow", "float32")
